"""LSTMs, GRUs and plain RNNs: for each layer and direction, one product and then one loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.coords import Chain
from stridewise.frontend.context import Context, Declined, Rules
from stridewise.frontend.ops.contractions import linear
from stridewise.ir.joining import joined
from stridewise.ir.loops import build_loop
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, select

rule = Rules()


class _Weights(NamedTuple):
    """Those of one layer in one direction."""

    input: Value
    hidden: Value
    input_bias: Value | None
    hidden_bias: Value | None
    projection: Value | None = None


Cell = Callable[[Context, _Weights, Value, Sequence[Value]], Sequence[Value]]
"""From one step's product of the input, and the state, to the next state. The output is first."""


def _sigmoid(x: Node) -> Node:
    return 1 / (1 + apply(Op.EXP, -x))


def _tanh(x: Node) -> Node:
    return apply(Op.TANH, x)


def _relu(x: Node) -> Node:
    return select(x < 0, 0, x)


def _gates(b: Context, x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [b.view(x, Chain(x.shape).slice(1, i * width, (i + 1) * width)) for i in range(count)]


def _lstm(b: Context, w: _Weights, given: Value, state: Sequence[Value]) -> Sequence[Value]:
    hidden, memory = state
    total = b.map(Node.__add__, given, linear(b, hidden, w.hidden, w.hidden_bias))
    *gates, output = _gates(b, total, 4)

    def remembered(i: Node, f: Node, g: Node, c: Node) -> Node:
        return _sigmoid(f) * c + _sigmoid(i) * _tanh(g)

    memory = b.map(remembered, *gates, b.wide(memory))
    shown = b.map(lambda o, c: (_sigmoid(o) * _tanh(c)).to(hidden.dtype), output, memory)
    return linear(b, shown, w.projection, None) if w.projection else shown, memory


def _gru(b: Context, w: _Weights, given: Value, state: Sequence[Value]) -> Sequence[Value]:
    own = linear(b, state[0], w.hidden, w.hidden_bias)

    def mixed(xr: Node, xz: Node, xn: Node, hr: Node, hz: Node, hn: Node, h: Node) -> Node:
        new = _tanh(xn + _sigmoid(xr + hr) * hn)
        return (h - new) * _sigmoid(xz + hz) + new

    return [b.map(mixed, *_gates(b, given, 3), *_gates(b, own, 3), b.wide(state[0]))]


def _plain(
    activation: Callable[[Node], Node],
    b: Context,
    w: _Weights,
    given: Value,
    state: Sequence[Value],
) -> Sequence[Value]:
    own = linear(b, state[0], w.hidden, w.hidden_bias)
    return [b.map(lambda x, h: activation(x + h), given, own)]


def _layers(
    cell: Cell, gate_count: int, b: Context, x: Value, initial: Value | Sequence[Value],
    parameters: Sequence[Value], has_biases: bool, layer_count: int, dropout: float, train: bool,
    bidirectional: bool, batch_first: bool,
) -> list[Value]:  # fmt: skip
    initial = [initial] if isinstance(initial, Value) else initial
    if layer_count > 1 and train and dropout:
        raise Declined
    tensors = (x, *initial, *b.results)
    if any(y.dtype != x.dtype for y in (*tensors, *parameters)) or not x.dtype.is_float:
        raise Declined
    directions = 1 + bidirectional
    if any(len(y.shape) != 3 for y in tensors):
        raise Declined
    if any(y.shape[0] != layer_count * directions for y in initial):
        raise Declined
    weights = _grouped(parameters, layer_count * directions, has_biases)
    x = b.permute(x, [1, 0, 2]) if batch_first else x
    finals = []
    for layer in range(layer_count):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            state = [b.view(y, Chain(y.shape).const_dim(0, i)) for y in initial]
            if not _fits(weights[i], gate_count, x, state):
                raise Declined  # Tracing does not check, so let eager raise its error.
            *final, output = _scan(b, cell, weights[i], x, state, reverse=i % directions == 1)
            finals.append([b.reshape(y, (1, *y.shape)) for y in final])
            outputs.append(output)
        x = joined(b, outputs, 2) if bidirectional else outputs[0]
    states = (joined(b, y, 0) for y in zip(*finals))
    return [b.permute(x, [1, 0, 2]) if batch_first else x, *states]


def _grouped(parameters: Sequence[Value], count: int, has_biases: bool) -> list[_Weights]:
    length, extra = divmod(len(parameters), count)
    if extra or length - 2 * has_biases not in (2, 3):
        raise Declined
    groups = (parameters[i : i + length] for i in range(0, len(parameters), length))
    return [
        _Weights(*x) if has_biases else _Weights(x[0], x[1], None, None, *x[2:]) for x in groups
    ]


def _fits(w: _Weights, gate_count: int, x: Value, state: Sequence[Value]) -> bool:
    shown, width = state[0].shape[1], state[-1].shape[1]
    rows = gate_count * width
    shapes = (rows, x.shape[2]), (rows, shown), (rows,), (rows,), (shown, width)
    is_projected_right = len(state) == 2 if w.projection else shown == width
    return is_projected_right and all(not y or y.shape == shape for y, shape in zip(w, shapes))


def _scan(
    b: Context, cell: Cell, w: _Weights, x: Value, initial: Sequence[Value], reverse: bool
) -> Sequence[Value]:
    """The last state, and then the outputs."""

    def iteration(state: Sequence[Value], rows: Sequence[Value]) -> Sequence[Value]:
        following = [b.cast(y, x.dtype) for y in cell(b, w, rows[0], state)]
        return *following, following[0]

    initial = [b.expand(y, (x.shape[1], y.shape[1])) for y in initial]
    return build_loop(b, initial, [linear(b, x, w.input, w.input_bias)], iteration, reverse)


for _name, _cell, _gate_count in (
    ("lstm", _lstm, 4),
    ("gru", _gru, 3),
    ("rnn_tanh", functools.partial(_plain, _tanh), 1),
    ("rnn_relu", functools.partial(_plain, _relu), 1),
):
    rule(f"{_name}.input stridewise.{_name}")(functools.partial(_layers, _cell, _gate_count))
