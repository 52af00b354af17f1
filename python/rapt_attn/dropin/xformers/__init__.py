"""xFormers' attention."""

from .._peers import PEERS
from . import ops

__all__ = ["ops"]
__version__ = PEERS["xformers"].version
