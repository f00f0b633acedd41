"""Taking a stretch of numbers from PyTorch's CPU generator, for kernels to draw from."""

from __future__ import annotations

import functools

import numpy as np
import torch

from stridewise.dtypes import Array
from stridewise.ir import twister
from stridewise.ir.twister import WORDS
from stridewise.runtime.cpu.twister import advancer
from stridewise.torch_private import disable_dispatch_modes

_STATE = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("is_seeded", "i4"), ("next", "u8"), ("words", "u8", WORDS)]
)
"""How `Generator.get_state` begins. `left` is one more than the number of unused words."""
_TRIAL = 1000


@functools.cache
def is_reproducible() -> bool:
    """Whether this build of PyTorch draws masks as `ir/twister.py` says, and not by MKL."""
    with disable_dispatch_modes():
        ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
        for generator in ours, theirs:
            torch.rand(3, generator=generator, device="cpu")
        expected = torch.empty(_TRIAL, device="cpu").bernoulli_(0.3, generator=theirs)
        state = ours.get_state()
        if len(state) < _STATE.itemsize or not 0 < _fields(state)["left"][0] <= WORDS:
            return False
        found = twister.reference(_skip(_fields(state), 2, _TRIAL), _TRIAL, 0.3)
        return np.array_equal(found, expected.numpy()) and torch.equal(state, theirs.get_state())


def take_streams(count: int, draws: int) -> torch.Tensor:
    """The states from which `count` streams make the generator's next `draws`, which it skips."""
    generator = torch.default_generator
    while True:
        before = generator.get_state()
        after = before.clone()
        states = _skip(_fields(after), count, draws)
        if torch.equal(before, generator.get_state()):  # Otherwise another thread has drawn.
            generator.set_state(after)
            return torch.from_numpy(states)


def _fields(state: torch.Tensor) -> Array:
    return state.numpy()[: _STATE.itemsize].view(_STATE)


def _skip(fields: Array, count: int, draws: int) -> Array:
    """Move a generator's `fields` past `draws`. Returns the state at the start of each stream."""
    pair, states = np.empty(2 * WORDS, np.uint32), np.empty((count, WORDS), np.uint32)
    advance = functools.partial(advancer(), pair.ctypes.data)
    pair[WORDS:] = fields["words"][0]
    used = WORDS + 1 - int(fields["left"][0])
    last, last_used = divmod(used + 2 * draws - 1, WORDS)
    block, period = -1, twister.period(draws, count)
    for i, state in enumerate(states):
        start = min(i * period, last)  # The last streams may have nothing to draw.
        advance(start - block)
        block, state[:] = start, pair[used : used + WORDS]
    advance(last - block)
    fields["words"], fields["next"], fields["left"] = pair[:WORDS], last_used + 1, WORDS - last_used
    return states.view(np.int32)
