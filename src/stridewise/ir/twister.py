"""The Mersenne Twister, MT19937, and the way in which PyTorch draws booleans from it on a CPU.

A state is any 624 consecutive words of the sequence, before tempering. A draw takes two words, the
upper one first. It is true if their lowest 53 bits, as a fraction, are less than the probability.
"""

from __future__ import annotations

import math
from typing import TypeVar, cast

import numpy as np

from stridewise.coords import Index
from stridewise.dtypes import Array

WORDS = 624
BLOCK = WORDS // 2
"""How many draws the words of one state give."""
FRACTION_BITS = 53

Size = TypeVar("Size", bound=Index)


def period(draws: Size, streams: Size) -> Size:
    """How many blocks lie between the starts of two streams that share the draws."""
    return cast(Size, draws // (BLOCK * streams) + 1)


def threshold(probability: float) -> int:
    return math.ceil(math.ldexp(probability, FRACTION_BITS))


def generator_at(state: Array) -> np.random.MT19937:
    generator = np.random.MT19937(0)
    generator.state = {"bit_generator": "MT19937", "state": {"key": state.view("u4"), "pos": 0}}
    return generator


def draw(generator: np.random.MT19937, draws: int, probability: float) -> Array:
    upper, lower = generator.random_raw((draws, 2)).T
    fractions: Array = (upper << 32 | lower) % (1 << FRACTION_BITS)
    return fractions < threshold(probability)


def reference(states: Array, draws: int, probability: float) -> Array:
    """The draws of each of `states` in turn, by NumPy's own generator."""
    length = period(draws, len(states)) * BLOCK
    return np.concatenate([draw(generator_at(x), length, probability) for x in states])[:draws]
