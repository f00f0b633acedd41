"""Checks that Stridewise works on this machine, with no torch. `stridewise selftest` runs them."""
