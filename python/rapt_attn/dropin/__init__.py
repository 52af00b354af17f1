"""Other attention libraries' interfaces, translated to Rapt's."""

from ._imports import install

__all__ = ["install"]
