"""Every file is written completely or not at all, and by one function."""

import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli import main

MODEL = """func.func @main(%x: tensor<400xf32>) -> tensor<400xf32> {
  %y = linalg.exp ins(%x : tensor<400xf32>) outs(%x : tensor<400xf32>) -> tensor<400xf32>
  return %y : tensor<400xf32>
}"""
PRINTED = str(sw.parse(MODEL))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("m.mlir").write_text(MODEL)
    np.save("x.npy", np.ones(400, "f4"))


def test_nothing_else_opens_a_file_for_writing() -> None:
    # A member of an archive, two pipes, and the null device.
    not_files = r'f"\{name\}\.npy|inlet|os\.dup\(1\)|os\.devnull'
    writes = rf"""\.write_(text|bytes)\(|\.tofile\(|open\((?!{not_files}).*["'][wax]b?\+?["']"""
    root = Path(sw.__file__).parent
    writers = {x.name for x in root.rglob("*.py") if re.search(writes, x.read_text("utf-8"))}
    assert writers == {"files.py"}


def test_a_full_disk_loses_nothing() -> None:
    commands = [
        "opt m.mlir --to generic -o m.mlir",
        "compile m.mlir -o old.sw",
        "run m.mlir -i x.npy -o old.npy",
        "run m.mlir -i x.npy -o old.npz",
        "run m.mlir -i x.npy -o old.safetensors",
        "explain m.mlir --seconds 0 -o old.html",
    ]
    for command in commands[1:]:
        Path(command.split()[-1]).write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    script = """
import resource, sys
from stridewise.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(*(main(command.split()) for command in sys.argv[1:]))
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", script, *commands], capture_output=True, text=True
    )
    assert done.stdout.split() == ["1"] * len(commands)
    assert done.stderr.count("Cannot write") == len(commands)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_links_modes_and_owners_stay() -> None:
    target = Path("m.mlir")
    target.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(target, 12, 34)
    owner = target.stat().st_uid, target.stat().st_gid
    Path("link").symlink_to(target)
    assert main(["opt", "link", "-o", "link"]) == 0
    assert Path("link").is_symlink() and target.read_text() == PRINTED
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert (target.stat().st_uid, target.stat().st_gid) == owner


def test_a_read_only_file_is_not_replaced(capsys) -> None:
    with mock.patch("os.access", return_value=False):  # Root may write to any file.
        assert main(["opt", "m.mlir", "-o", "m.mlir"]) == 1
    assert "m.mlir: it is read-only" in capsys.readouterr().err
    assert Path("m.mlir").read_text() == MODEL


def test_text_can_go_to_a_pipe_or_a_device(capfd) -> None:
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as reader:
        received = reader.submit(Path("pipe").read_text)
        assert main(["opt", "m.mlir", "-o", "pipe"]) == 0
    assert received.result() == PRINTED and Path("pipe").is_fifo()
    assert main(["opt", "m.mlir", "-o", "/dev/stdout"]) == 0
    assert capfd.readouterr().out == PRINTED


def test_a_descriptor_keeps_its_file() -> None:
    with open("log", "a+") as log:
        print("earlier", file=log, flush=True)
        assert main(["opt", "m.mlir", "-o", f"/dev/fd/{log.fileno()}"]) == 0
        log.seek(0)
        assert log.read() == f"earlier\n{PRINTED}"
