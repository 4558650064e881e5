"""`trl-speech grpo`: cross-acoustic GRPO."""

from .training import RewardArguments, parse, train


def main(argv: list[str]) -> None:
    data, model, args, rewards = parse("grpo", argv, RewardArguments)
    from ..trainers.grpo import CrossAcousticGRPOTrainer

    functions, args.reward_weights = rewards.resolve("verifiable_reward", args.reward_weights)
    train(CrossAcousticGRPOTrainer, data, model, args, reward_funcs=functions)
