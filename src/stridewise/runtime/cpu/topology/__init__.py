"""What each operating system tells about the cores: their kinds, their CPUs and their caches."""
