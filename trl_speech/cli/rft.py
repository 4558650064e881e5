"""`trl-speech rft`: sample under the scaffold, keep what the rewards pass, and tune on that without the scaffold."""

from dataclasses import dataclass
from functools import partial

from ..options import option
from .training import SamplingArguments, parse, train


@dataclass
class RFTArguments(SamplingArguments):
    threshold: float = option(1.0, "The least reward of a reply that is kept.")
    scaffold: str = option("voice", "A built-in scaffold's name, or any text.")


def main(argv: list[str]) -> None:
    data, model, args, rft = parse("rft", argv, RFTArguments)
    from ..trainers.offline import rejection_sample
    from ..trainers.sft import SpeechSFTTrainer
    from .sampled import sample

    build = partial(rejection_sample, threshold=rft.threshold, scaffold=rft.scaffold)
    if (kept := sample(rft, build, "awareness_reward", data, model, args)) is not None:
        train(SpeechSFTTrainer, data, model, args, kept)
