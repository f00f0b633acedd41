"""`stridewise selftest`. `make selftest` runs it on the targets that are emulated."""

import json
import sys
import tempfile

import pytest

import stridewise as sw
from stridewise.cli import main
from stridewise.runtime.llvm.library import imports
from stridewise.selftest import checks, programs

NO_TORCH = """
import sys
print("A banner with no line end", end="")
sys.modules["torch"] = None
"""

# The first two faults are in the code of a kernel: a wrong instruction, and a trap.
FAULTS = """
import faulthandler, threading
from stridewise.selftest import checks, programs
from stridewise.targets.cpu import build

def print_module(*arguments, right=build.print_module):
    text = right(*arguments)
    if "; scan" in text:
        return text.replace(" fadd ", " fsub ", 1)
    if "; scatter" in text:
        return text.replace("ret void", "call void @llvm.trap()\\nret void", 1)
    return text

def hang(target):
    faulthandler.dump_traceback_later(0.01, exit=True)
    threading.Event().wait()

build.print_module, checks.saving = print_module, hang
"""


@pytest.fixture
def customized(tmp_path, monkeypatch):
    """Has each child process begin by running some code."""

    def customize(code: str) -> None:
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return customize


def test_it_passes_here_with_no_torch(customized, monkeypatch, capsys) -> None:
    customized(NO_TORCH)
    monkeypatch.delenv("STRIDEWISE_DEBUG")
    code = main(["selftest", "--json"])

    report = json.loads(capsys.readouterr().out)
    assert [x for x in report["checks"] if x["status"] != "ok"] == []
    assert (code, report["ok"], report["versions"]["stridewise"]) == (0, True, sw.__version__)
    assert [x["name"] for x in report["checks"]] == [*checks.checks_for("cpu")]
    assert "GFLOP/s" in report["checks"][-1]["detail"] and report["machine"]["features"]


def test_it_reports_each_fault_and_goes_on(customized, capsys) -> None:
    customized(FAULTS)
    code = main(["selftest", "--json", "--only", "scan", "scatter", "saving", "fold"])

    report = json.loads(capsys.readouterr().out)
    assert (code, report["ok"]) == (3, False)
    assert [x["status"] for x in report["checks"]] == ["failed", "crashed", "crashed", "ok"]
    wrong, trapped, hung, _ = (x["detail"] for x in report["checks"])
    assert "elements are wrong in scan" in wrong
    assert "was killed by SIG" in trapped and "runner.py" in trapped
    assert "Timeout" in hung and "in hang" in hung


def test_with_no_interpreter_the_checks_run_here(tmp_path, monkeypatch, capsys) -> None:
    (tmp_path / "python").touch()  # It cannot be executed.
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
    monkeypatch.setattr(checks, "saving", lambda target: 1 / 0)
    assert main(["selftest", "--only", "saving", "fold"]) == 3
    text = capsys.readouterr().out
    assert "failed  saving" in text and "ZeroDivisionError" in text and "ok      fold" in text
    assert "1 of 2 checks passed" in text and f"stridewise {sw.__version__}" in text


def test_with_no_temporary_folder_a_crash_still_ends_only_a_child(
    customized, monkeypatch, capsys
) -> None:
    customized(FAULTS + "import tempfile; tempfile.tempdir = '/no/such/folder'")
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    monkeypatch.setenv("PYTHONIOENCODING", "utf-16")
    assert main(["selftest", "--json", "--only", "scatter", "fold"]) == 3
    assert [x["status"] for x in json.loads(capsys.readouterr().out)["checks"]] == ["crashed", "ok"]
    with pytest.raises(sw.Error, match="Set TMPDIR"):
        checks.saving("cpu")


def test_its_call_to_the_c_library_is_one() -> None:
    program, _ = checks._written(programs.c_library)
    (part,) = sw.compile(program).executable.parts
    assert [*map(imports, part.run.plan.code.objects)] == [["sin"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--only attentoin", "no check 'attentoin'. Choose from: elementwise"),
        ("--target tosa", "no kernels of its own"),
        ("--target gpu", "no target 'gpu'"),
    ],
)
def test_refusals(words: str, message: str, capsys) -> None:
    assert main(["selftest", *words.split()]) == 1
    assert message in capsys.readouterr().err
