"""Bad files are clear errors, and a failed save loses nothing."""

import os
import stat
import zlib
from unittest import mock

import numpy as np
import pytest
from torch import nn, randn

import stridewise as sw
from stridewise.saving import container


@pytest.fixture(scope="module")
def compiled() -> sw.Compiled:
    return sw.compile(nn.Linear(3, 2), (randn(1, 3),))


@pytest.fixture
def image(compiled: sw.Compiled, path) -> bytes:
    compiled.save(path)
    return path.read_bytes()


def refusal(path, content: bytes) -> str:
    path.unlink()
    path.write_bytes(content)
    with pytest.raises(sw.Error, match=path.name) as caught:
        sw.load(path)
    return str(caught.value)


def places(image: bytes) -> list[int]:
    return [*range(70), *range(70, len(image), 53), len(image) - 1]


def test_a_truncated_file(image: bytes, path) -> None:
    assert all("truncated" in refusal(path, image[:size]) for size in places(image))


def test_a_damaged_file(image: bytes, path) -> None:
    for at in places(image):
        message = refusal(path, image[:at] + bytes([image[at] ^ 1 << at % 8]) + image[at + 1 :])
        assert ("not a saved" if at < 8 else "damaged") in message
    assert "damaged" in refusal(path, image + b"\0")


def test_a_newer_file(image: bytes, path) -> None:
    start = image[:8] + (3).to_bytes(4, "little")
    newer = start + zlib.crc32(start).to_bytes(4, "little") + b"anything may follow"
    assert "version 3, which is newer" in refusal(path, newer)


def test_a_manifest_that_breaks_the_format(image: bytes, path) -> None:
    manifest = container.read(np.frombuffer(image, np.uint8), "").manifest
    with path.open("wb") as file:
        container.write(file, container.Data(), manifest, None)  # Its spans now lead nowhere.
    assert "does not follow the format" in refusal(path, path.read_bytes())


def test_paths_that_are_no_files(compiled: sw.Compiled, tmp_path) -> None:
    os.mkfifo(tmp_path / "pipe")
    for attempt in (sw.load, compiled.save):
        for name in (tmp_path, tmp_path / "pipe"):
            with pytest.raises(sw.Error, match="not a regular file"):
                attempt(name)
        with pytest.raises(FileNotFoundError, match="absent") as caught:
            attempt(tmp_path / "absent" / "model.sw")
        assert isinstance(caught.value, sw.Error)
        with pytest.raises(sw.InputError, match="must be the name of a file"):
            attempt(3)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(image: bytes, path, failure: BaseException) -> None:
    other = sw.compile(nn.Linear(3, 2), (randn(1, 3),))
    expected = sw.Error if isinstance(failure, OSError) else KeyboardInterrupt
    with mock.patch("os.fsync", side_effect=failure), pytest.raises(expected):
        other.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == image


def test_saving_over_a_file_leaves_its_users_its_mode_and_its_links(compiled, path) -> None:
    link, x = path.with_name("latest"), randn(1, 3)
    compiled.save(path)
    path.chmod(0o640)
    link.symlink_to(path)
    serving, other = sw.load(link), sw.compile(nn.Linear(3, 2), (x,))
    other.save(link)
    assert serving(x).equal(compiled(x))
    assert sw.load(path)(x).equal(other(x))
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
