"""Post-train speech language models with TRL.

Names load on first use, so the command line and the rule-based rewards start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .acoustics import AcousticRanges as AcousticRanges
    from .data.clips import load_audio as load_audio
    from .data.datasets import group_views as group_views
    from .data.datasets import load_speech_dataset as load_speech_dataset
    from .evaluation import evaluate as evaluate
    from .generation import Conversation as Conversation
    from .generation import generate as generate
    from .models import Family as Family
    from .models import Features as Features
    from .models.compose import compose_speech_model as compose_speech_model
    from .models.export import export_model as export_model
    from .trainers.configs import CrossAcousticDistillationConfig as CrossAcousticDistillationConfig
    from .trainers.configs import CrossAcousticGRPOConfig as CrossAcousticGRPOConfig
    from .trainers.configs import ParaBridgeConfig as ParaBridgeConfig
    from .trainers.configs import SpeechDPOConfig as SpeechDPOConfig
    from .trainers.configs import SpeechSFTConfig as SpeechSFTConfig
    from .trainers.distillation import CrossAcousticDistillationTrainer as CrossAcousticDistillationTrainer
    from .trainers.dpo import SpeechDPOTrainer as SpeechDPOTrainer
    from .trainers.dry_run.memory import estimate_memory as estimate_memory
    from .trainers.dry_run.sampling import dry_run_sampling as dry_run_sampling
    from .trainers.grpo import CrossAcousticGRPOTrainer as CrossAcousticGRPOTrainer
    from .trainers.offline import group_preferences as group_preferences
    from .trainers.offline import rejection_sample as rejection_sample
    from .trainers.parabridge import ParaBridgeTrainer as ParaBridgeTrainer
    from .trainers.sft import SpeechSFTTrainer as SpeechSFTTrainer
    from .views.augment import augment_views as augment_views
    from .views.synthesize import synthesize_views as synthesize_views

_HOMES = {
    "load_audio": "data.clips",
    "load_speech_dataset": "data.datasets",
    "group_views": "data.datasets",
    "augment_views": "views.augment",
    "synthesize_views": "views.synthesize",
    "evaluate": "evaluation",
    "generate": "generation",
    "Conversation": "generation",
    "compose_speech_model": "models.compose",
    "Family": "models",
    "Features": "models",
    "export_model": "models.export",
    "AcousticRanges": "acoustics",
    "CrossAcousticGRPOTrainer": "trainers.grpo",
    "CrossAcousticDistillationTrainer": "trainers.distillation",
    "ParaBridgeTrainer": "trainers.parabridge",
    "SpeechSFTTrainer": "trainers.sft",
    "SpeechDPOTrainer": "trainers.dpo",
    "CrossAcousticGRPOConfig": "trainers.configs",
    "CrossAcousticDistillationConfig": "trainers.configs",
    "ParaBridgeConfig": "trainers.configs",
    "SpeechSFTConfig": "trainers.configs",
    "SpeechDPOConfig": "trainers.configs",
    "group_preferences": "trainers.offline",
    "rejection_sample": "trainers.offline",
    "dry_run_sampling": "trainers.dry_run.sampling",
    "estimate_memory": "trainers.dry_run.memory",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
