"""Whose code a file holds, going by its path."""

from __future__ import annotations

import os

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep, "<frozen "


def is_installed(path: str) -> bool:
    """Whether a file is a library's, in `site-packages` or `dist-packages`, or Python's own."""
    return "-packages" in path or path.startswith(_STANDARD_LIBRARY)


def is_pythons_own(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
