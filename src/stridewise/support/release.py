"""What tells apart two installs of Stridewise, whose generated code may differ."""

import functools
import hashlib
from pathlib import Path

import llvmlite

from stridewise.support.version import __version__


@functools.cache
def release() -> str:
    """A digest of the source, since an install from git changes under one version number."""
    digest = hashlib.sha256(__version__.encode())  # A frozen program has no source.
    root = Path(__file__).parents[1]
    for path in sorted((*root.rglob("*.py"), *root.rglob("*.ll"))):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()[:16]}, llvmlite {llvmlite.__version__}"
