"""CPU matrix instructions: each is one row, which the one GEMM runs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from ops.test_experts import Grouped
from oracle import assert_close, assert_same_bits, check, run
from torch import nn

import stridewise as sw
from schedules.emulator import emulate
from schedules.test_attention import banded, operands
from schedules.tiles import Emulator
from stridewise.dtypes import bf16, f32, i8, i32, u8
from stridewise.kernel import cpu_instructions
from stridewise.kernel.cpu_instructions import cpu_instruction
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.runtime.cpu import machine
from stridewise.targets.cpu import chips, printer

LANES = chips.find_cpu(None).chip.lanes(f32)
_LLVM_TYPES = {bf16: "bfloat", f32: "float", i8: "i8", u8: "i8", i32: "i32"}
_WIDENINGS = {bf16: "fpext", i8: "sext", u8: "zext"}


def plain_function(name: str, instruction: MatrixInstruction) -> str:
    """`c[i][j] += a[i][p] * b[j][p]` in LLVM's ordinary operations.

    With one row, lane `j` reads its own group of `a`, as x86 and Arm do.
    """
    m, n, k = instruction.m, instruction.n, instruction.k
    types = {"a": instruction.a.dtype, "b": instruction.b.dtype}
    wide = _LLVM_TYPES[instruction.c.dtype]
    sums, prefix = f"<{m * n} x {wide}>", "f" if wide == "float" else ""
    given = {x: f"<{n * k} x {_LLVM_TYPES[dtype]}> %{x}" for x, dtype in types.items()}
    lines = [f"define internal {sums} @{name}({sums} %c0, {given['a']}, {given['b']}) {{"]
    for p in range(k):
        for x, dtype in types.items():
            groups = [i if x == "a" and m > 1 else j for i in range(m) for j in range(n)]
            picks = f"<{m * n} x i32> <{', '.join(f'i32 {g * k + p}' for g in groups)}>"
            picked = f"<{m * n} x {_LLVM_TYPES[dtype]}> %{x}{p}"
            lines += [
                f"%{x}{p} = shufflevector {given[x]}, {given[x]}, {picks}",
                f"%w{x}{p} = {_WIDENINGS[dtype]} {picked} to {sums}",
            ]
        lines += [
            f"%t{p} = {prefix}mul {sums} %wa{p}, %wb{p}",
            f"%c{p + 1} = {prefix}add {sums} %c{p}, %t{p}",
        ]
    return "\n".join([*lines, f"ret {sums} %c{k}", "}"])


@pytest.fixture
def only_row(monkeypatch):
    """Makes an instruction the only one that there is."""

    def install(instruction: MatrixInstruction) -> None:
        monkeypatch.setattr(cpu_instructions, "ON_VECTORS", (instruction,))
        # A chip remembers its instructions.
        monkeypatch.setattr(chips, "_NAMED", {x: replace(y) for x, y in chips._NAMED.items()})
        chips._this_cpu.cache_clear()

    yield install
    chips._this_cpu.cache_clear()


@pytest.fixture
def stand_in(only_row, monkeypatch):
    """Gives this machine an instruction, with a plain function in the place of its intrinsic."""

    def install(shape, types) -> None:
        feature = chips.find_cpu(None).chip.vector_unit.features[0]
        spelling = "call {sums} @stand_in({c}, {a}, {b})"
        instruction = cpu_instruction("stand_in", shape, types, feature, spelling)
        only_row(instruction)
        start = printer._Printer.__init__

        def with_definition(self, *args) -> None:
            start(self, *args)
            self.declarations[plain_function("stand_in", instruction)] = None

        monkeypatch.setattr(printer._Printer, "__init__", with_definition)

    return install


def calls(compiled: sw.Compiled, name: str = "stand_in") -> int:
    """How many kernels call the function."""
    kernels = compiled.source().split("\n; ")
    return sum(any("call" in x and f"@{name}(" in x for x in y.splitlines()) for y in kernels)


def codes(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def channels_last_conv(image, filters):
    image, filters = image.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2)
    return F.conv2d(image, filters, padding=1).permute(0, 2, 3, 1)


INTEGER_SHAPES = [(1, LANES, 4), (2, LANES // 2, 8)]


@pytest.mark.parametrize("shape", INTEGER_SHAPES, ids=["one row", "two rows"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 7, 16), (23, 53, 72), (11, 40, 40_000)])
def test_a_new_integer_instruction_is_exact_in_every_layout(stand_in, shape, m, n, k) -> None:
    stand_in(shape, (u8, i8, i32))
    weight, transposed = codes(torch.int8, n, k), codes(torch.int8, k, n)

    def model(lefts, y, z):
        return [x.int() @ w.int() for x, w in zip(lefts, (weight.t(), transposed, y.t(), z))]

    lefts = [codes(torch.uint8, m, k) for _ in range(4)]
    args = lefts, codes(torch.int8, n, k), codes(torch.int8, k, n)
    # With one row and no weight to pack, a contraction is a plain reduction.
    assert calls(check(model, *args)) == (4 if m > 1 else 2)


@pytest.mark.parametrize("shape", INTEGER_SHAPES, ids=["one row", "two rows"])
def test_rows_that_are_not_in_words_are_packed(stand_in, shape) -> None:
    stand_in(shape, (u8, i8, i32))
    weight = codes(torch.int8, 24, 35)

    def model(x, y):
        return [rows.int() @ weight.int() for rows in (x.t(), y[:, 1:25], y[:, :24] ^ 5)]

    assert calls(check(model, codes(torch.uint8, 24, 9), codes(torch.uint8, 13, 28))) == 3


def test_an_instruction_takes_dynamic_sizes(stand_in) -> None:
    stand_in((2, LANES // 2, 8), (u8, i8, i32))
    rows, k = torch.export.Dim("rows"), 8 * torch.export.Dim("groups", max=1 << 16)

    def model(x, y):
        return x.int() @ y.t().int()

    def factors(m: int, k: int):
        return codes(torch.uint8, m, k), codes(torch.int8, 21, k)

    shapes = [{0: rows, 1: k}, {1: k}]
    compiled = sw.compile(model, factors(9, 24), dynamic_shapes=shapes, strict=True)
    assert calls(compiled) == 1
    for args in (factors(2, 16), factors(31, 30_008)):
        assert_same_bits(run(compiled, *args), model(*args))


def test_other_types_and_broken_groups_take_the_multiply_add(stand_in) -> None:
    stand_in((1, LANES, 4), (u8, i8, i32))

    def model(x, y):
        return x[:, :22].int() @ y[:22].int(), x.short().int() @ y.int(), x.long() @ y.long()

    assert not calls(check(model, codes(torch.uint8, 9, 24), codes(torch.int8, 24, 20)))


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (F.linear, (9, 34), (50, 34)),
        (F.linear, (33, 9000), (70, 9000)),
        (channels_last_conv, (2, 7, 5, 6), (20, 3, 3, 6)),
    ],
)
def test_bfloat16_pairs_on_any_machine(stand_in, function, left, right, is_constant) -> None:
    stand_in((1, LANES, 2), (bf16, bf16, f32))
    x, weight = torch.randn(left).bfloat16(), torch.randn(right).bfloat16()
    model, args = (lambda x: function(x, weight), (x,)) if is_constant else (function, (x, weight))
    assert calls(check(model, *args)) == 1


def test_attention_in_pairs_skips_hidden_keys_on_any_machine(stand_in) -> None:
    stand_in((1, LANES, 2), (bf16, bf16, f32))
    model, args = F.scaled_dot_product_attention, [*operands(37, 611), banded(37, 611, 290)]
    compiled = sw.compile(model, tuple(args), compute="bfloat16")
    assert calls(compiled) == 1
    assert_close(run(compiled, *args), model(*args), 0.02)
    args[1][0, 0, 3, 0] = args[2][1, 1, 3, 0] = torch.nan  # Each is the low half of a pair.
    assert compiled(*args).isnan().equal(model(*args).isnan())


def test_filters_are_regrouped_ahead_of_time(stand_in) -> None:
    """Neighbouring channels of these filters lie nine elements apart."""
    stand_in((2, LANES // 2, 4), (bf16, bf16, f32))
    filters = torch.randn(20, 8, 3, 3).bfloat16()

    def model(image):
        return F.conv2d(image.permute(0, 3, 1, 2), filters, padding=1).permute(0, 2, 3, 1)

    compiled = check(model, torch.randn(2, 7, 5, 8).bfloat16())
    assert calls(compiled) == 1 and "prepacked" in str(compiled.report)


def test_an_instruction_that_flushes_takes_only_operands_that_lie_in_words() -> None:
    weight = torch.randn(32, 32).bfloat16()

    def model(x, y):
        rows = x[:, :32]
        return F.linear(rows, y), rows @ weight, rows @ y, F.linear(x[:, 1:33], weight)

    args = torch.randn(9, 34).bfloat16(), weight.clone()
    kernels = sw.compile(model, args, target="cpu:znver4").report.kernels
    assert ["vdpbf16ps" in x.schedule for x in kernels] == [True, True, False, False]


def _layers():
    """A convolution and a linear layer, with tails in M and N."""
    model = nn.Sequential(
        nn.Conv2d(64, 72, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(72 * 8, 40)
    )
    return model, torch.randn(5, 64, 2, 4)


@pytest.fixture
def tiles(stand_in, monkeypatch):
    """Gives this machine AMX, emulated, beside the vector instruction of the given types."""
    emulator = Emulator()

    def install(k, types) -> Emulator:
        stand_in((1, LANES, k), types)
        features = chips.find_cpu(None).chip.vector_unit.features[:1]
        rows = tuple(replace(x, features=features) for x in cpu_instructions.ON_TILES)
        monkeypatch.setattr(cpu_instructions, "ON_TILES", rows)
        monkeypatch.setattr(printer._Printer, "_x86", lambda p, *x: p.do(emulator.call(*x)))
        chips._this_cpu.cache_clear()
        return emulator

    yield install
    assert not emulator.faults


@pytest.mark.parametrize(("m", "n", "k"), [(5, 7, 64), (70, 45, 192), (33, 20, 16_384)])
def test_amx_multiplies_bytes_exactly(tiles, m, n, k) -> None:
    emulator, weight = tiles(4, (u8, i8, i32)), codes(torch.int8, k, n)

    def model(x, y):
        return torch._int_mm(x, weight), torch._int_mm(x, y)

    compiled = check(model, codes(torch.int8, m, k), codes(torch.int8, k, n))
    assert str(compiled.report).count("tdpbusd") == 2
    assert {"ldtilecfg", "tdpbusd", "tilerelease"} <= emulator.calls


@pytest.mark.parametrize(
    ("compute", "k", "types", "name"),
    [("int8", 4, (u8, i8, i32), "tdpbusd"), ("bfloat16", 2, (bf16, bf16, f32), "tdpbf16ps")],
)
def test_amx_agrees_with_vectors_for_any_number_of_rows(tiles, compute, k, types, name) -> None:
    emulator, (model, x) = tiles(k, types), _layers()
    shapes = [{0: torch.export.Dim("batch")}]
    compiled = sw.compile(model, (x,), dynamic_shapes=shapes, compute=compute)
    assert name in str(compiled.report) and name in emulator.calls
    assert compiled.report.error < 0.02
    assert_close(run(compiled, x[:1]), run(compiled, x)[:1], 1e-3)  # One row takes vectors.


def test_amx_multiplies_stacked_experts(tiles) -> None:
    emulator, model = tiles(4, (u8, i8, i32)), Grouped(5, 128, 40)
    arguments = torch.randn(50, 128), torch.tensor([1, 6, 6, 47, 50]).int()
    compiled = sw.compile(model, arguments, compute="int8")
    assert "tdpbusd" in emulator.calls
    assert_close(run(compiled, *arguments), model(*arguments).detach(), 0.02)


@pytest.mark.parametrize("compute", ["int8", "bfloat16"])
def test_llvm_builds_amx(compute) -> None:
    model, x = _layers()
    compiled = sw.compile(model, (x,), target="cpu:sapphirerapids", compute=compute, check=False)
    assert "@llvm.x86.tdpb" in compiled.source()


@pytest.mark.parametrize(
    ("chip", "compute", "name"),
    [
        ("cortex-a72", "int8", "smull"),
        ("neoverse-n1", "int8", "sdot"),
        ("neoverse-v1", "int8", "smmla"),
        ("neoverse-v1", "bfloat16", "bfmmla"),
    ],
)
def test_arms_instructions_under_qemu(tool, tmp_path, chip, compute, name) -> None:
    layers, x = _layers()
    weight, rows = codes(torch.int8, 40, 21), codes(torch.uint8, 11, 40)
    weight[0], rows[0] = -128, 255

    def model(x, rows):
        return layers(x), rows.int() @ weight.int()

    compiled = sw.compile(model, (x, rows), target=f"cpu:{chip}", compute=compute, strict=True)
    assert str(compiled.report).count(f"by {name},") == (3 if compute == "int8" else 2)
    (floats, integers), expected = emulate(compiled, (x, rows), tmp_path, tool), model(x, rows)
    assert_same_bits(integers, expected[1])
    assert_close(floats, expected[0].detach(), 0.02)


@pytest.mark.parametrize("chip", ["apple-m2", "neoverse-n1", "haswell", "icelake-server"])
def test_a_chip_with_no_faster_bfloat16_keeps_the_kernels_of_f32(chip) -> None:
    model = nn.Sequential(nn.Conv2d(32, 64, 1), nn.Conv2d(64, 64, 3, padding=1))
    program = sw.capture(model, (torch.randn(1, 32, 28, 28),))
    wide, narrow = (
        sw.compile(program, target=f"cpu:{chip}", compute=x) for x in (None, "bfloat16")
    )
    assert "Winograd" in str(wide.report)
    assert [x.schedule for x in narrow.report.kernels] == [x.schedule for x in wide.report.kernels]


def test_arms_features_are_read_from_the_system(monkeypatch) -> None:
    monkeypatch.setattr(machine.sys, "platform", "linux")
    monkeypatch.setattr(machine.linux, "text", lambda _: "Features\t: fp asimddp svebf16 i8mm\n")
    assert machine.arm_features() == {"dotprod", "i8mm"}
