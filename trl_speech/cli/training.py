"""What the training commands share: their flags, and the steps from flags to a saved model.

A training command imports torch and `datasets` only once its flags are parsed, so that `--help` answers at once.
"""

from dataclasses import dataclass, replace
from typing import Any

from trl import ModelConfig, ScriptArguments

from ..judge import JudgeArguments
from ..options import as_mapping, option
from ..rewards import resolve_rewards
from ..rewards.embedding import DEFAULT_MODEL
from ..trainers import options
from . import COMMANDS
from .models import FamilyArguments
from .parser import Parser
from .reading import ReadingArguments

# Each command's own options, and the name of the config that joins them to TRL's.
_CONFIGS = {
    "sft": (options.SFTOptions, "SpeechSFTConfig"),
    "rft": (options.SFTOptions, "SpeechSFTConfig"),
    "dpo": (options.DPOOptions, "SpeechDPOConfig"),
    "grpo": (options.GRPOOptions, "CrossAcousticGRPOConfig"),
    "distill": (options.DistillationOptions, "CrossAcousticDistillationConfig"),
    "parabridge": (options.ParaBridgeOptions, "ParaBridgeConfig"),
}
TRAINING_COMMANDS = tuple(_CONFIGS)
_USAGE = "--model_name_or_path MODEL --dataset_name DATA --output_dir DIR [options]"
_HELP_ALL = "--help_all"
_TRL_FLAGS = (
    "Every flag of TRL's works too, such as --use_peft, --lora_target_modules, --dtype, --learning_rate, --max_steps, "
    f"--per_device_train_batch_size and --resume_from_checkpoint. {_HELP_ALL} lists them all."
)


@dataclass
class DataArguments(ReadingArguments, ScriptArguments):
    dataset_name: str | None = option(None, "A manifest, a folder or a Hub id.")
    dataset_train_split: str | None = option(None, "The split to train on. By default `train`, or the only one.")
    dataset_test_split: str | None = option(None, "The split to evaluate on. By default `test`, else `validation`.")
    eval_dataset_name: str | None = option(None, "The evaluation data, if it is not a split of `dataset_name`.")
    group_views_by: list[str] | None = option(
        None, "Rows that agree on these columns become the views of one instruction."
    )
    augment_views: int | None = option(None, "Give each row this many views, by changing the sound of its recordings.")
    augment_hard: bool = option(False, "Give those views louder noise and more varied voices.")
    augment_conditions: list[str] | None = option(None, "What those views are, such as: noise voice+room telephone.")
    augment_noises: str | None = option(None, "A folder of recorded noise, in place of generated noise.")
    dry_run: bool = option(
        False, "Take a few steps, print the run's memory and time and some replies, and save nothing."
    )
    dry_run_steps: int = option(6, "The typical steps that a dry run times.")
    estimate_memory: bool = option(False, "Print the GPU memory that weights and optimizer need, without loading them.")

    def load(self, name: str | None, split: str | None, args: Any, **reading: Any) -> Any:
        from ..acoustics import AcousticRanges
        from ..data.datasets import group_views, load_speech_dataset
        from ..views.augment import augment_views

        if name is None:
            raise ValueError("Give --dataset_name: a manifest, a folder or a Hub id.")
        if not self.augment_views and (self.augment_hard or self.augment_conditions or self.augment_noises):
            raise ValueError("--augment_hard, --augment_conditions and --augment_noises need --augment_views.")
        dataset = load_speech_dataset(name, split=split, streaming=self.dataset_streaming, **self.reading() | reading)
        if self.group_views_by:
            dataset = group_views(dataset, by=self.group_views_by)
        if not self.augment_views:
            return dataset
        options: dict[str, Any] = {"conditions": self.augment_conditions, "noises": self.augment_noises}
        ranges = AcousticRanges.hard() if self.augment_hard else None
        return augment_views(dataset, self.augment_views, args.seed, ranges=ranges, **options | self.augmentation(args))

    def augmentation(self, args: Any) -> dict[str, Any]:
        """The options of `augment_views` that the trainer's config calls for."""
        return {}


@dataclass
class RewardArguments(JudgeArguments):
    _argument_group_name = "the rewards"

    reward_funcs: list[str] | None = option(
        None, "Our rewards' or TRL's names, dotted import paths, or `virba` for the paper's four."
    )
    comet_model: str | None = option(None, "A COMET checkpoint, for translation rows.")
    embedding_model: str = option(DEFAULT_MODEL, "The invariance reward's embedder.")

    def resolve(self, default: str, weights: list[float] | None) -> tuple[list[Any], list[float]]:
        names = self.reward_funcs or [default]
        return resolve_rewards(names, self.build(), weights, self.comet_model, self.embedding_model)


@dataclass
class SamplingArguments(RewardArguments):
    reward_weights: list[float] | None = option(None, "One for each reward.")
    num_generations: int = option(16, "Replies drawn for each row.")
    sampled_views: int = option(4, "How many of a row's views they are spread over.")
    max_completion_length: int = option(512, "The longest reply, in tokens.")
    temperature: float = option(1.0, "The sampling temperature.")
    sampling_batch_size: int = option(4, "Rows sampled together.")


def parse(command: str, argv: list[str], *extra: type, data_class: type = DataArguments) -> tuple[Any, ...]:
    """The data flags, the model flags, the trainer's config, and then each of `extra`."""
    own, config_name = _CONFIGS[command]
    about: dict[str, Any] = {"usage": _USAGE, "description": f"{COMMANDS[command][0].upper()}{COMMANDS[command][1:]}."}
    if "--help" in argv or "-h" in argv:
        Parser(command, own, data_class, *extra, FamilyArguments, epilog=_TRL_FLAGS, **about).parse_args(["--help"])
    import torch

    from ..trainers import configs

    parser = Parser(command, FamilyArguments, data_class, ModelConfig, getattr(configs, config_name), *extra, **about)
    parser.add_argument(_HELP_ALL, "--help-all", action="help", help="Show this list, which has TRL's flags too.")
    parser.set_defaults(dtype=None)  # the trainer chooses
    if not torch.accelerator.is_available():
        parser.set_defaults(use_cpu=True, bf16=False)
    family, data, model, args, *rest = parser.parse_args_and_config(argv)
    if model.model_name_or_path is None or (data.dataset_name is None and not data.estimate_memory):
        parser.error("--model_name_or_path and --dataset_name are required.")
    flags = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    args.model_init_kwargs = {**flags, **family.loading(), **as_mapping(args.model_init_kwargs, "--model_init_kwargs")}
    if hasattr(args, "teacher_model_init_kwargs"):  # a teacher loads in the student's dtype
        args.teacher_model_init_kwargs = {"dtype": model.dtype, **(args.teacher_model_init_kwargs or {})}
    if data.estimate_memory:
        _print_estimate(model, args)
        parser.exit()
    resume = args.resume_from_checkpoint
    args.resume_from_checkpoint = {"true": True, "false": None}.get(str(resume).lower(), resume)
    return data, model, args, *rest


def _tuning(model: Any, args: Any) -> dict[str, Any]:
    """A trainer's `peft_config` and `quantization_config`."""
    from trl import get_peft_config, get_quantization_config

    computing = replace(model, dtype=model.dtype or ("bfloat16" if args.bf16 else "float32"))
    return {"peft_config": get_peft_config(model), "quantization_config": get_quantization_config(computing)}


def _print_estimate(model: Any, args: Any) -> None:
    from ..trainers.dry_run.memory import estimate_memory

    print(estimate_memory(model.model_name_or_path, args, **_tuning(model, args)))


def training_data(data: DataArguments, args: Any) -> Any:
    return data.load(data.dataset_name, data.dataset_train_split, args)


def evaluation_data(data: DataArguments, args: Any) -> Any:
    from ..data.splits import is_held_out, split_name

    if data.eval_dataset_name:
        return data.load(data.eval_dataset_name, None, args, held_out=True, test_share=None)
    dataset = data.load(data.dataset_name, data.dataset_test_split, args, held_out=True)
    if not data.dataset_test_split and not is_held_out(split_name(dataset)):
        raise ValueError(
            f"{data.dataset_name} has no held-out split, so evaluation would score the training rows. Give "
            "--test_share, --eval_dataset_name or --dataset_test_split."
        )
    return dataset


def train(trainer_class: Any, data: DataArguments, model: Any, args: Any, dataset: Any = None, **kwargs: Any) -> None:
    from transformers import ProgressCallback

    if data.dry_run and hasattr(args, "log_completions_hub_repo"):
        args.log_completions_hub_repo = None  # TRL writes to it as soon as the trainer is built
    eval_dataset = None if args.eval_strategy == "no" else evaluation_data(data, args)
    trainer = trainer_class(
        model=model.model_name_or_path,
        args=args,
        train_dataset=training_data(data, args) if dataset is None else dataset,
        eval_dataset=eval_dataset,
        **_tuning(model, args),
        **kwargs,
    )
    if data.dry_run:
        trainer.dry_run(data.dry_run_steps)
        trainer.accelerator.end_training()
        return
    if args.use_cpu and args.log_level not in ("error", "critical"):  # on a rented machine, that may be a broken driver
        trainer.accelerator.print("Training on the CPU, with no GPU.")
    try:
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    finally:  # an error would otherwise be written on the progress bar's line
        if (bar := getattr(trainer.pop_callback(ProgressCallback), "training_bar", None)) is not None:
            bar.close()
    trainer.create_model_card()
    trainer.save_model(args.output_dir)
    trainer.save_state()
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.print(f"Saved to {args.output_dir}")
    trainer.accelerator.end_training()
