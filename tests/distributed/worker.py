"""Trains every scenario under one engine, and saves each one's weights. Run by `test_engines.py`.

torchrun --nproc_per_node 2 -m tests.distributed.worker ENGINE FOLDER
"""

import gc
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, DistributedType

import trl_speech
from tests.distributed.launching import settle
from tests.tiny_generic import stand_ins
from tests.training import QUIET, At, clip, dataset, lora, sum_reward
from trl_speech.models import Generic
from trl_speech.models.generic.special import Qwen3Asr

REPLIES = {"prompt": "Say.", "reference": "one", "chosen": "one", "rejected": "eleven", "transcript": "Count."}
AUDIO = [{"views": [clip(0.5 + 2 * i, 2 * i), clip(0.3, 2 * i + 1), clip(1.2, i)], **REPLIES} for i in range(3)]
TEXT = [{**REPLIES, "prompt": "Text alone.", "reference": None}, {**REPLIES, "prompt": "Text."}]
# A GRPO step has three groups of four, so on two processes the second group is split. In the second step the second
# process has no audio. The processes' clips differ in number and length.
GROUPS = dataset(*AUDIO, AUDIO[0], *TEXT)
ROWS = dataset(AUDIO[0], AUDIO[2], TEXT[1], TEXT[1], *AUDIO, AUDIO[1])

# Each is a trainer, a model and options. Qwen3-Omni's processes choose different experts.
SCENARIOS = {
    "grpo-lora": ("CrossAcousticGRPO", "qwen2_audio", {"peft_config": lora(), "advantage_scope": "view"}),
    "grpo-full": (
        "CrossAcousticGRPO",
        "qwen2_audio",
        {"train_audio_encoder": True, "ds3_gather_for_generation": False},
    ),
    "grpo-adapter": ("CrossAcousticGRPO", "adapter", {"train_projector": False}),
    "grpo-skipping": (
        "CrossAcousticGRPO",
        "qwen2_audio",
        {"beta": 0.0, "sft_weight": 0.0, "train_audio_encoder": True},
    ),
    "grpo-moe": ("CrossAcousticGRPO", "qwen3_omni", {"router_aux_loss_coef": 0.0, "ds3_gather_for_generation": False}),
    "parabridge-lora": ("ParaBridge", "qwen2_5_omni", {"peft_config": lora()}),
    "parabridge-adapter": ("ParaBridge", "adapter", {}),
    "parabridge-full": ("ParaBridge", "qwen2_audio", {}),
    "distill-lora": (
        "CrossAcousticDistillation",
        "qwen2_audio",
        {"peft_config": lora(), "train_audio_encoder": True, "num_views": 3, "feature_weight": 2},
    ),
    "distill-transcript": ("CrossAcousticDistillation", "qwen2_audio", {"teacher_hears": "transcript", "num_views": 3}),
    "distill-text": ("CrossAcousticDistillation", "adapter", {"teacher_hears": "transcript", "num_views": 3}),
    "sft-lora": ("SpeechSFT", "qwen2_audio", {"peft_config": lora(), "train_audio_encoder": True}),
    "dpo-full": ("SpeechDPO", "qwen2_audio", {}),
    "grpo-generic": ("CrossAcousticGRPO", "gemma4", {"peft_config": lora(), "ds3_gather_for_generation": False}),
    "sft-shipped": ("SpeechSFT", "granite_speech", {"train_audio_encoder": True}),
    # The proof must find the fault that is planted in this one.
    "grpo-slow": ("CrossAcousticGRPO", "qwen3_asr", {"peft_config": lora(), "ds3_gather_for_generation": False}),
}


class Scripted:
    """Samples for real, to replies of unequal length, and then gives completions that any split agrees on."""

    def _sample(self, batch):
        prompts = batch.prompts
        assert len(super()._sample(batch)) == len(prompts)
        first = self.accelerator.process_index * len(prompts)
        grouped = isinstance(self, trl_speech.CrossAcousticGRPOTrainer)
        seeds = [first + i if grouped else len(prompt.ids) for i, prompt in enumerate(prompts)]
        return [[(seed * 7 + k * k) % 200 for k in range(1 + seed % 4)] for seed in seeds]


def first_group_reward(completion_ids, group_id, **kwargs):
    """The other groups have no advantage, so the second process has nothing to learn."""
    return [reward * (group == 0) for reward, group in zip(sum_reward(completion_ids), group_id, strict=True)]


def engine_options(engine):
    if engine.startswith("zero"):
        zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0}
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        return {"deepspeed": {"zero_optimization": zero, "gradient_clipping": 0.0, **automatic}}
    return {"fsdp": True, "fsdp_config": {"version": 2}} if engine == "fsdp2" else {}


def allow_fsdp_on_cpu():
    """torch shards on a CPU, but accelerate turns FSDP on only for accelerators. This turns it on."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        fsdp_plugin = fsdp_plugin or vars(state).get("fsdp_plugin")
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def run(engine, folder, name, resume=False, interrupted=False):
    kind, model, options = SCENARIOS[name]
    options, processes = {"train_projector": True, **options}, int(os.environ.get("WORLD_SIZE", 1))
    arguments = {"peft_config": options.pop("peft_config", None), "train_dataset": ROWS, "eval_dataset": ROWS}
    trainer_class, batch = getattr(trl_speech, f"{kind}Trainer"), 2
    if kind == "CrossAcousticGRPO":
        arguments |= {"reward_funcs": sum_reward, "train_dataset": GROUPS, "eval_dataset": GROUPS}
        options |= {"num_generations": 4, "num_views": 2, "sft_steps": 2}
        batch = 6
    if name == "grpo-skipping":
        arguments["reward_funcs"] = first_group_reward
    if name == "distill-text":
        arguments["teacher_model"] = str(folder / "text")
    if not kind.startswith("Speech"):
        trainer_class = type(kind, (Scripted, trainer_class), {})
        options |= {"max_completion_length": 9, "generation_kwargs": {"eos_token_id": list(range(0, 256, 2))}}
        options |= {"shuffle_dataset": False}
    options |= {"per_device_train_batch_size": batch // processes, "per_device_eval_batch_size": 2 * batch // processes}
    options |= {
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "optim": "sgd",
        "optim_args": "momentum=0.5",
        "learning_rate": 0.05,
    }
    options |= {"save_strategy": "steps", "save_steps": 1, "train_sampling_strategy": "sequential"}
    alone = engine != "single" and processes == 1
    output = folder / (f"{engine}-alone" if alone else engine) / ("interrupted" if interrupted else name)
    args = getattr(trl_speech, f"{kind}Config")(str(output), **{**QUIET, **options, **engine_options(engine)})
    gc.freeze()  # or the collection with which a run starts would take longer than the run
    trainer = trainer_class(str(folder / model), args=args, **arguments)
    for key, parameter in trainer.model.named_parameters():
        if "lora_A" in key and model != "adapter":  # the same start, whatever the engine drew while it loaded
            parameter.data.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) / 5)
    if interrupted and not resume:  # Ctrl-C reaches one process, and a checkpoint is all that it leaves
        trainer.args.save_strategy = "no"
        if trainer.args.process_index == processes - 1:
            trainer.add_callback(At(0, lambda: os.kill(os.getpid(), signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        return
    trainer.train(resume_from_checkpoint=str(output / "checkpoint-1") if resume else None)
    assert trainer.accelerator.distributed_type.value == DISTRIBUTED_TYPES[engine]
    assert bool(trainer.family.slow_path) == (name == "grpo-slow"), trainer.family.slow_path
    trainer.save_model(str(output / ("resumed" if resume else "final")))
    assert torch.isfinite(torch.tensor(trainer.evaluate()["eval_loss"]))


DISTRIBUTED_TYPES = {"single": "NO", "ddp": "MULTI_CPU", "zero2": "DEEPSPEED", "zero3": "DEEPSPEED", "fsdp2": "FSDP"}
RESUMED = ["grpo-full", "parabridge-adapter", "distill-lora"]
INTERRUPTED = "grpo-lora"

if __name__ == "__main__":
    engine, folder = sys.argv[1], Path(sys.argv[2])
    warnings.filterwarnings("error", "The engine could not be checked")
    Qwen3Asr.embed_audio = lambda *args: 0 * Generic.embed_audio(*args)
    if engine == "fsdp2":
        allow_fsdp_on_cpu()
    for name in sys.argv[3:] or SCENARIOS:
        print(f"SCENARIO {name} on process {os.environ.get('RANK')}", flush=True)
        with stand_ins():
            run(engine, folder, name)
        if name in RESUMED:
            run(engine, folder, name, resume=True)
    for resume in (False, True):
        run(engine, folder, INTERRUPTED, resume, interrupted=True)
    settle()
