"""The `stridewise` command's frame, and its demo."""

import re

import pytest

from stridewise import errors
from stridewise.cli import COMMANDS, demo, main


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_explains_itself(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])

    assert capsys.readouterr().out.startswith(f"usage: stridewise {command}")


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

    monkeypatch.setattr("stridewise.cli.encoders.pretrained", unreachable)
    monkeypatch.setattr(demo, "ROUNDS", 1)

    assert main(["demo", "--query", demo.SENTENCES[3]]) == 0

    printed = " ".join(capsys.readouterr().out.split())
    assert "could not be downloaded" in printed
    assert f"Closest to: {demo.SENTENCES[3]} 1.00 {demo.SENTENCES[3]}" in printed
    assert float(re.search(r"Error against eager (\S+)", printed)[1]) < 1e-4
