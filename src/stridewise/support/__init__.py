"""Utilities that every layer may use: forks, interning, files, the cache and debug hooks."""
