"""The contenders, each set up the way that makes it fastest in f32.

An engine imports its library only when it is prepared, so no process pays for another's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch

from benchmarks.workloads import Inputs

Run: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    threads: int
    avx2: bool
    folder: Path
    """The folder for the engine's caches and exports. An empty one means a cold start."""


@dataclass(frozen=True)
class Engine:
    prepare: Callable[[torch.nn.Module, Inputs, Settings], Run]
    convert: Callable[[torch.Tensor], Any] = lambda tensor: tensor
    """Converts an input to the engine's own kind of array. This is not timed."""
    count_kernels: Callable[[Any], int | None] = lambda run: None
    is_ours: bool = False
    can_hold_to_avx2: bool = True
    """False for the engines that multiply matrices with MLAS, which ignores oneDNN's limit."""


def environment(settings: Settings) -> dict[str, str]:
    """The variables that libraries read as they load, so a worker has to start with them."""
    variables = {
        "ORT_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": str(settings.threads),
        "STRIDEWISE_CACHE_DIR": str(settings.folder / "stridewise"),
        # Inductor's precompiled headers live elsewhere: it pays for them once per machine.
        "TORCHINDUCTOR_CACHE_DIR": str(settings.folder / "inductor"),
    }
    if settings.avx2:
        variables |= {
            "ATEN_CPU_CAPABILITY": "avx2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "TORCHINDUCTOR_CPP_MARCH": "haswell",
        }
    return variables


def stridewise(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    import stridewise as sw

    target = "cpu:haswell" if settings.avx2 else "cpu"
    return sw.compile(model, example, target=target, strict=True)


def stridewise_backend(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    options: Any = {"target": "cpu:haswell"} if settings.avx2 else None
    return torch.compile(model, backend="stridewise", options=options)


def eager(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    return torch.inference_mode()(model.__call__)


def inductor(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    from torch._inductor import config

    config.freezing = True  # Dynamo reads this too, so it cannot be a per-call option.
    return torch.compile(model)


def onnxruntime(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    """Uses opset 23, in which attention and RMS normalization stay whole."""
    return _onnx_session(settings, lambda: _export_onnx(model, example, opset=23))


def onnxruntime_fused(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    """Uses ONNX Runtime's own transformer operators, which help some models and slow others."""

    def export() -> Any:
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        program = _export_onnx(model, example, opset=20)
        optimize_for_ort(program.model)
        return program

    return _onnx_session(settings, export)


def openvino(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    # Without its telemetry package OpenVINO sends nothing, and the user's consent file stays as is.
    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    def export(folder: Path) -> None:
        shapes = [tensor.shape for tensor in example]
        converted = ov.convert_model(torch.export.export(model, example), input=shapes)
        ov.save_model(converted, folder / "model.xml", compress_to_fp16=False)

    properties = {
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16, on chips that have it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
    }
    path = _exported(settings, export) / "model.xml"
    request = ov.Core().compile_model(path, "CPU", properties).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def _export_onnx(model: torch.nn.Module, example: Inputs, opset: int) -> Any:
    return torch.onnx.export(model, example, dynamo=True, opset_version=opset, verbose=False)


def _onnx_session(settings: Settings, export: Callable[[], Any]) -> Run:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    path = _exported(settings, lambda folder: export().save(folder / "model.onnx")) / "model.onnx"
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays)))[0]


def _exported(settings: Settings, export: Callable[[Path], None]) -> Path:
    """The folder that `export` filled, now or in an earlier run that got to the end of it."""
    finished, partial = settings.folder / "exported", settings.folder / "exporting"
    if not finished.exists():
        partial.mkdir(exist_ok=True)
        export(partial)
        partial.rename(finished)
    return finished


ENGINES = {
    "stridewise": Engine(
        stridewise, count_kernels=lambda compiled: len(compiled.report.kernels), is_ours=True
    ),
    "stridewise-backend": Engine(stridewise_backend, is_ours=True),
    "eager": Engine(eager),
    "inductor": Engine(inductor),
    "onnxruntime": Engine(onnxruntime, torch.Tensor.numpy, can_hold_to_avx2=False),
    "onnxruntime-fused": Engine(onnxruntime_fused, torch.Tensor.numpy, can_hold_to_avx2=False),
    "openvino": Engine(openvino, torch.Tensor.numpy, can_hold_to_avx2=False),
}
