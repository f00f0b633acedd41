"""The `stridewise` command's frame, and its demo."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from stridewise import errors
from stridewise.cli import COMMANDS, demo, main, parse


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_explains_itself(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])

    printed = capsys.readouterr().out
    assert printed.startswith(f"usage: stridewise {command}")
    examples = re.findall(r"(?m)^  stridewise (.*)", printed.partition("examples:")[2])
    assert examples
    for example in examples:
        parse(shlex.split(example, comments=True))


@pytest.mark.parametrize("words", [[], ["no-such-command"]])
def test_a_missing_or_unknown_command_prints_the_usage(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)

    assert capsys.readouterr().err.startswith("usage: stridewise")


def test_an_error_is_one_line_and_a_failing_exit_code(monkeypatch, capsys):
    def refuse(arguments):
        raise errors.UnsupportedError("No such chip.")

    monkeypatch.setattr(demo, "run", refuse)

    assert main(["demo"]) == 1
    assert capsys.readouterr().err == "stridewise demo: error: No such chip.\n"


def test_demo_falls_back_to_the_built_in_model(monkeypatch, capsys):
    def unreachable(name, sentences):
        raise OSError("offline")

    monkeypatch.setattr(demo, "_pretrained", unreachable)
    monkeypatch.setattr(demo, "ROUNDS", 1)

    assert main(["demo", "--query", demo.SENTENCES[3]]) == 0

    printed = " ".join(capsys.readouterr().out.split())
    assert "could not be downloaded" in printed
    assert f"Closest to: {demo.SENTENCES[3]} 1.00 {demo.SENTENCES[3]}" in printed
    assert float(re.search(r"Error against eager (\S+)", printed)[1]) < 1e-4


def test_bench_profiles_each_kernel(tmp_path, capsys):
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96))
    torch.export.save(torch.export.export(model, (torch.randn(50, 64),)), tmp_path / "m.pt2")
    assert main(["bench", str(tmp_path / "m.pt2"), "--profile", "--json", "--seconds", ".1"]) == 0
    results = json.loads(capsys.readouterr().out)
    kernels = {tuple(kernel["ops"]): kernel for kernel in results["kernels"]}
    assert kernels.keys() == {("linear", "gelu"), ("layer_norm",)}
    assert kernels["linear", "gelu"]["flops"] == pytest.approx(2 * 50 * 64 * 96, rel=0.02)
    assert kernels["layer_norm",]["bytes"] == 2 * 50 * 96 * 4
    assert all(k["seconds"] > 0 and k["share_of_limit"] > 0 for k in kernels.values())


def test_bench_prints_a_table_for_mlir(capsys):
    path = Path(__file__).parents[1] / "mlir" / "corpus" / "mlp.mlir"
    assert main(["bench", str(path), "--profile", "--batch", "9", "--seconds", ".1"]) == 0
    assert "GFLOP/s" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["missing.mlir", "missing.pt2", "junk.pt2", "empty"])
def test_bench_explains_a_bad_model(name, tmp_path, capsys):
    (tmp_path / "junk.pt2").write_text("junk")
    (tmp_path / "empty").mkdir()
    assert main(["bench", str(tmp_path / name)]) == 1
    assert "stridewise bench: error:" in capsys.readouterr().err
