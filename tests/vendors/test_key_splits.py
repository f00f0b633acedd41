"""Attention whose keys are split: in the emulator, and on a GPU where there is one."""

import pytest
from oracle import assert_close
from schedules.test_splits import capture_paged, in_f64, padded_rows, paged


@pytest.mark.slow
def test_steps_of_a_decoder_that_are_split_by_turns(machine):
    compiled = machine.compile(capture_paged(depth=16))

    for queries, width in (6, 257), (1, 256), (1, 257), (1, 257), (1, 520), (1, 9):
        args = padded_rows(queries, width, width, 7, depth=16)
        assert_close(machine.call(compiled, *args), in_f64(paged, *args))
