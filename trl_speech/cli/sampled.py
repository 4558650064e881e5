"""The sampling stage of `trl-speech dpo` and `trl-speech rft`."""

import json
import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash
from datasets import Dataset

from ..data.datasets import load_speech_dataset
from ..engine import Responder
from ..files import file_hash, replace_text
from ..trainers.bridge.checks import portable
from ..trainers.bridge.folder import SAMPLES, check_free, locked
from ..trainers.dry_run.sampling import dry_run_sampling
from .training import DataArguments, SamplingArguments, training_data

_RECIPE = "sampled_from.json"
_DECISIVE_FLAGS = (
    *("reward_funcs", "reward_weights", "judge_model", "comet_model", "embedding_model", "threshold", "scaffold"),
    *("num_generations", "sampled_views", "max_completion_length", "temperature"),
)


def sample(
    flags: SamplingArguments, build: Callable[..., Any], default_reward: str, data: DataArguments, model: Any, args: Any
) -> Any:
    """The training rows that `build` makes. They are saved in the output folder, where a resumed run finds them.

    A dry run saves nothing, and gives None if its few batches made no row.
    """
    output, dataset = Path(args.output_dir), training_data(data, args)
    if not isinstance(dataset, Dataset):
        raise ValueError("Sampling ahead of training cannot take a stream. Leave out --dataset_streaming.")

    def draw(sampler: Callable[..., Any]) -> Any:
        rewards, weights = flags.resolve(default_reward, flags.reward_weights)
        options = {name: value for name, value in args.model_init_kwargs.items() if value is not None}
        return sampler(
            Responder(model.model_name_or_path, truncate_audio=args.truncate_audio, **options),
            dataset,
            rewards,
            weights,
            num_generations=flags.num_generations,
            num_views=flags.sampled_views,
            max_completion_length=flags.max_completion_length,
            temperature=flags.temperature,
            batch_size=flags.sampling_batch_size,
            seed=args.seed,
            skip_bad_rows=args.skip_bad_rows,
        )

    if data.dry_run and args.world_size == 1:
        return draw(partial(dry_run_sampling, build, steps=data.dry_run_steps))[1]
    folder, recipe = output / SAMPLES, _recipe(flags, dataset, args.seed)
    if args.resume_from_checkpoint and folder.is_dir():
        _check_made_by(folder, recipe)
        return load_speech_dataset(folder)
    if args.world_size > 1:
        raise ValueError(
            "Sampling runs in one process. Run this command alone with --num_train_epochs 0, then launch "
            f"`trl-speech dpo` or `trl-speech sft` on many with --dataset_name {folder} and no reward flags."
        )
    with locked(output):
        if not args.resume_from_checkpoint:
            check_free(output, args.overwrite_output_dir)  # now, and not after hours of sampling
        sampled = draw(build)
        _save(sampled, recipe, folder)
    print(f"{len(dataset)} rows gave {len(sampled)} to train on, saved in {folder}")
    return load_speech_dataset(folder)


def _recipe(flags: SamplingArguments, dataset: Dataset, seed: int) -> dict[str, Any]:
    """What decides the samples. The checkpoints' own record covers the model's weights."""
    digest, contents = xxhash.xxh3_128(), cache(_file_hash)
    for row in dataset:
        digest.update(ascii(portable(row, contents)).encode())
    decisive = {name: getattr(flags, name, None) for name in _DECISIVE_FLAGS}
    return {"dataset": digest.hexdigest(), "seed": seed, **decisive}


def _file_hash(path: str) -> str:
    return file_hash(path) if os.path.isfile(path) else path


def _save(sampled: Dataset, recipe: dict[str, Any], folder: Path) -> None:
    """The folder appears only once it is whole."""
    unfinished = folder.with_name("_samples.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    sampled.save_to_disk(str(unfinished))
    replace_text(unfinished / _RECIPE, json.dumps(recipe, indent=2))
    shutil.rmtree(folder, ignore_errors=True)
    unfinished.rename(folder)


def _check_made_by(folder: Path, recipe: dict[str, Any]) -> None:
    stored = json.loads((folder / _RECIPE).read_bytes()) if (folder / _RECIPE).exists() else recipe
    if changed := [name for name in recipe if stored.get(name) != recipe[name]]:
        raise ValueError(
            f"{folder} was sampled with another `{changed[0]}`, so it belongs to another run. Restore that, or start "
            "afresh: leave out --resume_from_checkpoint, and give another --output_dir or --overwrite_output_dir."
        )
