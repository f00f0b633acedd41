"""Loading object code into this process."""

from __future__ import annotations

import ctypes.util
import struct
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from stridewise.errors import UnsupportedError
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.llvm import worker as llvm_worker


class Library:
    """Object code in this process's memory, for as long as the library lives."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        machine = llvm_worker.target_machine(Machine(host()[0]).triple)
        # llvmlite's memory manager keeps an object's code and constants together. LLVM's own may
        # put them further apart than an instruction can reach, and then aborts.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        for code in objects:
            file = llvm.ObjectFileRef.from_data(code)
            for name in _imports(file):
                _require_symbol(name)
            self._engine.add_object_file(file)
            self._engine.finalize_object()  # The next object then gets pages of its own.

    def address(self, name: str) -> int:
        address = int(self._engine.get_function_address(name))
        assert address, f"there is no function {name}"
        return address

    def keep_forever(self) -> None:
        """Never unload the code, since threads may still run it when the interpreter exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))


def _imports(file: Any) -> list[str]:
    """The undefined symbols of an ELF object."""
    sections = {section.name(): section.data() for section in file.sections()}
    symbols = struct.iter_unpack("<IBBHQQ", sections.get(b".symtab", b""))
    starts = [start for start, _, _, section, _, _ in symbols if start and not section]
    names = (sections[b".strtab"][start:].partition(b"\0")[0].decode() for start in starts)
    return [name for name in names if name != "_GLOBAL_OFFSET_TABLE_"]


def _require_symbol(name: str) -> None:
    """Raise if a C function is missing. The loader would accept that, and the call would crash."""
    if not llvm.address_of_symbol(name) and (library := ctypes.util.find_library("m")):
        llvm.load_library_permanently(library)
    if not llvm.address_of_symbol(name):
        raise UnsupportedError(f"The code calls {name}, which this system's C library lacks.")
