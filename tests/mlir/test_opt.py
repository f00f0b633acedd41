"""The `stridewise opt` command."""

import io
import subprocess
import sys

import pytest

from mlir.test_morph import MIXED
from mlir.upstream import linalg_ops
from stridewise.cli import main


@pytest.fixture
def opt(tmp_path, capsys):
    def run(*options: str, text: str = MIXED):
        (tmp_path / "model.mlir").write_text(text)
        code = main(["opt", str(tmp_path / "model.mlir"), *options])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ([], "matmul contract elementwise add conv_2d"),
        (["--to", "generic"], ""),
        (["--to=generic", "--only=add,linalg.matmul"], "contract elementwise conv_2d"),
        (["--step", "generalize"], "contract elementwise"),
        (["--linalg-morph-ops=generalize-named-ops"], "contract elementwise"),
        (["--linalg-morph-ops=generalize-all-ops"], ""),
        (
            ["--linalg-morph-ops=categorize-named-ops"],
            "contract contract elementwise elementwise conv_2d",
        ),
        (["-linalg-morph-ops=category-to-generic"], "matmul add conv_2d"),
        (
            ["--linalg-morph-ops=category-to-named named-to-generic=false"],
            "matmul matmul sqrt add conv_2d",
        ),
        (
            ["--linalg-morph-ops=generic-to-category"],
            "matmul contract elementwise add elementwise conv_2d",
        ),
        (
            ["--linalg-morph-ops=named-to-generic,generic-to-named"],
            "matmul contract elementwise add div conv_2d",
        ),
    ],
)
def test_options(options, ops, opt, upstream):
    code, out, err = opt(*options)
    found = linalg_ops(upstream.opt(out))
    assert (code, err, found.total()) == (0, "", 7)
    assert sorted(x for x in found.elements() if x != "generic") == sorted(ops.split())


def test_it_reads_standard_input_and_writes_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(MIXED.encode("utf-16"))))
    assert main(["opt", "--to", "generic", "-o", str(tmp_path / "out.mlir")]) == 0
    assert linalg_ops((tmp_path / "out.mlir").read_text()) == {"generic": 7}


def test_it_needs_no_torch():
    code = "import sys, stridewise.cli as cli; cli.main(['opt']); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], input=MIXED, text=True, capture_output=True)
    assert (done.returncode, linalg_ops(done.stdout).total()) == (0, 7)


def test_ops_that_stay_are_reported_on_request(opt):
    assert "linalg.conv_2d" in opt("--to", "category", "--verbose")[2]
    code, out, err = opt("--to", "category", "--strict")
    assert (code, out) == (1, "") and "linalg.conv_2d" in err


def test_errors_name_the_file_and_the_place(opt):
    code, out, err = opt(text=MIXED.replace("linalg.add", "linalg.ad"))
    assert (code, out) == (1, "") and "model.mlir: line 6, column 10: unknown op 'linalg.ad'" in err


def test_an_unknown_morph_option_lists_the_known_ones(opt, capsys):
    with pytest.raises(SystemExit):
        opt("--linalg-morph-ops=specialize")
    assert "generalize-all-ops" in capsys.readouterr().err
