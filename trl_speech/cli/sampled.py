"""The sampling stage of `trl-speech dpo` and `trl-speech rft`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..data.datasets import load_speech_dataset
from ..engine import Responder
from ..options import option
from .training import DataArguments, RewardArguments, training_data


@dataclass
class SamplingArguments(RewardArguments):
    reward_weights: list[float] | None = option(None, "One for each reward.")
    num_generations: int = option(16, "Replies drawn for each row.")
    sampled_views: int = option(4, "How many of a row's views they are spread over.")
    max_completion_length: int = option(512, "The longest reply, in tokens.")
    temperature: float = option(1.0, "The sampling temperature.")
    sampling_batch_size: int = option(4, "Rows sampled together.")

    def sample(self, build: Callable[..., Any], default_reward: str, data: DataArguments, model: Any, args: Any) -> Any:
        """The training rows that `build` makes. They are saved in the output folder, where a resumed run finds them."""
        folder = os.path.join(args.output_dir, "samples")
        if args.resume_from_checkpoint and os.path.isdir(folder):
            return load_speech_dataset(folder)
        if args.world_size > 1:
            raise ValueError(
                "Sampling runs in one process. Run this command alone with --num_train_epochs 0, then launch "
                f"`trl-speech dpo` or `trl-speech sft` on many with --dataset_name {folder} and no reward flags."
            )
        rewards, weights = self.resolve(default_reward, self.reward_weights)
        options = {name: value for name, value in args.model_init_kwargs.items() if value is not None}
        dataset = training_data(data, args)
        sampled = build(
            Responder(model.model_name_or_path, truncate_audio=args.truncate_audio, **options),
            dataset,
            rewards,
            weights,
            num_generations=self.num_generations,
            num_views=self.sampled_views,
            max_completion_length=self.max_completion_length,
            temperature=self.temperature,
            batch_size=self.sampling_batch_size,
            seed=args.seed,
        )
        sampled.save_to_disk(folder)
        print(f"{len(dataset)} rows gave {len(sampled)} to train on, saved in {folder}")
        return sampled
