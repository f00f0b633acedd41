"""The tensor dialect, control flow and `tm_tensor`, against NumPy, PyTorch and `mlir-runner`."""

import numpy as np
import oracle
import pytest
import torch

import stridewise as sw
from mlir.upstream import assert_close, assert_round_trips, function, listed, tensor
from stridewise.ir.program import Structured, View

X = np.random.default_rng(0).standard_normal((5, 7)).astype("f4")
T = "tensor<5x7xf32>"
PRELUDE = "".join(f"%c{i} = arith.constant {i} : index\n" for i in range(4))
PRELUDE += "%half = arith.constant 0.5 : f32\n"


def text_of(arrays, body: str, expected) -> str:
    return function(arrays, PRELUDE + body, *map(tensor, listed(expected)))


def check(upstream, arrays, body: str, expected) -> sw.Program:
    """The text gives `expected` however it is read, printed or run."""
    text = text_of(arrays, body, expected)
    program = sw.parse(text)
    assert_close(sw.compile(program)(*arrays), expected)
    assert_close(sw.interpret(assert_round_trips(program), *arrays), expected)
    assert_close(upstream.run(program, arrays, expected), expected)
    if "tm_tensor" not in text:
        generic = sw.parse(upstream.opt(text, "--mlir-print-op-generic"))
        assert_close(sw.interpret(generic, *arrays), expected)
    return program


def replaced(x: np.ndarray, where, values) -> np.ndarray:
    x = x.copy()
    x[where] = values
    return x


PACKED = np.pad(X, [(0, 1), (0, 1)], constant_values=0.5).reshape(3, 2, 2, 4).transpose(2, 0, 3, 1)
TILES = "outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [4, %c2]"

VIEWS = {
    "slice": (
        f"%r0 = tensor.extract_slice %a[1, %c1][2, 3][3, 2] : {T} to tensor<2x3xf32>",
        X[1::3, 1::2],
    ),
    "rank-reducing slice": (
        f"%r0 = tensor.extract_slice %a[3, 0][1, 7][1, 1] : {T} to tensor<7xf32>",
        X[3],
    ),
    "pad": (
        f"""%r0 = tensor.pad %a nofold low[1, 0] high[0, 2] {{
            ^bb0(%i: index, %j: index): tensor.yield %half : f32
        }} : {T} to tensor<6x9xf32>""",
        np.pad(X, [(1, 0), (0, 2)], constant_values=0.5),
    ),
    "collapse and expand": (
        f"""%flat = tensor.collapse_shape %a [[0, 1]] : {T} into tensor<35xf32>
        %r0 = tensor.expand_shape %flat [[0, 1, 2]] output_shape [7, 1, 5]
            : tensor<35xf32> into tensor<7x1x5xf32>""",
        X.reshape(7, 1, 5),
    ),
    "reshape": (
        f"""%shape = arith.constant dense<[7, 5]> : tensor<2xi32>
        %r0 = tensor.reshape %a(%shape) : ({T}, tensor<2xi32>) -> tensor<7x5xf32>""",
        X.reshape(7, 5),
    ),
    "pack": (
        f"""%e = tensor.empty() : tensor<2x3x4x2xf32>
        %r0 = linalg.pack %a padding_value(%half : f32) {TILES.replace("%c", "")} into %e
            : {T} -> tensor<2x3x4x2xf32>""",
        PACKED,
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_what_only_moves_elements_is_a_view(name, upstream):
    program = check(upstream, [X], *VIEWS[name])
    assert all(isinstance(op, View) for op in program.operations)


@pytest.mark.parametrize("dialect", ["linalg", "tensor"])
def test_unpack_undoes_pack_with_a_dynamic_tile(dialect):
    body = f"""%e = tensor.empty(%c2) : tensor<2x3x4x?xf32>
        %p = {dialect}.pack %a padding_value(%half : f32) {TILES} into %e
            : {T} -> tensor<2x3x4x?xf32>
        %r0 = {dialect}.unpack %p {TILES} into %a : tensor<2x3x4x?xf32> -> {T}"""
    program = sw.parse(function([X], PRELUDE + body, T))
    assert not any(isinstance(op, Structured) for op in program.operations)
    assert_close(sw.compile(program)(X), X)


def test_pad_pack_matmul_unpack_is_one_kernel(upstream):
    a, b = np.random.default_rng(0).standard_normal((2, 45, 45)).astype("f4")
    square, tiled = "tensor<48x48xf32>", "tensor<6x12x8x4xf32>"
    tiles = "inner_dims_pos = [0, 1] inner_tiles = [8, 4]"
    pad = "low[1, 0] high[2, 3] { ^bb0(%i: index, %j: index): tensor.yield %zero : f32 }"
    body = f"""%zero = arith.constant 0.0 : f32
        %pa = tensor.pad %a {pad} : {tensor(a)} to {square}
        %pb = tensor.pad %b {pad} : {tensor(b)} to {square}
        %e = tensor.empty() : {tiled}
        %ta = linalg.pack %pa {tiles} into %e : {square} -> {tiled}
        %tb = linalg.pack %pb {tiles} into %e : {square} -> {tiled}
        %zeros = tensor.splat %zero : tensor<6x6x8x8xf32>
        %c = linalg.mmt4d ins(%ta, %tb : {tiled}, {tiled}) outs(%zeros : tensor<6x6x8x8xf32>)
            -> tensor<6x6x8x8xf32>
        %r0 = linalg.unpack %c inner_dims_pos = [0, 1] inner_tiles = [8, 8] into %a
            : tensor<6x6x8x8xf32> -> {tensor(a)}"""
    left, right = (np.pad(x, [(1, 2), (0, 3)]) for x in (a, b))
    program = check(upstream, [a, b], body, (left @ right.T)[:45, :45])
    assert [kernel.kind for kernel in sw.compile(program).report.kernels] == ["gemm"]


ROWS = np.array([[3], [0], [4]])
ARRAYS = [X, ROWS]
LOOPS = "affine_map<(i, j) -> (i, j)>"

OTHERS = {
    "insert_slice": (
        f"""%s = tensor.extract_slice %a[0, 0][1, 3][1, 1] : {T} to tensor<3xf32>
        %r0 = tensor.insert_slice %s into %a[2, 4][1, 3][1, 1] : tensor<3xf32> into {T}
        %r1 = tensor.insert_slice %s into %a[0, 6][3, 1][2, 1] : tensor<3xf32> into {T}""",
        (replaced(X, np.s_[2, 4:], X[0, :3]), replaced(X, np.s_[::2, 6], X[0, :3])),
    ),
    "slices at offsets from data": (
        f"""%x = tensor.extract %b[%c0, %c0] : tensor<3x1xi64>
        %i = arith.index_cast %x : i64 to index
        %r0 = tensor.extract_slice %a[%i, 1][2, 2][1, 1] : {T} to tensor<2x2xf32>
        %r1 = tensor.insert_slice %r0 into %a[0, %i][2, 2][1, 1] : tensor<2x2xf32> into {T}
        %r2 = tensor.insert %half into %a[%i, %c1] : {T}""",
        (X[3:, 1:3], replaced(X, np.s_[:2, 3:5], X[3:, 1:3]), replaced(X, (3, 1), 0.5)),
    ),
    "backward slice": (
        f"%r0 = tensor.extract_slice %a[4, 0][3, 7][-2, 1] : {T} to tensor<3x7xf32>",
        X[::-2],
    ),
    "pad with a value that varies": (
        f"""%r0 = tensor.pad %a low[0, 1] high[0, 0] {{
            ^bb0(%i: index, %j: index):
            %v = tensor.extract %a[%i, %c3] : {T}
            tensor.yield %v : f32
        }} : {T} to tensor<5x8xf32>""",
        np.hstack([X[:, 3:4], X]),
    ),
    "concat": (
        f"""%n = arith.negf %a : {T}
        %r0 = tensor.concat dim(1) %a, %n, %a : ({T}, {T}, {T}) -> tensor<5x21xf32>""",
        np.hstack([X, -X, X]),
    ),
    "generate, from_elements and affine": (
        f"""%r0 = tensor.generate {{
            ^bb0(%i: index):
            %x = tensor.extract %b[%i, %c0] : tensor<3x1xi64>
            %k = arith.index_cast %x : i64 to index
            %j = affine.apply affine_map<(d)[s] -> (-(d - 9) ceildiv 2 + (s - 7) mod 3)>(%k)[%i]
            %m = affine.min affine_map<(d) -> (d, 4)>(%j)
            %v = arith.index_cast %m : index to i64
            tensor.yield %v : i64
        }} : tensor<3xi64>
        %x = tensor.extract %a[%c1, %c2] : {T}
        %r1 = tensor.from_elements %half, %x, %x : tensor<3x1xf32>""",
        (np.array([4, 4, 4]), np.array([[0.5], [X[1, 2]], [X[1, 2]]], "f4")),
    ),
    "gather and scatter": (
        f"""%r0 = tensor.gather %a[%b] gather_dims([0])
            : ({T}, tensor<3x1xi64>) -> tensor<3x1x7xf32>
        %n = arith.negf %r0 : tensor<3x1x7xf32>
        %r1 = tensor.scatter %n into %a[%b] scatter_dims([0]) unique
            : (tensor<3x1x7xf32>, {T}, tensor<3x1xi64>) -> {T}""",
        (X[ROWS], replaced(X, ROWS, -X[ROWS])),
    ),
    "an output map with a window": (
        f"""%w = tensor.extract_slice %a[0, 0][2, 3][1, 1] : {T} to tensor<2x3xf32>
        %o = tensor.splat %half : tensor<6xf32>
        %r0 = linalg.generic {{indexing_maps = [{LOOPS}, affine_map<(i, j) -> (2 * i + j)>],
            iterator_types = ["parallel", "parallel"]}}
            ins(%w : tensor<2x3xf32>) outs(%o : tensor<6xf32>) {{
            ^bb0(%x: f32, %y: f32):
            %s = arith.addf %x, %y : f32
            linalg.yield %s : f32
        }} -> tensor<6xf32>""",
        np.pad(X[0, :3], (0, 3)) + np.pad(X[1, :3], (2, 1)) + np.float32(0.5),
    ),
    "a fold whose order matters": (
        f"""%o = tensor.splat %half : tensor<7xf32>
        %r0 = linalg.reduce ins(%a : {T}) outs(%o : tensor<7xf32>) dimensions = [0]
            (%x: f32, %y: f32) {{
            %h = arith.mulf %y, %half : f32
            %s = arith.addf %h, %x : f32
            linalg.yield %s : f32
        }}""",
        (0.5**6 + 0.5 ** np.arange(4, -1, -1) @ X).astype("f4"),
    ),
    "a loop with constant bounds": (
        f"""%r0 = scf.for %i = %c1 to %c3 step %c1 iter_args(%t = %a) -> {T} {{
            %u = tensor.insert %half into %t[%i, %i] : {T}
            scf.yield %u : {T}
        }}""",
        replaced(X, ([1, 2], [1, 2]), 0.5),
    ),
    "a branch that guards a gather": (
        f"""%r0 = tensor.generate {{
            ^bb0(%i: index):
            %p = arith.cmpi ult, %i, %c3 : index
            %v = scf.if %p -> f32 {{
                %k = arith.addi %i, %c2 : index
                %x = tensor.extract %a[%k, %c0] : {T}
                scf.yield %x : f32
            }} else {{
                scf.yield %half : f32
            }}
            tensor.yield %v : f32
        }} : tensor<6xf32>""",
        np.pad(X[2:, 0], (0, 3), constant_values=0.5),
    ),
    "an exclusive scan": (
        f"""%s = tensor.splat %half : tensor<5xf32>
        %r0, %r1 = tm_tensor.scan dimension(1) inclusive(false) ins(%a : {T})
            outs(%a, %s : {T}, tensor<5xf32>) {{
            ^bb0(%x: f32, %y: f32):
            %z = arith.addf %x, %y : f32
            tm_tensor.yield %z : f32
        }} -> {T}, tensor<5xf32>""",
        (X.cumsum(1) - X + np.float32(0.5), X[:, :-1].sum(1) + np.float32(0.5)),
    ),
    "a scan with a region of its own": (
        f"""%s = tensor.empty() : tensor<7xf32>
        %r0, %last = tm_tensor.scan dimension(0) inclusive(true) ins(%a : {T})
            outs(%a, %s : {T}, tensor<7xf32>) {{
            ^bb0(%x: f32, %y: f32):
            %z = arith.subf %x, %y : f32
            tm_tensor.yield %z : f32
        }} -> {T}, tensor<7xf32>""",
        np.subtract.accumulate(X),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_ops(name, upstream):
    check(upstream, ARRAYS, *OTHERS[name])


@pytest.mark.parametrize("dim", [0, 1])
def test_a_fold_with_two_accumulators_at_any_size(dim):
    matrix, floats, integers = "tensor<?x?xf32>", "tensor<?xf32>", "tensor<?xi64>"
    compiled = sw.compile(sw.parse(f"""
        #kept = affine_map<(i, j) -> ({"ji"[dim]})>
        func.func @argmax(%x: {matrix}, %low: {floats}, %none: {integers}) -> {integers} {{
          %r:2 = linalg.generic {{indexing_maps = [{LOOPS}, #kept, #kept],
              iterator_types = {str(["reduction", "parallel"][:: 1 - 2 * dim]).replace("'", '"')}}}
              ins(%x : {matrix}) outs(%low, %none : {floats}, {integers}) {{
          ^bb0(%e: f32, %best: f32, %at: i64):
            %i = linalg.index {dim} : index
            %k = arith.index_cast %i : index to i64
            %p = arith.cmpf ogt, %e, %best : f32
            %m = arith.select %p, %e, %best : f32
            %n = arith.select %p, %k, %at : i64
            linalg.yield %m, %n : f32, i64
          }} -> ({floats}, {integers})
          return %r#1 : {integers}
        }}"""))  # fmt: skip
    for shape in [(1, 1), (3, 17), (67, 300), (0, 5), (5, 0)]:
        x = torch.randint(0, 9, shape).float()
        none = torch.full([shape[1 - dim]], -1)
        expected = x.argmax(dim) if shape[dim] else none
        assert_close(oracle.run(compiled, x, none.float(), none), expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_branch_that_is_taken_can_fail(sign, upstream):
    body = f"""%x = tensor.extract %a[%c0, %c0] : {T}
        %p = arith.cmpf ogt, %x, %half : f32
        %r0 = scf.if %p -> {T} {{
            cf.assert %p, "not taken"
            %e = math.exp %a : {T}
            scf.yield %e : {T}
        }} else {{
            scf.yield %a : {T}
        }}"""
    x = replaced(X, (0, 0), sign)
    check(upstream, [x], body, np.exp(x) if sign > 0 else x)


@pytest.mark.parametrize("mask", [None, "?", "f4"])
def test_attention(mask, upstream):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s).astype("f4") for s in [(2, 3, 4), (2, 5, 4), (2, 5, 6)]]
    if mask:
        visible = replaced(rng.random((2, 3, 5)) < 0.7, (1, 2), False)
        arrays.append(visible if mask == "?" else np.where(visible, 0.5, -np.inf).astype(mask))
    operands = (
        f"{', '.join(f'%{x}' for x in 'abcd'[: len(arrays)])} : {', '.join(map(tensor, arrays))}"
    )
    body = f"""%o = tensor.empty() : tensor<2x3x6xf32>
        %r0 = tm_tensor.attention ins({operands}) outs(%o : tensor<2x3x6xf32>)
            -> tensor<2x3x6xf32>"""
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.from_numpy, arrays))
    program = check(upstream, arrays, body, expected.numpy())
    assert [kernel.kind for kernel in sw.compile(program).report.kernels] == ["attention"]


def test_calls_globals_and_scalar_arguments():
    program = sw.parse("""
        ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
        ml_program.global private @bias(dense<[1.0, 2.0]> : tensor<2xf32>) : tensor<2xf32>
        func.func private @plus(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
          %z = arith.addf %x, %y : tensor<?xf32>
          return %z : tensor<?xf32>
        }
        func.func @forward(%x: tensor<?xf32>, %start: index, %k: f32)
            -> (tensor<?xf32>, index, f32) {
          %b = ml_program.global_load_const @bias : tensor<2xf32>
          %s = tensor.extract_slice %x[%start][2][1] : tensor<?xf32> to tensor<2xf32>
          %0 = tensor.cast %b : tensor<2xf32> to tensor<?xf32>
          %1 = tensor.cast %s : tensor<2xf32> to tensor<?xf32>
          %r = call @plus(%0, %1) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
          %n = arith.muli %start, %start : index
          %m = arith.negf %k : f32
          return %r, %n, %m : tensor<?xf32>, index, f32
        }""")
    for compiled in (sw.compile(program), sw.compile(assert_round_trips(program))):
        total, square, negated = compiled(X[0], start=3, k=np.array(2, "f4"))
        assert_close(total, X[0, 3:5] + np.float32([1, 2]))
        assert (square, negated) == (9, -2)
        with pytest.raises(sw.InputError, match="the slice leaves dimension 0"):
            compiled(X[0], 6, np.array(2, "f4"))
