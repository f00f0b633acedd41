"""The ways in which a schedule may depart from its cost model's first choice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Variant:
    tile_rank: int = 0
    """Which register tile to use, counting from the one with the lowest cost."""
    k_block_scale: float = 1
    m_block_scale: float = 1
    algorithm_rank: int = 0
    """Which of the direct GEMM and its Winograd forms to use, counted likewise."""
    shares_panels: bool = False
    """Whether the tile has the width that suits any M, so that packing does not depend on M."""

    def neighbours(self) -> Iterator[Variant]:
        """Each change of one choice, the likeliest to pay first."""
        for name, value in _MOVES:
            yield replace(self, **{name: value})  # type: ignore[arg-type]


_MOVES = (
    ("tile_rank", 1),
    ("m_block_scale", 0.25),
    ("k_block_scale", 2),
    ("algorithm_rank", 1),
    ("tile_rank", 2),
    ("m_block_scale", 4),
    ("k_block_scale", 0.5),
    ("tile_rank", 3),
    ("m_block_scale", 0.5),
    ("algorithm_rank", 2),
    ("tile_rank", 4),
    ("m_block_scale", 2),
)
