"""Source locations as a file holds them: without the folders of the machine that wrote it."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path, PureWindowsPath

_PLACE = re.compile(r"""(?<![^\s("'])(?:[A-Za-z]:)?[/\\](?!\s)[^\n:]+(?=:\d|", line \d)""")


def without_folders(text: str) -> str:
    """`text` with each absolute path before a line number cut to start at its package."""
    return _PLACE.sub(lambda found: _in_package(found[0]), text)


@functools.lru_cache(maxsize=1024)
def _in_package(path: str) -> str:
    parts = [PureWindowsPath(path).name]  # This class knows both separators.
    for folder in Path(path).parents[:-1]:
        if not os.path.isfile(folder / "__init__.py"):
            break
        parts.insert(0, folder.name)
    return "/".join(parts)
