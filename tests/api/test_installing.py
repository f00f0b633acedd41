"""The package away from this checkout, and away from Linux."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
TOUR = Path(__file__).with_name("tour.py")

ELSEWHERE = """
import mmap, os, runpy, sys
del os.sched_getaffinity, os.register_at_fork, os.fork, mmap.MADV_HUGEPAGE, mmap.MAP_PRIVATE
os.environ.pop("OMP_NUM_THREADS", None)

def hide(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError
sys.addaudithook(hide)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def output(*command: object, **options: object) -> str:
    return subprocess.check_output([*map(str, command)], text=True, **options)


def needed(requirements: list[str] | None) -> set[str]:
    """The distributions that installing these brings, with no extras."""
    parsed = map(Requirement, requirements or ())
    names = {x.name for x in parsed if not x.marker or x.marker.evaluate({"extra": ""})}
    return names.union(*(needed(metadata.requires(name)) for name in names))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Built from a copy, so that nothing left by an earlier build gets in."""
    copy = tmp_path_factory.mktemp("project")
    shutil.copytree(
        ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("*.egg-info", "*.pyc")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    output(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--quiet", copy)
    return next(copy.glob("dist/*-py3-none-any.whl"))


def test_the_wheel_holds_every_file(wheel: Path) -> None:
    files = (x for x in (ROOT / "src/stridewise").rglob("*") if x.is_file() and x.suffix != ".pyc")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert held == {x.relative_to(ROOT / "src").as_posix() for x in files}
    assert "stridewise/py.typed" in held


def test_the_wheel_works_with_only_its_dependencies_and_no_path(wheel: Path, tmp_path) -> None:
    """The dependencies are linked from this environment, which spares downloading them."""
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin/python", home.glob("lib/*/site-packages")
    alone = {"cwd": tmp_path, "env": {"PATH": "", "STRIDEWISE_CACHE_DIR": str(tmp_path / "cache")}}
    output(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-compile",
        wheel,
        **alone,
    )
    (installed,) = metadata.distributions(path=[str(packages)])
    for other in map(metadata.distribution, needed(installed.requires)):
        for top in {file.parts[0] for file in other.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(other.locate_file(top))

    assert output(python, TOUR, **alone).startswith("ok")
    assert "model.html" in output(
        home / "bin/stridewise", "explain", "model.sw", "-o", "model.html", **alone
    )
    (backend,) = installed.entry_points.select(group="torch_dynamo_backends", name="stridewise")
    assert backend.load().__module__ == "stridewise.backend"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take that path by themselves")
def test_without_the_calls_and_files_that_only_linux_has(tmp_path) -> None:
    word, workers = output(sys.executable, "-c", ELSEWHERE, TOUR, cwd=tmp_path).split()
    assert (word, int(workers)) == ("ok", max(3, os.cpu_count()) - 1)
