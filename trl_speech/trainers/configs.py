"""The trainers' configs: TRL's, with the options for audio and each paper's defaults."""

from dataclasses import dataclass

from trl import DistillationConfig, DPOConfig, GRPOConfig, SFTConfig

from .options import DistillationOptions, DPOOptions, GRPOOptions, ParaBridgeOptions, SFTOptions


@dataclass
class CrossAcousticGRPOConfig(GRPOOptions, GRPOConfig):
    """`GRPOConfig` for groups that span several renderings of one instruction, with VIRBA's defaults."""


@dataclass
class CrossAcousticDistillationConfig(DistillationOptions, DistillationConfig):
    """`DistillationConfig` for a teacher that hears the clean recording, or reads its words."""


@dataclass
class ParaBridgeConfig(ParaBridgeOptions, DistillationConfig):
    """`DistillationConfig` for a teacher that is given a scaffold, with the defaults of the authors' recipe."""


@dataclass
class SpeechSFTConfig(SFTOptions, SFTConfig):
    """`SFTConfig` for the multi-view warm-up."""


@dataclass
class SpeechDPOConfig(DPOOptions, DPOConfig):
    """`DPOConfig` for spoken prompts."""
