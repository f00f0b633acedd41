"""The contenders, each set up the way that makes it fastest in its type.

An engine imports its library only when it is prepared, so no process pays for another's.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias
from unittest import mock

import torch

from benchmarks import cpuid
from benchmarks.workloads import Inputs

Run: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    threads: int
    avx2: bool
    folder: Path
    """The folder for the engine's caches. An empty one means a cold start."""
    exports: Path
    """The folder for the workload's exports. Engines share it only if it is warm."""


@dataclass(frozen=True)
class Loaded:
    """A peer's model, and the file that its weights came from."""

    run: Run
    weights: Path

    def __call__(self, *arrays: Any) -> Any:
        return self.run(*arrays)


@dataclass(frozen=True)
class Engine:
    prepare: Callable[..., Run]
    """Takes the model, its example and the settings, and `calibration` if `is_calibrated`."""
    convert: Callable[[torch.Tensor], Any] = lambda tensor: tensor
    """Converts an input to the engine's own kind of array. This is not timed."""
    count_kernels: Callable[[Any], int | None] = lambda run: None
    weigh: Callable[[Any], int | None] = lambda run: None
    """The bytes of its weights, where they can be known."""
    is_ours: bool = False
    is_calibrated: bool = False
    can_hold_to_avx2: bool = True
    """False for the engines that multiply in bf16, or with MLAS, which ignores oneDNN's limit."""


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


def stridewise(model: torch.nn.Module, example: Inputs, settings: Settings, **options: Any) -> Run:
    import stridewise as sw

    target = "cpu:haswell" if settings.avx2 else "cpu"
    return sw.compile(model, example, target=target, strict=True, **options)


def stridewise_backend(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    options: Any = {"target": "cpu:haswell"} if settings.avx2 else None
    return torch.compile(model, backend="stridewise", options=options)


def eager(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    return torch.inference_mode()(model.__call__)


def inductor(model: torch.nn.Module, example: Inputs, settings: Settings) -> Run:
    from torch._inductor import config

    config.freezing = True  # Dynamo reads this too, so it cannot be a per-call option.
    return torch.compile(model)


def onnxruntime(
    model: torch.nn.Module, example: Inputs, settings: Settings, fused: bool = False
) -> Run:
    export = functools.partial(_export_onnx, model, example, fused)
    return onnx_session(
        _exported(settings, "fused.onnx" if fused else "plain.onnx", export), settings
    )


def onnxruntime_int8(
    model: torch.nn.Module,
    example: Inputs,
    settings: Settings,
    calibration: Sequence[Inputs],
    fused: bool = False,
) -> Run:
    """Quantizes convolutions statically and transformers dynamically, as its manual advises."""
    if settings.avx2:
        cpuid.hold_to_avx2(settings.folder)
    # Without VNNI its products saturate, unless the weights have only seven bits.
    has_vnni = any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni")))
    reduce_range = settings.avx2 or not has_vnni

    def export(path: Path) -> None:
        import onnx
        from onnxruntime import quantization

        # This fusion would hide Q, K and V's weights in an operator that cannot be quantized.
        with mock.patch("onnxscript.rewriter.ort_fusions._core.fuse_attention", return_value=0):
            _export_onnx(model, example, fused, path)
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        prepared = onnx.load(path)
        how = {"per_channel": True, "reduce_range": reduce_range}
        if is_convolutional(model):
            names = [argument.name for argument in prepared.graph.input]
            feeds = (dict(zip(names, arrays)) for arrays in _as_arrays(calibration))
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(prepared, path, reader, activation_type=unsigned, **how)
        else:
            # ONNX cannot infer the types that ONNX Runtime's own operators give.
            how["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            # Its rule for Attention is left out, since it mistakes ONNX's operator for its own.
            quantization.quantize_dynamic(prepared, path, ["MatMul", "Gather"], **how)

    name = f"{'fused' if fused else 'plain'}-int{7 if reduce_range else 8}.onnx"
    return onnx_session(_exported(settings, name, export), settings)


def openvino(
    model: torch.nn.Module, example: Inputs, settings: Settings, precision: str = "f32"
) -> Run:
    return _openvino_request(_openvino_model(model, example, settings), settings, precision)


def openvino_int8(
    model: torch.nn.Module,
    example: Inputs,
    settings: Settings,
    calibration: Sequence[Inputs],
    precision: str = "f32",
) -> Run:
    """Quantizes with NNCF. `precision` is for the layers that it leaves in floating point."""

    def export(path: Path) -> None:
        ov = _import_openvino()
        import nncf

        quantized = nncf.quantize(
            ov.Core().read_model(_openvino_model(model, example, settings)),
            nncf.Dataset(_as_arrays(calibration)),
            subset_size=len(calibration),
            model_type=None if is_convolutional(model) else nncf.ModelType.TRANSFORMER,
        )
        ov.save_model(quantized, path, compress_to_fp16=False)

    return _openvino_request(_exported(settings, "int8.xml", export), settings, precision)


def is_convolutional(model: torch.nn.Module) -> bool:
    """Whether filters hold most of the weights."""
    filters = sum(x.numel() for x in model.parameters() if x.ndim == 4)
    return 2 * filters > sum(x.numel() for x in model.parameters())


def _as_arrays(calls: Sequence[Inputs]) -> list[list[Any]]:
    return [[tensor.numpy() for tensor in inputs] for inputs in calls]


def _export_onnx(model: torch.nn.Module, example: Inputs, fused: bool, path: Path) -> None:
    """In opset 23, where attention and RMS normalization stay whole.

    Or `fused` into ONNX Runtime's own operators, which help some models and slow others.
    """
    opset = 20 if fused else 23
    program = torch.onnx.export(model, example, dynamo=True, opset_version=opset, verbose=False)
    if fused:
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        optimize_for_ort(program.model)
    program.save(path)


def onnx_session(path: Path, settings: Settings) -> Run:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return Loaded(lambda *arrays: session.run(None, dict(zip(names, arrays)))[0], path)


def _import_openvino() -> Any:
    # Without this package OpenVINO and NNCF send nothing, and the user's consent file stays as is.
    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    return ov


def _openvino_model(model: torch.nn.Module, example: Inputs, settings: Settings) -> Path:
    def export(path: Path) -> None:
        ov, shapes = _import_openvino(), [tensor.shape for tensor in example]
        converted = ov.convert_model(torch.export.export(model, example), input=shapes)
        ov.save_model(converted, path, compress_to_fp16=False)

    return _exported(settings, "f32.xml", export)


def _openvino_request(path: Path, settings: Settings, precision: str) -> Run:
    properties = {
        "INFERENCE_PRECISION_HINT": precision,  # The default is bf16, on chips that have it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
    }
    compiled = _import_openvino().Core().compile_model(path, "CPU", properties)
    if settings.avx2:
        _check_avx2(compiled)
    request = compiled.create_infer_request()
    return Loaded(
        lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0],
        path.with_suffix(".bin"),
    )


def _check_avx2(compiled: Any) -> None:
    """Only products are checked. Layer norms and means, under 1% of the time, name AVX-512."""
    for layer in compiled.get_runtime_model().get_ops():
        kind, kernel = (layer.get_rt_info()[x].astype(str) for x in ("layerType", "primitiveType"))
        is_product = kind in ("Convolution", "FullyConnected", "MatMul", "Subgraph")
        if is_product and any(x in kernel for x in ("avx512", "amx", "vnni", "mlas")):
            raise RuntimeError(f"OpenVINO is not held to AVX2: a {kind} runs as {kernel}.")


def _exported(settings: Settings, name: str, export: Callable[[Path], None]) -> Path:
    """The file that `export` wrote, now or in an earlier run that got to the end of it."""
    finished, partial = settings.exports / name, settings.exports / f"{name}.partial"
    if not finished.exists():
        partial.mkdir(parents=True, exist_ok=True)
        export(partial / name)
        partial.rename(finished)
    return finished / name


def _ours(is_calibrated: bool = False, **options: Any) -> Engine:
    return Engine(
        functools.partial(stridewise, **options),
        count_kernels=lambda compiled: len(compiled.report.kernels),
        weigh=lambda compiled: compiled.report.weight_bytes,
        is_ours=True,
        is_calibrated=is_calibrated,
    )


def _peer(prepare: Callable[..., Run], **options: Any) -> Engine:
    prepare = functools.partial(prepare, **options)
    return Engine(prepare, torch.Tensor.numpy, can_hold_to_avx2=False)


def _int8_peer(prepare: Callable[..., Run], can_hold_to_avx2: bool, **options: Any) -> Engine:
    return Engine(
        functools.partial(prepare, **options),
        torch.Tensor.numpy,
        weigh=lambda loaded: loaded.weights.stat().st_size,
        is_calibrated=True,
        can_hold_to_avx2=can_hold_to_avx2,
    )


F32_ENGINES = {
    "stridewise": _ours(),
    "stridewise-backend": Engine(stridewise_backend, is_ours=True),
    "eager": Engine(eager),
    "inductor": Engine(inductor),
    "onnxruntime": _peer(onnxruntime),
    "onnxruntime-fused": _peer(onnxruntime, fused=True),
    "openvino": _peer(openvino),
}
BF16_ENGINES = {
    "stridewise-bf16": replace(_ours(compute="bfloat16"), can_hold_to_avx2=False),
    "openvino-bf16": _peer(openvino, precision="bf16"),
}
INT8_ENGINES = {
    "stridewise-int8": _ours(compute="int8"),
    "stridewise-int8-calibrated": _ours(is_calibrated=True, compute="int8"),
    "onnxruntime-int8": _int8_peer(onnxruntime_int8, cpuid.can_hold_to_avx2()),
    "onnxruntime-int8-fused": _int8_peer(onnxruntime_int8, cpuid.can_hold_to_avx2(), fused=True),
    "openvino-int8": _int8_peer(openvino_int8, can_hold_to_avx2=True),
    "openvino-int8-bf16": _int8_peer(openvino_int8, can_hold_to_avx2=False, precision="bf16"),
}
ENGINES = F32_ENGINES | BF16_ENGINES | INT8_ENGINES
