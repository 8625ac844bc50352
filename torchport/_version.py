"""The version, apart from `torchport`, which names every package that needs it."""

__version__ = "0.1.0"
