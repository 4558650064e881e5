"""Run our code inside a model's forward, where distributed wrappers expect all work to happen."""

import functools
import types
from collections.abc import Callable
from typing import Any

from ..models.family import backbone_of
from ..models.loading import base_of


def accept_tasks(model: Any) -> None:
    """Make `model(speech_task=task)` return `task(model)`, through whatever wraps the model. Other calls are unchanged.

    DDP, DeepSpeed and FSDP all prepare for a step in the outermost module's forward. This changes one instance, in
    the way that TRL adds its fused head.
    """
    model = base_of(model)
    if getattr(model.forward, "accepts_tasks", False):
        return
    without_task = model.forward
    # FSDP shards by these classes. We call a tower's parts outside its own forward, so it must not be one unit.
    tower = type(getattr(backbone_of(model), "audio_tower", None)).__name__
    model._no_split_modules = {name for name in model._no_split_modules or () if name != tower}

    @functools.wraps(type(model).forward)  # `generate` reads the signature
    def forward(self: Any, *args: Any, speech_task: Callable[[Any], Any] | None = None, **kwargs: Any) -> Any:
        return without_task(*args, **kwargs) if speech_task is None else speech_task(self)

    forward.accepts_tasks = True  # type: ignore[attr-defined]
    model.forward = types.MethodType(forward, model)
