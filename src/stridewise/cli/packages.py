"""Tells whether an optional package is installed, without the seconds that importing it takes."""

from __future__ import annotations

import importlib.util

from stridewise.errors import Error


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Error(f"This kind of model needs more packages: pip install {' '.join(missing)}")
