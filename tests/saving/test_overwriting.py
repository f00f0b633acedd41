"""A loaded file that is overwritten in place gives its old answers or an error, never a signal."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn, randn

import stridewise as sw

X = randn(8, 512)


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("models")
    for name in ("old", "new"):
        sw.compile(nn.Linear(512, 512), (X,)).save(folder / f"{name}.sw")
    return folder


@pytest.fixture
def served(folder, path) -> sw.Compiled:
    shutil.copy(folder / "old.sw", path)
    return sw.load(path)


def change_one_weight(path: Path, _: Path) -> None:
    """As `rsync --inplace --times` could: the size and the time are as before."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"\xff" * 4)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda path, new: shutil.copy(new, path),
        lambda path, new: os.truncate(path, 0),
        lambda path, new: os.truncate(path, 5000),
        change_one_weight,
    ],
)
def test_every_use_is_refused_afterwards(served, folder, path, overwrite) -> None:
    served(X)
    overwrite(path, folder / "new.sw")
    copy = path.with_name("copy.sw")
    for use in (served, served, lambda _: served.save(copy), lambda _: pickle.dumps(served)):
        with pytest.raises(sw.Error, match=r"model\.sw was overwritten"):
            use(X)
    assert not copy.exists()


@pytest.mark.parametrize(
    "disturb",
    [
        lambda path, folder: path.touch(),
        lambda path, folder: path.chmod(0o600),
        lambda path, folder: path.unlink(),
        lambda path, folder: path.rename(path.with_name("moved")),
        lambda path, folder: sw.load(folder / "new.sw").save(path),
        lambda path, folder: shutil.copy(folder / "old.sw", path),
    ],
)
def test_what_keeps_the_bytes_keeps_the_answers(served, folder, path, disturb) -> None:
    expected = served(X)
    disturb(path, folder)
    assert served(X).equal(expected)


def test_the_weights_stay_on_the_pages_of_the_file(served, path) -> None:
    served(X)
    (mapping,) = (x for x in Path("/proc/self/maps").read_text().splitlines() if str(path) in x)
    start, end = (int(x, 16) for x in mapping.split()[0].split("-"))
    assert mapping.split()[1] == "r--s"
    assert all(
        start <= x.data.ctypes.data < end for x in served.executable.parts[0].run.plan.weights
    )


def test_a_deleted_model_closes_its_file(folder) -> None:
    before = os.listdir("/proc/self/fd")
    sw.load(folder / "old.sw")(X)
    assert os.listdir("/proc/self/fd") == before


def run_script(script: str, folder: Path, path: Path) -> subprocess.CompletedProcess:
    start = f"""
import faulthandler, mmap, os, shutil, numpy as np, stridewise as sw
from stridewise.runtime.cpu.pool import shared_pool
path, x = shutil.copy({str(folder / "old.sw")!r}, {str(path)!r}), np.ones((8, 512), "f4")
"""
    command = [sys.executable, "-c", start + script]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_file_that_shrinks_during_a_call(folder, path) -> None:
    script = """
pool, bystander = shared_pool(), sw.load(shutil.copy(path, path + "2"))
expected, native = bystander(x), pool._run
for threads, is_debugged in ((1, False), (2, False), (1, True)):
    served = sw.load(shutil.copy(path + "2", path), threads=threads)
    if is_debugged:
        faulthandler.enable()
    pool._run = lambda *job: os.truncate(path, 0) or native(*job)
    try:
        served(x)
    except sw.Error as error:
        print(error)
    pool._run = native
    assert (bystander(x) == expected).all()
"""
    done = run_script(script, folder, path)
    assert (done.returncode, done.stdout.count("was overwritten")) == (0, 3), done.stderr


def test_other_bus_errors_reach_their_handler(folder, path) -> None:
    script = """
faulthandler.enable()
served = sw.load(path)
with open(shutil.copy(path, path + "2"), "r+b") as file:
    other = mmap.mmap(file.fileno(), 0)
    os.truncate(path, 0), file.truncate(0)
    other[0]
"""
    done = run_script(script, folder, path)
    assert done.returncode == -signal.SIGBUS and "Bus error" in done.stderr
