"""Core ATen as a whole."""

import torch
from torch._decomp import decomposition_table

import stridewise.backend
import stridewise.frontend.recurrent_ops  # noqa: F401 (Both define ops of our own.)
from stridewise.frontend.ops import RULES

RUN_IN_PYTORCH = {
    *("rand", "randn", "randperm", "native_dropout"),
    *("_fft_r2c", "_fft_c2r"),
    *("nonzero", "_local_scalar_dense"),
}


def overload(name: str) -> torch._ops.OpOverload | None:
    packet, _, variant = name.partition(".")
    if packet == "stridewise":
        return getattr(getattr(torch.ops.stridewise, variant, None), "default", None)
    return getattr(getattr(torch.ops.aten, packet, None), variant or "default", None)


def test_every_core_op_has_a_rule_or_a_decomposition() -> None:
    names = (x.removeprefix("aten::") for x in torch._C._dispatch_get_all_op_names())
    core = {name: op for name in names if (op := overload(name)) and torch.Tag.core in op.tags}
    missing = [
        name
        for name, op in core.items()
        if not (name.removesuffix("_") in RULES or op._can_decompose() or op in decomposition_table)
    ]

    assert len(core) > 180
    assert set(missing) <= RUN_IN_PYTORCH


def test_every_rule_names_an_op() -> None:
    others = "prims.", "transformers."
    assert [name for name in RULES if not (overload(name) or name.startswith(others))] == []
