"""`trl-speech distill`: teach a model, with no labels, to answer disturbed speech as it answers clean speech."""

from typing import Any

from .training import DataArguments, parse, train


def main(argv: list[str]) -> None:
    data, model, args = parse("distill", argv)
    from ..trainers.distillation import CrossAcousticDistillationTrainer

    distil(CrossAcousticDistillationTrainer, data, model, args)


def distil(trainer_class: Any, data: DataArguments, model: Any, args: Any) -> None:
    """Train, with any teacher loaded in the student's dtype."""
    args.teacher_model_init_kwargs = {"dtype": model.dtype, **(args.teacher_model_init_kwargs or {})}
    train(trainer_class, data, model, args)
