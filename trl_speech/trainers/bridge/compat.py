"""Every private part of TRL, transformers and PEFT that we rely on, and the check that they are as we expect."""

import inspect
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any, TypedDict

from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, SFTTrainer


class SharedArguments(TypedDict):
    """The arguments that all four of TRL's trainers take, and that we prepare for them."""

    model: Any
    args: Any
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    peft_config: Any


_TRAINER = {
    "_get_dataloader": "dataset description batch_size sampler_fn is_training dataloader_key",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
    "_save_checkpoint": "model trial",
    "save_model": "output_dir _internal_call",
}
_ROLLOUTS = {
    "_generate_and_score_completions": "inputs",
    "_generate": "prompts",
    "_tokenize_prompts": "prompts",
    "_prepare_inputs": "generation_batch",
}
METHODS: dict[type, dict[str, str]] = {
    GRPOTrainer: {
        **_TRAINER,
        **_ROLLOUTS,
        "_generate_single_turn": "prompt_ids images num_generations",
        "_calculate_rewards": "inputs prompts completions completion_ids_list",
        "_compute_loss": "model inputs",
        "_get_per_token_logps_and_entropies": (
            "model input_ids attention_mask logits_to_keep batch_size compute_entropy compute_aux_loss images "
            "sampling_mask"
        ),
    },
    DistillationTrainer: {**_TRAINER, **_ROLLOUTS, "_generate_single_turn": "prompt_ids images"},
    SFTTrainer: {
        **_TRAINER,
        "_prepare_dataset": "dataset processing_class args packing formatting_func dataset_name",
    },
    DPOTrainer: {**_TRAINER, "_prepare_dataset": "dataset processing_class args dataset_name"},
}
"""The methods that we override or call, with their parameters."""

_CARD = "_name _paper _tag_names"
ATTRIBUTES: dict[type, str] = {
    GRPOTrainer: f"{_CARD} _buffered_inputs _entropy_bonus_enabled _logs _metrics _step",
    DistillationTrainer: f"{_CARD} _buffered_inputs _metrics _step",
    SFTTrainer: _CARD,
    DPOTrainer: _CARD,
}
"""The trainers' state that we read or write."""

KERNELS = {
    "trl.kernels.chunked_logprob.ChunkedLogProbFunction": (
        "hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs support_ids"
    ),
    "trl.kernels.chunked_divergence.ChunkedDivergenceFunction": (
        "student_hidden student_weight student_bias teacher_hidden teacher_weight teacher_bias beta temperature "
        "student_logit_scale student_final_logit_softcapping teacher_logit_scale teacher_final_logit_softcapping "
        "vocab_size"
    ),
}
"""Autograd functions, which take their arguments by position alone."""

HELPERS = (
    "peft.tuners.tuners_utils.BaseTunerLayer",
    "peft.utils.integrations.gather_params_ctx",
    "peft.utils.other.set_additional_trainable_modules",
    "transformers.audio_utils.mel_filter_bank",
    "transformers.core_model_loading.revert_weight_conversion",
    "transformers.distributed.fsdp.is_fsdp_enabled",
    "transformers.distributed.utils.is_local_dist_rank_0",
    "transformers.modeling_outputs.BaseModelOutputWithPast",
    "transformers.modeling_outputs.BaseModelOutputWithPooling",
    "transformers.modeling_outputs.CausalLMOutputWithPast",
    "transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func",
    "transformers.models.qwen2.modeling_qwen2.Qwen2DecoderLayer",
    "transformers.models.qwen2.modeling_qwen2.Qwen2RMSNorm",
    "transformers.models.qwen2.modeling_qwen2.apply_rotary_pos_emb",
    "trl.generation.vllm_generation.VLLMGeneration",
    "trl.trainer.utils.FusedCausalLMOutput",
    "trl.trainer.utils.create_model_from_path",
    "trl.trainer.utils.print_prompt_completions_sample",
    "trl.trainer.utils.redact_secrets",
)
"""Names that we import from below the libraries' public packages. A test holds the package's imports to this list."""

OTHER_NAMES = (
    "_attn_implementation",  # of a config: it selects our attention plans
    "_cast_input_dtype",  # of a LoRA layer
    "_init_vllm",  # of TRL's `VLLMGeneration`
    "_iter_named_params",
    "_last_loaded_step",  # of a trainer: the step whose weights vLLM holds
    "_linear_pointwise",  # oneDNN's product, which is used only where torch has it
    "_name_or_path",  # of a config
    "_no_split_modules",  # of a model: the units that FSDP shards
    "_raise_exceptions_for_connection_errors",  # of `cached_file`
    "_raise_exceptions_for_missing_entries",
    "_weight_conversions",  # of a model: how saving renames its weights
)


def check_methods(parent: type) -> None:
    """Stop if the installed TRL would not call our overrides as we expect: audio could then be dropped in silence."""
    expected = {f"{parent.__name__}.{name}": (getattr(parent, name, None), p) for name, p in METHODS[parent].items()}
    expected |= {name: (resolve_name(name).forward, parameters) for name, parameters in KERNELS.items()}
    for name, (function, parameters) in expected.items():
        if function is None or not _begins_with(function, parameters.split()):
            raise _changed(name)


def check_attributes(parent: type, trainer: object) -> None:
    for name in ATTRIBUTES[parent].split():
        if not hasattr(trainer, name):
            raise _changed(f"{parent.__name__}.{name}")


def check_unused(parent: type, name: str, more: Sequence[Any], options: Mapping[str, Any]) -> None:
    """For a method that we replace whole: stop if TRL gives one of its new parameters a value that we would ignore."""
    if more or options:
        known = 1 + len(METHODS[parent][name].split())
        new = list(inspect.signature(getattr(parent, name)).parameters.values())[known:]
        defaults = {parameter.name: parameter.default for parameter in new}
        given = {**dict(zip(defaults, more, strict=False)), **options}
        if any(key not in defaults or value is not defaults[key] for key, value in given.items()):
            raise _changed(f"{parent.__name__}.{name}")


def _begins_with(function: Any, expected: list[str]) -> bool:
    """Whether the function has these parameters after its first, and only optional ones after them."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    known, new = parameters[: len(expected)], parameters[len(expected) :]
    optional = all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in new)
    return [parameter.name for parameter in known] == expected and optional


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"trl {version('trl')} with transformers {version('transformers')} has changed `{name}`, which trl_speech "
        "relies on. Upgrade trl_speech, or install the versions in its constraints.txt."
    )
