"""`trl-speech sft`: supervised tuning, the multi-view warm-up."""

from .training import parse, train


def main(argv: list[str]) -> None:
    data, model, args = parse("sft", argv)
    from ..trainers.sft import SpeechSFTTrainer

    train(SpeechSFTTrainer, data, model, args)
