"""All the passes of the compiler, in order. A target only says which of them apply to it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.instrumentation import instrumented
from stridewise.compiler.part_cache import compile_or_load
from stridewise.compiler.parts import compile_in_parts
from stridewise.compiler.portable import PortableProgram
from stridewise.compiler.rounding import Rounding
from stridewise.dtypes import i8, i32, i64
from stridewise.errors import UnsupportedError
from stridewise.ir.nests import Nests
from stridewise.ir.program import Program
from stridewise.ir.stages import Graph, noting_reads
from stridewise.ir.verifier import verify
from stridewise.narrowing.passes import narrow
from stridewise.passes.nests.bufferize import bufferize, hoist_starts, legalize
from stridewise.passes.nests.in_place import copy_over_inputs, overwrite_in_place, update_in_place
from stridewise.passes.nests.layers import repeat_layers
from stridewise.passes.nests.pieces import cut_at_seams
from stridewise.passes.nests.split_keys import split_keys
from stridewise.passes.nests.updates import join_updates
from stridewise.passes.program.fold import fold_constants
from stridewise.passes.program.layers import find_layers
from stridewise.passes.program.quantize import quantize_weights
from stridewise.passes.program.raise_dequantize import raise_dequantize
from stridewise.passes.program.routes import route_products
from stridewise.passes.program.unroll import unroll_loops
from stridewise.passes.program.views import copies_to_views
from stridewise.passes.stages.attention import fuse_attention
from stridewise.passes.stages.bands import fuse_bands
from stridewise.passes.stages.fuse import (
    fuse_dequantize,
    fuse_epilogues,
    fuse_pieces,
    fuse_producers,
)
from stridewise.passes.stages.integer_products import expand_zero_points
from stridewise.passes.stages.lower import drop_aliases, lower
from stridewise.passes.stages.progressions import fit_progressions
from stridewise.passes.stages.ranks import select_ranks
from stridewise.passes.stages.rotations import undo_rotations
from stridewise.passes.stages.rounding import round_factors
from stridewise.passes.stages.siblings import stack_siblings
from stridewise.passes.stages.split_kernels import split_phases
from stridewise.passes.stages.split_reductions import split_k, split_reductions
from stridewise.runtime.executable import Executable, Part
from stridewise.runtime.report import RoundingReport
from stridewise.support.debug_hooks import is_observed, log
from stridewise.targets.families import check_compute, find_target, narrowing_for
from stridewise.targets.options import PassOptions
from stridewise.targets.target import Target
from stridewise.weights.formats import Storage, find_compute


@instrumented()
def compile_program(
    program: Program, target: str, options: PassOptions, rounding: Rounding | None = None
) -> Compilation:
    """`rounding` is how the matrices are stored, if `options` ask for that."""
    # Only a guard compiles variants, and without one the codes need not outlive the build.
    again = functools.partial(compile_program, target=target, options=options, rounding=rounding)
    compile_variant = again if program.signature.guard else None
    program, report = folded(program), RoundingReport()
    if rounding:
        own = tuple(x for x in rounding.report.layers if x.weight in program.weights)
        report = rounding.report._replace(layers=own)
        options = replace(options, keep_wide=tuple(rounding.keep_wide))
        storage = Storage.of(options.weights, options.compute)
        program = quantize_weights(program, storage, options.keep_wide, rounding.layers)
    compilation = compile_folded(program, target, options)
    return replace(compilation, compile_variant=compile_variant, rounding=report)


def folded(program: Program) -> Program:
    """The passes that come before rounding."""
    log.info("folding constants")
    program = copies_to_views(verify(program))
    program = raise_dequantize(program)
    program = fold_constants(program)
    return route_products(program)


@instrumented()
def compile_folded(program: Program, target: str, options: PassOptions) -> Compilation:
    """The passes that depend on the target. A saved model holds the program as it is here."""
    check_compute(target, options.compute)
    unrolled = unroll_loops(program, find_target(target).most_unrolled)
    narrowed, report = narrow(unrolled, narrowing_for(target, options.narrow), options.ranges)
    compile_whole = functools.partial(compile_or_load, _compile_whole, options=options)
    executable = compile_in_parts(narrowed, find_target(target), compile_whole)
    _refuse_copies(narrowed, executable)
    packed = (x for part in executable.walk() for x in part.weights)
    return Compilation(
        narrowed.signature,
        narrowed.parameters,
        executable,
        report,
        portable=None if program.calls else PortableProgram.of(program, packed, target, options),
    )


def _compile_whole(program: Program, target: Target, prefix: str, options: PassOptions) -> Part:
    """The passes for a program with no fallback, branch or loop. Its functions get `prefix`."""
    form = (
        _each_layer_once(program, target, options)
        if target.has_kernels
        else _lowered(program, target)
    )
    log.info("generating code")
    return target.generate(form, options, prefix)


def _lowered(program: Program, target: Target) -> Graph:
    return lower(program, word=i64 if target.has_64_bits else i32)


def _each_layer_once(program: Program, target: Target, options: PassOptions) -> Nests:
    """The nests of `_to_nests`, which is given only the first few of any equal layers."""
    # Observers are shown every layer. Rounding reads weights, so its layers are not equal.
    if not (is_observed() or options.compute) and (layers := find_layers(program)):
        with noting_reads() as read:
            short = _each_layer_once(layers.short, target, options)
        depends_on_data = any(not read.isdisjoint(names) for names in layers.weights)
        if not depends_on_data and (nests := repeat_layers(short, layers, program.weights)):
            return nests
    return _to_nests(program, target, options)


def _to_nests(program: Program, target: Target, options: PassOptions) -> Nests:
    graph = _lowered(program, target)
    log.info("fusing")
    graph = drop_aliases(graph, program.signature, only_whole=not target.addresses_views)
    if not target.has_workgroups:
        graph = select_ranks(graph)
    graph = fuse_dequantize(graph)
    if compute := find_compute(options.compute):
        types = target.factor_types(compute, is_rounded=True)
        graph = round_factors(graph, compute, types, options.keeps_wide)
    graph = undo_rotations(graph)
    if target.has_bands:
        graph = fuse_bands(graph)
    graph = fuse_pieces(graph)
    graph = fuse_epilogues(graph)
    graph = fuse_producers(graph)
    graph = fuse_attention(graph, lambda origin: bool(compute) and not options.keeps_wide(origin))
    if byte_types := target.factor_types(i8, is_rounded=False):
        graph = expand_zero_points(graph, byte_types)
    if target.addresses_views:
        graph = fuse_pieces(graph, however_large=True)
        graph = fit_progressions(graph)
    graph = stack_siblings(graph)
    graph = split_reductions(graph)
    if k_splitter := target.k_splitter(options):
        graph = split_k(graph, k_splitter)
    if target.has_workgroups:
        graph = split_phases(graph, target.loop_budget)

    log.info("choosing layouts")
    if target.addresses_views:
        nests = _over_the_arguments(graph, program, _exact_writes(program))
        nests = cut_at_seams(nests)
        nests = split_keys(nests, target.key_split)
        nests = hoist_starts(nests)
    else:
        nests = bufferize(graph)
        nests = _writing_on_the_device(nests, program, _exact_writes(program))
        nests = split_keys(nests, target.key_split)
        nests = legalize(nests, target.legalize)
    return nests


def _over_the_arguments(graph: Graph, program: Program, writes: Sequence[tuple[int, int]]) -> Nests:
    """Nests that read the inputs where they lie, and make `writes` there if they can.

    An output can have its input's strides only by being that input, or else we start again.
    """
    layouts = program.signature.layouts
    strided = [(result, i) for result, i in writes if i in dict(layouts)]
    nests = bufferize(graph, layouts, strided)
    nests = update_in_place(nests, program, writes)
    nests = join_updates(nests, writes)
    nests = overwrite_in_place(nests, writes)
    if failed := {(x, i) for x, i in strided if nests.outputs[x] is not nests.inputs[i]}:
        return _over_the_arguments(graph, program, [x for x in writes if x not in failed])
    return nests


def _writing_on_the_device(
    nests: Nests, program: Program, writes: Sequence[tuple[int, int]]
) -> Nests:
    """Nests that make `writes` themselves, since the caller would have to go through the host."""
    nests = update_in_place(nests, program, writes)
    nests = overwrite_in_place(nests, writes)
    never_copied = dict(program.signature.in_place)
    return copy_over_inputs(nests, [(x, i) for x, i in writes if i not in never_copied])


def _exact_writes(program: Program) -> list[tuple[int, int]]:
    """The writes that neither convert nor broadcast their results."""
    pairs = ((x, program.results[x[0]], program.inputs[x[1]]) for x in program.signature.writes)
    return [x for x, new, old in pairs if (new.dtype, new.shape) == (old.dtype, old.shape)]


def _refuse_copies(program: Program, executable: Executable) -> None:
    for position, write in program.signature.in_place:
        if not executable.updates_in_place(position):
            raise UnsupportedError(
                f"The state '{program.inputs[position].name}' would be copied whole for {write}. "
                "A part of it is updated in place only through indices and slices, if it is not "
                "read before the write, and with no fallback, cond or loop. It never is on TOSA, "
                "under narrow= on the CPU, or if it is 64-bit and narrowed. To add to a part, "
                "use index_add_."
            )
