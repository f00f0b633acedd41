"""A graph as MLIR text. Ops are in generic form, which every release of LLVM reads alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.dtypes import boolean
from stridewise.ir.scalar import const
from stridewise.ir.text import listed
from stridewise.mlir.syntax.scanner import quoted
from stridewise.mlir.syntax.types import Type, word
from stridewise.targets.tosa.tensors import Tensor, postorder

# The serializer takes the file's version from this. LLVM 22 cannot read an empty list.
_TARGET = (
    '#tosa.target_env<specification_version = "1.0", level = "8k", '
    "profiles = [pro_int, pro_fp], extensions = [bf16, fp8e4m3, fp8e5m2]>"
)


class Module(NamedTuple):
    text: str
    weight_bytes: int


def print_module(name: str, inputs: Mapping[Tensor, str], outputs: Sequence[Tensor]) -> Module:
    """Equal ops are printed once. The text can be gigabytes, so it is put together in one step."""
    names = {x: f"%arg{i}" for i, x in enumerate(inputs)}
    known: dict[str, str] = {}
    body: list[str] = []
    weight_bytes = 0
    for x in postorder(outputs, set(inputs)):
        attributes = x.attributes if x.data is None else f"values = {_dense(x)}"
        text = f'"tosa.{x.op}"({listed([names[y] for y in x.operands])})'
        text += f" <{{{attributes}}}>" if attributes else ""
        text += f" : ({_types(x.operands)}) -> {_types([x])}\n"
        # The serializer names each result's tensor, so two results cannot be one value.
        if text not in known or x in outputs:
            known[text] = f"%{len(body) // 2}"
            body += f"    {known[text]} = ", text
            weight_bytes += x.size * x.dtype.itemsize if x.op == "const" else 0
        names[x] = known[text]
    labels = {x: f" {{stridewise.name = {quoted(label)}}}" for x, label in inputs.items() if label}
    arguments = listed([f"{names[x]}: {_types([x])}{labels.get(x, '')}" for x in inputs])
    results = f" {listed([names[x] for x in outputs])} : {_types(outputs)}" if outputs else ""
    head = (
        f"module attributes {{tosa.target_env = {_TARGET}}} {{\n"
        f"  func.func @{name}({arguments}) -> ({_types(outputs)}) {{\n"
    )
    return Module("".join([head, *body, f"    return{results}\n  }}\n}}\n"]), weight_bytes)


def _types(tensors: Sequence[Tensor]) -> str:
    return listed([_type(x) for x in tensors])


def _type(x: Tensor) -> str:
    return f"!tosa.shape<{x.size}>" if x.op == "const_shape" else str(Type.of(x.dtype, x.shape))


def _dense(x: Tensor) -> str:
    assert x.data is not None
    if x.op == "const_shape":
        return f"dense<{x.data.tolist() or ''}> : tensor<{x.size}xindex>"
    bits = x.data.view(f"u{x.dtype.itemsize}")
    if (bits == bits.flat[0]).all():
        elements = word(const(x.data.flat[0], x.dtype))
    elif x.dtype == boolean:  # Releases disagree on how hex packs these.
        elements = str(x.data.tolist()).lower()
    else:
        elements = f'"0x{bits.tobytes().hex()}"'
    return f"dense<{elements}> : {_types([x])}"
