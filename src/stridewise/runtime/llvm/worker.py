"""Turns LLVM IR into object code. Run as a script, it serves requests on its standard streams.

It lives in a process of its own because LLVM's back ends abort on errors, and llvmlite holds one
lock for all threads. It imports nothing from Stridewise, so that it starts quickly.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
from typing import Any

import llvmlite.binding as llvm

GREETING = b"Stridewise's LLVM worker is ready.\n"
"""It ends whatever the interpreter has printed while starting. Only replies follow."""

# The loader reserves no room for the addresses of the C functions that an object calls, and aborts
# without it. One writable byte makes it reserve a page.
_WRITABLE = """
@writable = internal global i8 1
@llvm.compiler.used = appending global [1 x ptr] [ptr @writable], section "llvm.metadata"
"""


def target_machine(triple: str, features: tuple[str, ...] = (), chip: str = "") -> Any:
    if triple == llvm.get_process_triple():  # The others' code then takes none of our memory.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    cpu = chip or ("x86-64" if triple.startswith("x86_64") else "generic")
    enabled = ",".join(f"+{feature}" for feature in features)
    target = llvm.Target.from_triple(triple)
    # The loader makes no stubs for Mach-O, so a direct call could not reach the C library.
    model = "large" if "-apple-" in triple else "small"
    return target.create_target_machine(cpu, enabled, opt=2, reloc="pic", codemodel=model)


def build(
    text: str, triple: str, features: tuple[str, ...], assembly: bool = False, chip: str = ""
) -> bytes:
    machine = target_machine(triple, features, chip)
    module = llvm.parse_assembly(text if assembly or chip else text + _WRITABLE)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The schedules have already vectorized and unrolled what pays.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return (
        machine.emit_assembly(module).encode() if assembly else bytes(machine.emit_object(module))
    )


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends us.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # From here on, nothing that is printed can be taken for a reply.
    replies.write(GREETING)
    replies.flush()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(build(*pickle.load(sys.stdin.buffer)), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
