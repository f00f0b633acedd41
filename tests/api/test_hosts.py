"""Starting up on other people's machines. What cannot run here is read from its object code."""

import re
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.cpu.pool import driver_source
from stridewise.runtime.llvm import codegen, library
from stridewise.runtime.llvm.codegen import build_objects

DOUBLE = """func.func @main(%x: tensor<5xf32>) -> tensor<5xf32> {
  %y = arith.addf %x, %x : tensor<5xf32>
  return %y : tensor<5xf32>
}"""

# One call that is written out, one that LLVM makes of an op, and a constant.
CALLS = """
declare double @no_such_function(double)
define double @f(double %x) nounwind {
  %y = call double @no_such_function(double %x)
  %z = frem double 1.234567, %y
  ret double %z
}"""
TWISTER = resources.files("stridewise.runtime.cpu").joinpath("twister.ll").read_text()

posix = pytest.mark.skipif(sys.platform == "win32", reason="the interpreters are shell scripts")


def built_for(triple: str, *modules: str) -> list[bytes]:
    return build_objects(modules, codegen.Accelerator(triple, ""))


def listing(tool, folder: Path, code: bytes, program: str, *options: str) -> str:
    (path := folder / "code.o").write_bytes(code)
    return subprocess.check_output([tool(program), *options, path], text=True)


@pytest.mark.parametrize("architecture", ["arm64", "x86_64"])
def test_on_macos_the_c_library_may_lie_at_any_distance(architecture, tool, tmp_path) -> None:
    """LLVM's loader patches a Mach-O branch in place. It fills a table only for `GOT` types."""
    driver = driver_source(architecture.replace("arm64", "aarch64"))
    imported = set()
    for code in built_for(f"{architecture}-apple-darwin24.0.0", CALLS, TWISTER, driver):
        undefined = listing(tool, tmp_path, code, "llvm-nm-22", "-u").split()
        assert sorted(f"_{name}" for name in library.imports(code)) == undefined
        relocations = listing(tool, tmp_path, code, "llvm-objdump-22", "-r")
        for kind, symbol in re.findall(r"_RELOC_(\w+) +(\w+)", relocations):
            assert symbol not in undefined or kind.startswith(("GOT", "UNSIGNED")), (kind, symbol)
            imported |= {symbol} & {*undefined}
    assert imported >= {"_no_such_function", "_fmod"}


@pytest.mark.parametrize("triple", [Machine(host()[0]).triple, "arm64-apple-darwin24.0.0"])
def test_a_missing_c_function_is_named_before_loading(triple: str) -> None:
    with pytest.raises(sw.UnsupportedError, match="calls no_such_function,"):
        library.Library(built_for(triple, CALLS))


def test_on_arm_each_thread_discards_fetched_code_before_it_calls_a_kernel() -> None:
    (assembly,) = build_objects([driver_source("aarch64")], Machine("aarch64"), assembly=True)
    functions = dict(re.findall(r"(?ms)^(\w+):(.*?)^\.Lfunc_end", assembly.decode()))
    # Workers and callers reach kernels only through this function.
    assert all(re.search(r"\bbl\trun_slice", functions[x]) for x in ("take_part", "run"))
    before_the_kernel, _ = re.split(r"\n\tbl?r\t", functions["run_slice"])
    assert "\tisb" in before_the_kernel


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """No cache, no idle worker, and no Python but `sys.executable`."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
    monkeypatch.setattr(codegen, "_idle", [])
    yield
    codegen._close_idle()


def script(path: Path, text: str) -> str:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def workers_after_compiling() -> int:
    x = np.arange(5, dtype="f4")
    assert (sw.compile(sw.parse(DOUBLE))(x) == 2 * x).all()
    return sum(worker.jobs > 0 for worker in codegen._idle)


@posix
def test_an_interpreter_that_prints_banners(alone, tmp_path, monkeypatch) -> None:
    """The wrapper's has no line end, and Python's own is still in its buffer when it is ready."""
    (tmp_path / "sitecustomize.py").write_text("print('Welcome')")
    lines = (
        f"printf 'Managed Python'; PYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} \"$@\""
    )
    monkeypatch.setattr(sys, "executable", script(tmp_path / "python", lines))
    assert workers_after_compiling() == 1


def test_a_worker_needs_no_temporary_folder(alone, monkeypatch) -> None:
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    assert workers_after_compiling() == 1
    with pytest.raises(sw.Error, match="Its process failed with status 1"):
        build_objects(["not IR"], Machine(host()[0]))


@pytest.mark.parametrize("executable", ["", None, "/no/such/python"])
def test_with_no_interpreter_llvm_runs_here(alone, monkeypatch, executable) -> None:
    monkeypatch.setattr(sys, "executable", executable)
    assert workers_after_compiling() == 0
    with pytest.raises(sw.Error, match="LLVM could not build"):
        build_objects(["not IR"], Machine(host()[0]))


@posix
@pytest.mark.parametrize("lines", ["echo 'Bad option'; exit 2", "exec cat", "cat; exit", None])
def test_an_interpreter_that_fails_or_never_answers(alone, tmp_path, monkeypatch, lines) -> None:
    monkeypatch.setattr(codegen, "_SECONDS_TO_START", 0.1)
    monkeypatch.setattr(sys, "executable", script(tmp_path / "python", lines or ""))
    if not lines:
        Path(sys.executable).chmod(0o644)
    assert workers_after_compiling() == 0


@posix
def test_a_program_that_embeds_python_is_not_started_again(alone, tmp_path, monkeypatch) -> None:
    script(tmp_path / "bin/python{}.{}".format(*sys.version_info), f'exec {sys.executable} "$@"')
    monkeypatch.setattr(sys, "executable", script(tmp_path / "server", f"touch {tmp_path}/again"))
    assert workers_after_compiling() == 1
    assert not (tmp_path / "again").exists()


def test_a_frozen_program_has_neither_an_interpreter_nor_source(alone, monkeypatch) -> None:
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(codegen.llvm_worker, "__file__", "/no/such/worker.pyc")
    monkeypatch.setattr(codegen.llvm_worker, "__loader__", None)
    monkeypatch.setattr(codegen.llvm_worker, "__spec__", None)
    monkeypatch.setattr(codegen, "_builder_identity", codegen._builder_identity.__wrapped__)
    assert sw.__version__ in codegen._builder_identity()
    assert workers_after_compiling() == 0


HARDENED = """
import ctypes, sys
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(*map(ctypes.c_long, (PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit()
import numpy as np, stridewise as sw
for make in (lambda: sw.load(sys.argv[1]), lambda: sw.compile(sw.parse(sys.argv[2]))):
    try:
        print(make()(np.ones(5, "f4")))
    except sw.Error as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this setting")
def test_where_memory_may_not_become_executable_the_cause_is_named(tmp_path) -> None:
    sw.compile(sw.parse(DOUBLE)).save(tmp_path / "m.sw")
    command = [sys.executable, "-c", HARDENED, tmp_path / "m.sw", DOUBLE]
    if not (lines := subprocess.check_output(command, text=True).splitlines()):
        pytest.skip("this kernel is older than PR_SET_MDWE")
    assert len(lines) == 2
    assert all(re.match("The system forbids .* MemoryDenyWriteExecute", x) for x in lines)
