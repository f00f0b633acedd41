"""Index algebra against brute force. `FUZZ_SCALE=100 pytest tests/coords` tries 100x the cases."""

import os
from collections.abc import Iterator
from random import Random


def seeded(count: int) -> Iterator[Random]:
    """A generator for each case, so that a longer sweep starts with the same ones."""
    return map(Random, range(count * int(os.environ.get("FUZZ_SCALE", "1"))))
