"""What the vendors' own tools make of the kernels."""

import functools
import re

import pytest
import torch
from models.architectures import ARCHITECTURES

import stridewise as sw
from vendors.programs import FLOAT8, product
from vendors.toolkits import CHIPS, MATRIX_PRODUCT

GLOBAL_LOAD = r"\b(?:LDG|LDGSTS)\.\S+|(?:buffer|global)_load\w+"
WAIT_FOR_ALL_LOADS = r"DEPBAR\.LE SB0, 0x0|vmcnt\(0\)"
DIVISION = r"MUFU\.RCP|CALL.*div|IMAD\.HI|v_rcp|[sv]_mul_hi"
"""Neither chip has an instruction: it takes a reciprocal, or for a constant a high product."""
F16, BF16 = (torch.float16,) * 2, (torch.bfloat16,) * 2
OCP, FNUZ = FLOAT8[:2], FLOAT8[2:]


@functools.cache
def large_product(a, b):
    """Too deep for ptxas to unroll, and with a last tile that is cut short along every axis."""
    model, *args = product(a, b, 8208, rows=1032)
    return sw.capture(model, args)


def only_kernel(toolkits, program, target):
    (kernel,) = toolkits.build(sw.compile(program, target=target)).values()
    assert not kernel.spilled_bytes
    return kernel


@pytest.mark.parametrize(
    ("target", "dtypes", "instruction"),
    [
        ("cuda:sm_80", F16, "HMMA.16816.F32 "),
        ("cuda:sm_90", BF16, "HMMA.16816.F32.BF16"),
        ("cuda:sm_89", OCP, "QMMA.16832.F32.E4M3.E5M2"),
        ("cuda:sm_90", OCP, "HMMA.16816.F32 "),  # That is how ptxas does FP8's `mma` there.
        ("cuda:sm_80", OCP, "HMMA.16816.F32.BF16"),
        ("cuda:sm_89", FNUZ, "HMMA.16816.F32.BF16"),
        ("amdgpu:gfx90a", F16, "v_mfma_f32_16x16x16f16"),
        ("amdgpu:gfx942", BF16, "v_mfma_f32_16x16x16_bf16"),
        ("amdgpu:gfx942", FNUZ, "v_mfma_f32_16x16x32_fp8_bf8"),
        ("amdgpu:gfx942", OCP, "v_mfma_f32_16x16x16_bf16"),
        ("amdgpu:gfx90a", FNUZ, "v_mfma_f32_16x16x16bf16_1k"),
        pytest.param("amdgpu:gfx950", F16, "v_mfma_f32_16x16x32_f16", marks=pytest.mark.slow),
        ("amdgpu:gfx950", OCP, "v_mfma_f32_16x16x32_fp8_bf8"),
        pytest.param("amdgpu:gfx950", FNUZ, "v_mfma_f32_16x16x32_bf16", marks=pytest.mark.slow),
    ],
)
def test_a_main_loop_multiplies_matrices_loads_128_bits_and_never_divides(
    target, dtypes, instruction, toolkits
):
    loop = only_kernel(toolkits, large_product(*dtypes), target).main_loop

    assert instruction in loop
    loads = re.findall(GLOBAL_LOAD, loop)
    assert loads and all(re.search(r"\.128|dwordx4", load) for load in loads), loads
    assert not re.search(DIVISION, loop)


@pytest.mark.parametrize("target", ["cuda:sm_90", "amdgpu:gfx942"])
def test_a_convolution_finds_its_pixels_without_dividing_in_the_loop(target, toolkits):
    layer = torch.nn.Conv2d(96, 96, 3, padding=1).half()
    program = sw.capture(layer, (torch.empty(3, 96, 27, 27).half(),))
    kernel = only_kernel(toolkits, program, target)
    assert re.search(DIVISION, kernel.assembly) and not re.search(DIVISION, kernel.main_loop)


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.parametrize("chip", ["cuda:sm_90", "amdgpu:gfx942"])
def test_from_depth_2_the_next_loads_are_under_way_during_the_products(chip, depth, toolkits):
    loop = only_kernel(toolkits, large_product(*F16), f"{chip}+depth{depth}").main_loop

    loads = [*re.finditer(GLOBAL_LOAD, loop)]
    first_product = re.search(MATRIX_PRODUCT, loop).start()
    assert loads and loads[-1].end() < first_product
    is_waited_for = re.search(WAIT_FOR_ALL_LOADS, loop[loads[-1].end() : first_product])
    assert bool(is_waited_for) == (depth == 1)


def test_sums_do_not_sink_into_the_branches_that_store_them():
    """They would keep their factors in registers all that time, and spill."""
    model, *args = product(torch.float32, torch.float32, 16)
    once_staged = sw.compile(model, args, target="cuda:sm_90").source().partition("bar.sync")[2]
    assert "fma.rn" in once_staged and not re.search(r"(?s)\bbra\b.*fma\.rn", once_staged)


def test_ptxas_keeps_a_short_pipelined_loop(toolkits):
    model, *args = product(*F16, 384, rows=1032)
    kernel = only_kernel(toolkits, sw.capture(model, args), "cuda:sm_90")
    assert re.search(GLOBAL_LOAD, kernel.main_loop)


@functools.cache
def small_model(name):
    architecture = ARCHITECTURES[name]
    return sw.capture(architecture.build(), (), architecture.inputs(1, 16))


@pytest.mark.parametrize(("name", "target"), [*zip(["bert", "resnet", "resnet", "bert"], CHIPS)])
def test_every_kernel_of_a_small_model_builds_with_no_spills(name, target, toolkits):
    compiled = sw.compile(small_model(name), target=target, strict=True)
    kernels = toolkits.build(compiled, disassemble=False)
    assert not [name for name, kernel in kernels.items() if kernel.spilled_bytes]


def test_amds_source_assembles_as_one_file(toolkits, tmp_path):
    compiled = sw.compile(small_model("bert"), target="amdgpu:gfx942")
    (source := tmp_path / "model.s").write_text(compiled.source())
    options = "-triple=amdgcn-amd-amdhsa", "-mcpu=gfx942", "-filetype=obj"

    toolkits.run("llvm-mc-22", *options, source, "-o", binary := tmp_path / "model.o")

    listed = re.findall(r"\.symbol: +(\w+)\.kd", toolkits.run("llvm-readelf-22", "-n", binary))
    assert set(listed) == {kernel.name for kernel in compiled.report.kernels}
