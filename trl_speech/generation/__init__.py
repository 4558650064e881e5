"""Replies from a model: to files with `generate`, and turn by turn in a `Conversation`."""

from .chat import Conversation
from .output import Generation
from .run import generate

__all__ = ["Conversation", "Generation", "generate"]
