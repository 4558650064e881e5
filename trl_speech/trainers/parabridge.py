"""ParaBridge: the model, told to heed the voice, teaches itself to do so untold."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..acoustics import spare_cue
from ..data.recipes import effects_of
from ..data.scaffolds import CUE_CARRIERS
from .bridge.batch import RolloutBatch
from .bridge.card import paper
from .bridge.examples import Example
from .configs import ParaBridgeConfig
from .distillation import CrossAcousticDistillationTrainer

_NO_DIVERGENCE = 1e-9  # nats a token. Two equal passes differ by less, and any real scaffold by far more.


class ParaBridgeTrainer(CrossAcousticDistillationTrainer):
    """It takes `DistillationTrainer`'s arguments, with a `ParaBridgeConfig` or a plain `DistillationConfig`.

    The student replies without the scaffold. The teacher has the scaffold, and gives the student its next-token
    distributions along that reply. With no `teacher_model`, the teacher is the model itself. It hears the student's own
    audio or, with `teacher_hears="clean"`, the clean view, so that one run also teaches the model to ignore noise.
    """

    config_class = ParaBridgeConfig
    _tag_names: ClassVar[list[str]] = ["trl", "trl-speech", "distillation", "parabridge"]
    _name = "ParaBridge"
    _paper = paper("ParaBridge", "2606.10581")
    _nothing_to_learn = (
        "The scaffold changes nothing, so there is nothing to learn. Check `scaffold`, and the `scaffold` and "
        "`teacher_prompt` columns. A transcription model's chat template may drop all of the user's text."
    )
    _first_divergences: tuple[Tensor, ...] = ()

    @property
    def _teacher_scaffold(self) -> str:
        return self.args.scaffold

    def _usable_views(self, example: Example) -> list[int]:
        """Leave out views whose effects can remove or fake the cue, since a clean teacher's reply would not fit."""
        row, views = example.row, super()._usable_views(example)
        scaffold = row.teacher_prompt or row.scaffold or self.args.scaffold
        carrier = CUE_CARRIERS.get(scaffold, self.args.cue_carrier)
        if self.args.teacher_hears == "same" or not scaffold or carrier is None:
            return views
        effects = [[effect for clip in clips for effect in effects_of(clip)] for clips in row.views]
        return [view for view in views if not view or len(spare_cue(effects[view], carrier)) == len(effects[view])]

    def _divergences(self, model: Any, batch: RolloutBatch) -> tuple[Tensor, Tensor]:
        divergences, entropies = super()._divergences(model, batch)
        if self.model.training and self.state.global_step == 0 and self.args.teacher_hears == "same":
            alike = all(r.prompt.ids == (r.teacher_prompt or r.prompt).ids for r in batch.rollouts)
            self._check_something_to_learn(divergences.detach(), alike)
        return divergences, entropies

    def _check_something_to_learn(self, divergences: Tensor, same_prompts: bool) -> None:
        """Stop if the first batch, over all its micro-batches and processes, has no divergence."""
        # With equal prompts, dropout alone would make a model seem to differ from itself.
        self._first_divergences += (divergences.mean() * (self.teacher_reader is not None or not same_prompts),)
        if len(self._first_divergences) == self.current_gradient_accumulation_steps:
            largest = self.accelerator.gather(torch.stack(self._first_divergences).max()[None]).max()
            if largest < _NO_DIVERGENCE:
                raise ValueError(
                    "The scaffold changes nothing: teacher and student agree on every token of the first batch, so "
                    "there is nothing to learn. Check `scaffold`, and the `scaffold` and `teacher_prompt` columns."
                )
