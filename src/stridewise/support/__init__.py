"""What every layer may use, and none is about: forks, interning, files, the cache, debug hooks."""
