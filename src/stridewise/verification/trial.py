"""One call of a model, which can be repeated with any of its inner values as the results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.compiler.settings import Settings, build
from stridewise.dtypes import Array
from stridewise.ir.program import Program, Value
from stridewise.saving import Compiled
from stridewise.signature import Branch, Leaf, State
from stridewise.verification.arrays import flat_inputs, named_arrays, restored


class Trial:
    def __init__(self, program: Program, args: Any, kwargs: Any, settings: Settings):
        self._program, self._settings = program, settings
        self.args, self.kwargs = tuple(args), dict(kwargs or {})
        signature = program.signature
        self.inputs, self.sizes = flat_inputs(signature, program.parameters, args, self.kwargs)
        count = len(signature.flatten(self.args, self.kwargs)[0])
        self._given, self._storages = self.inputs[:count], self.inputs[count:]

    def outcome(self, model: Callable[..., Any]) -> dict[str, Array]:
        """What a call returns, and what it leaves in its arguments and buffers."""
        with restored(self.inputs):
            arrays = named_arrays(model(*self.args, **self.kwargs))
            inputs = zip(self._program.inputs, self._given)
            arrays |= {f"'{x.name}' after the call": array for x, array in inputs}
            return {name: np.array(array) for name, array in arrays.items()}

    def probe(self, values: Iterable[Value]) -> tuple[dict[Value, Array], Compiled]:
        """Compile and run the program with `values` as its results, so that none is fused away."""
        results, signature = tuple(dict.fromkeys(values)), self._program.signature
        positions = tuple(range(len(results)))
        signature = replace(
            signature,
            returns=Branch(list, positions, tuple(map(Leaf, positions))),
            state=(*signature.state, *(State.holding("storage", x) for x in self._storages)),
            writes=(),
            in_place=(),
            aliases=(),
            guard=None,
        )
        program = replace(self._program, results=results, signature=signature)
        program = program.with_operations(program.operations)
        with warnings.catch_warnings(action="ignore"):  # The first build has warned already.
            settings = self._settings._replace(tune=False)
            compiled = Compiled(build(program, settings), settings.threads)
        with restored(self.inputs):
            tensors = compiled(*self.args, **self.kwargs)
        return dict(zip(results, named_arrays(tensors).values())), compiled
