"""`trl-speech dpo`: DPO on a dataset's own pairs or, with `--reward_funcs`, Group-DPO on pairs that it samples."""

from .training import SamplingArguments, parse, train


def main(argv: list[str]) -> None:
    data, model, args, sampling = parse("dpo", argv, SamplingArguments)
    from ..trainers.dpo import SpeechDPOTrainer
    from ..trainers.offline import group_preferences
    from .sampled import sample

    if not sampling.reward_funcs:
        train(SpeechDPOTrainer, data, model, args)
    elif (pairs := sample(sampling, group_preferences, "verifiable_reward", data, model, args)) is not None:
        train(SpeechDPOTrainer, data, model, args, pairs)
