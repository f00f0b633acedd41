import pytest

from stridewise.profiling import roofline


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    """The roofs are measured on little data, since no test depends on their values."""
    monkeypatch.setattr(roofline, "_BYTES", 1 << 20)
    monkeypatch.setattr(roofline, "_STEPS", 1 << 2)
