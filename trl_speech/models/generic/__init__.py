"""Any placeholder-style speech model, through its own processor and forward, and what a few of them need beside."""

from . import special
from .family import Generic

__all__ = ["Generic", "special"]
