"""The compiler's stages, in order."""

from __future__ import annotations

import functools

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.instrumentation import instrumented
from stridewise.compiler.parts import compile_in_parts
from stridewise.compiler.portable import PortableProgram
from stridewise.dtypes import BY_NAME, i32, i64
from stridewise.ir.program import Program
from stridewise.ir.verifier import verify
from stridewise.narrowing.passes import narrow
from stridewise.passes.nests.bufferize import to_launches, with_starts
from stridewise.passes.nests.in_place import update_in_place
from stridewise.passes.program.fold import fold_constants
from stridewise.passes.program.quantize import quantize_weights
from stridewise.passes.program.views import copies_to_views
from stridewise.passes.stages.attention import fuse_attention
from stridewise.passes.stages.fuse import fuse_epilogues, fuse_producers, fuse_widenings
from stridewise.passes.stages.lower import lower
from stridewise.passes.stages.siblings import stack_siblings
from stridewise.passes.stages.split_reductions import split_reductions
from stridewise.runtime.cpu.runner import CpuRunner
from stridewise.support.debug_hooks import log
from stridewise.targets.cpu.build import build
from stridewise.targets.cpu.tuning import tuned_variants
from stridewise.targets.families import Target, find_target, narrowing_for
from stridewise.targets.gpu.build import Backend, build_for_gpu
from stridewise.targets.interface import Built
from stridewise.targets.options import PassOptions
from stridewise.targets.tosa.build import Tosa, build_for_tosa


@instrumented()
def compile_program(program: Program, target: str, options: PassOptions) -> Compilation:
    log.info("folding constants")
    program = fold_constants(copies_to_views(verify(program)))
    if options.weights:
        log.info("quantizing weights")
        program = quantize_weights(program, BY_NAME[options.weights])
    return compile_folded(program, target, options)


@instrumented()
def compile_folded(program: Program, target: str, options: PassOptions) -> Compilation:
    """The stages that depend on the target. A saved model holds the program as it is here."""
    narrowed, report = narrow(program, narrowing_for(target, options.narrow), options.ranges)
    compile_whole = functools.partial(_compile_whole, options=options)
    executable = compile_in_parts(narrowed, find_target(target), compile_whole)
    packed = (x for part in executable.walk() for x in part.weights)
    return Compilation(
        narrowed.signature,
        narrowed.parameters,
        executable,
        report,
        portable=None if program.calls else PortableProgram.of(program, packed, target, options),
        compile_variant=functools.partial(compile_program, target=target, options=options),
    )


def _compile_whole(program: Program, target: Target, prefix: str, options: PassOptions) -> Built:
    """The stages for a program with no fallback and no branch. Its functions get `prefix`."""
    if isinstance(target, Tosa):  # Whoever runs the graph does the fusing.
        log.info("generating code")
        return build_for_tosa(program, prefix)
    log.info("fusing")
    graph = lower(program, word=i64 if target.has_64_bits else i32)
    graph = fuse_widenings(graph)
    graph = fuse_epilogues(graph)
    graph = fuse_producers(graph)
    graph = fuse_attention(graph)
    graph = stack_siblings(graph)
    graph = split_reductions(graph)
    if isinstance(target, Backend):
        log.info("generating code")
        return build_for_gpu(graph, target, prefix)
    log.info("choosing layouts")
    launches = to_launches(graph)
    graph, launches = update_in_place(graph, launches, program.signature.writes)
    launches = [*map(with_starts, launches)]
    variants = tuned_variants(graph, launches, target, options) if options.tuning_seconds else {}
    log.info("generating code")
    planned = build(graph, launches, target, options, variants, prefix)
    return Built(CpuRunner(planned.plan), planned.kernels, planned.source, planned.plan.weights)
