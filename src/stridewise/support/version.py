"""The number of the release."""

__version__ = "0.1.0"
