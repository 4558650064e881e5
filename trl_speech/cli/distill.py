"""`trl-speech distill`: teach a model, with no labels, to answer disturbed speech as it answers clean speech."""

from .training import parse, train


def main(argv: list[str]) -> None:
    data, model, args = parse("distill", argv)
    from ..trainers.distillation import CrossAcousticDistillationTrainer

    train(CrossAcousticDistillationTrainer, data, model, args)
