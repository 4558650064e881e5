"""Temporary states of a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No gradients and no dropout."""
    with without_dropout(module), torch.no_grad():
        yield


@contextmanager
def without_dropout(module: nn.Module) -> Iterator[None]:
    """Evaluation mode. Each submodule gets its own mode back."""
    training = [vars(part) for part in module.modules() if part.training]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


@contextmanager
def overriding(target: object, **values: object) -> Iterator[None]:
    """Give one object's attributes other values for a while."""
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
