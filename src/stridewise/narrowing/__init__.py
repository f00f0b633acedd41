"""Narrowing 64-bit values to 32 bits. `policies` is what a user asks for, and `passes` does it."""

from stridewise.narrowing.policies import Narrow as Narrow
