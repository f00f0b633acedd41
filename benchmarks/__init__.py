"""Races Stridewise against its peers on real models. Run it with `python -m benchmarks`."""
