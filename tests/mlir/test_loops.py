"""Loops over tensors: read as one op, printed so that MLIR's own tools agree, and read back."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import stridewise as sw
from mlir.upstream import assert_close, assert_round_trips, function, listed
from stridewise.ir.program import Loop

T, ROW = "tensor<20x3xf32>", "tensor<3xf32>"
CONSTANTS = "".join(f"%c{i} = arith.constant {i} : index\n" for i in (0, 1, 2, 3, 17, 20))
MATRIX = np.random.default_rng(0).standard_normal((20, 3), np.float32)
ARRAYS = MATRIX, MATRIX[0], np.array(11)
LIMIT = "%n = tensor.extract %c[] : tensor<i64>\n%limit = arith.index_cast %n : i64 to index\n"

LOOPS = {
    "rows, and the position": (
        f"""%r0, %r1 = scf.for %i = %c0 to %c20 step %c1 iter_args(%all = %a, %s = %b)
            -> ({T}, {ROW}) {{
          %row = tensor.extract_slice %a[%i, 0] [1, 3] [1, 1] : {T} to {ROW}
          %sum = arith.addf %s, %row : {ROW}
          %first = tensor.extract %a[%i, %c1] : {T}
          %next = tensor.insert %first into %sum[%c2] : {ROW}
          %more = tensor.insert_slice %next into %all[%i, 0] [1, 3] [1, 1] : {ROW} into {T}
          scf.yield %more, %next : {T}, {ROW}
        }}""",
        T, ROW,
    ),
    "a step, and a state that is read and written in part": (
        f"""%r0 = scf.for %i = %c2 to %c17 step %c1 iter_args(%t = %a) -> {T} {{
          %j = arith.subi %i, %c2 : index
          %old = tensor.extract_slice %t[%j, 0] [1, 3] [1, 1] : {T} to {ROW}
          %new = arith.addf %old, %b : {ROW}
          %u = tensor.insert_slice %new into %t[%i, 0] [1, 3] [1, 1] : {ROW} into {T}
          scf.yield %u : {T}
        }}""",
        T,
    ),
    "bounds from data, and a scalar": (
        LIMIT + f"""%one = arith.constant 1.0 : f32
        %r0, %last = scf.for %i = %c1 to %limit step %c3 iter_args(%t = %a, %x = %one)
            -> ({T}, f32) {{
          %y = arith.addf %x, %x : f32
          %u = tensor.insert %y into %t[%i, %c0] : {T}
          scf.yield %u, %y : {T}, f32
        }}
        %r1 = tensor.from_elements %last : tensor<f32>""",
        T, "tensor<f32>",
    ),
    "while, with other types after the test": (
        LIMIT + f"""%i, %r0, %r1 = scf.while (%j = %c0, %s = %b)
            : (index, {ROW}) -> (index, {ROW}, {ROW}) {{
          %goes_on = arith.cmpi slt, %j, %limit : index
          %twice = arith.addf %s, %s : {ROW}
          scf.condition(%goes_on) %j, %s, %twice : index, {ROW}, {ROW}
        }} do {{
        ^bb0(%k: index, %u: {ROW}, %v: {ROW}):
          %l = arith.addi %k, %c2 : index
          %w = arith.subf %b, %v : {ROW}
          scf.yield %l, %w : index, {ROW}
        }}""",
        ROW, ROW,
    ),
}  # fmt: skip


def loops_of(program) -> list[Loop]:
    return [op for op in program.operations if isinstance(op, Loop)]


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_one_op_that_computes_what_upstream_does(upstream, name):
    body, *results = LOOPS[name]
    text = function(ARRAYS, CONSTANTS + body, *results)
    program = sw.parse(text)
    found = sw.compile(program)(*ARRAYS)
    expected = upstream.run(text, ARRAYS, found)

    assert len(loops_of(program)) == 1
    assert_close(found, expected)
    assert_close(upstream.run(str(program), ARRAYS, found), expected)
    for again in (str(program), upstream.opt(text, "--mlir-print-op-generic")):
        assert_close(sw.interpret(sw.parse(again), *ARRAYS), expected)


def test_a_loop_whose_sizes_vary_is_unrolled():
    body = f"""%r0 = scf.for %i = %c1 to %c20 step %c1 iter_args(%t = %a) -> {T} {{
      %top = tensor.extract_slice %t[0, 0] [%i, 3] [1, 1] : {T} to tensor<?x3xf32>
      %u = tensor.insert_slice %top into %t[1, 0] [%i, 3] [1, 1] : tensor<?x3xf32> into {T}
      scf.yield %u : {T}
    }}"""
    program = sw.parse(function([MATRIX], CONSTANTS + body, T))

    assert not loops_of(program)
    assert_close(sw.interpret(program, MATRIX), np.repeat(MATRIX[:1], 20, axis=0))


def test_an_index_out_of_range_ends_the_loop():
    body, *results = LOOPS["bounds from data, and a scalar"]
    compiled = sw.compile(sw.parse(function(ARRAYS, CONSTANTS + body, *results)))

    with pytest.raises(sw.InputError, match="out of range"):
        compiled(MATRIX, MATRIX[0], np.array(1 << 62))
    assert_close(compiled(MATRIX, MATRIX[0], np.array(-5)), (MATRIX, np.float32(1)))


def test_tosas_loop():
    body = f"""%r0, %r1 = tosa.while_loop (%i = %c, %s = %b)
        : (tensor<i32>, {ROW}) -> (tensor<i32>, {ROW}) {{
      %limit = "tosa.const"() <{{values = dense<5> : tensor<i32>}}> : () -> tensor<i32>
      %goes_on = tosa.greater %limit, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>
      tosa.yield %goes_on : tensor<i1>
    }} do {{
    ^bb0(%j: tensor<i32>, %t: {ROW}):
      %k = tosa.add %j, %c : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %u = tosa.add %t, %t : ({ROW}, {ROW}) -> {ROW}
      tosa.yield %k, %u : tensor<i32>, {ROW}
    }}"""
    arrays = MATRIX, MATRIX[0], np.array(2, np.int32)
    program = sw.parse(function(arrays, body, "tensor<i32>", ROW))

    assert_close(sw.interpret(program, *arrays), (np.int32(6), 4 * MATRIX[0]))


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(3, 5, bidirectional=True)

    def forward(self, x):
        y, (h, _) = self.lstm(x)
        (grown,) = torch.while_loop(lambda v: v.abs().sum() < 50, lambda v: (v * 2,), (h,))
        return y, grown


@torch.no_grad()
def test_captured_loops_print_and_read_back(upstream):
    model, x = Recurrent(), torch.randn(6, 4, 3)
    shapes = ({0: Dim("steps"), 1: Dim("batch")},)
    program = sw.capture(model, (torch.randn(5, 2, 3),), dynamic_shapes=shapes)
    expected = [y.numpy() for y in model(x)]

    again = assert_round_trips(program)

    assert [(op.scanned, op.reverse) for op in loops_of(again)] == [(1, 0), (1, 1), (0, 0)]
    assert_close(listed(sw.interpret(again, x.numpy())), expected)
    assert_close(upstream.run(str(program), [x.numpy()], expected), expected)
