"""Loading object code into this process."""

from __future__ import annotations

import ctypes.util
import os
import struct
from collections.abc import Iterator, Sequence

import llvmlite.binding as llvm

from stridewise.errors import Error, UnsupportedError
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.llvm import worker as llvm_worker

_MACH_O = b"\xcf\xfa\xed\xfe"
_MACH_O_HEADER_BYTES, _LC_SYMTAB, _UNDEFINED_EXTERNAL = 32, 2, 1


class Library:
    """Object code in this process's memory, for as long as the library lives."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        _require_executable_memory()
        machine = llvm_worker.target_machine(Machine(host()[0]).triple)
        # llvmlite's memory manager keeps an object's code and constants together. LLVM's own may
        # put them further apart than an instruction can reach, and then aborts.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        for code in objects:
            for name in imports(code):
                _require_symbol(name)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()  # The next object then gets pages of its own.

    def address(self, name: str) -> int:
        address = int(self._engine.get_function_address(name))
        assert address, f"there is no function {name}"
        return address

    def keep_forever(self) -> None:
        """Never unload the code, since threads may still run it when the interpreter exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))


def _require_executable_memory() -> None:
    """The loader ignores the system's refusal, and the first call would crash."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Error(
            "The system forbids this process to make memory executable "
            f"({os.strerror(error.errno or 0)}), so it cannot run compiled code. Turn off "
            "MemoryDenyWriteExecute in systemd or PR_SET_MDWE, allow execmem in SELinux, or on "
            "macOS grant the entitlement allow-unsigned-executable-memory."
        ) from None


def imports(code: bytes) -> list[str]:
    """The C functions that an object needs."""
    return [*_mach_o_imports(code)] if code.startswith(_MACH_O) else _elf_imports(code)


def _mach_o_imports(code: bytes) -> Iterator[str]:
    (commands,), at = struct.unpack_from("<I", code, 16), _MACH_O_HEADER_BYTES
    for _ in range(commands):
        command, size = struct.unpack_from("<II", code, at)
        if command == _LC_SYMTAB:
            table, count, strings = struct.unpack_from("<III", code, at + 8)
            for start, kind, *_ in struct.iter_unpack("<IBBHQ", code[table : table + 16 * count]):
                if kind == _UNDEFINED_EXTERNAL:
                    yield code[strings + start :].partition(b"\0")[0].decode().removeprefix("_")
        at += size


def _elf_imports(code: bytes) -> list[str]:
    file = llvm.ObjectFileRef.from_data(code)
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
