"""MiMo-Audio with text output. transformers has no classes for it, so these stand in their place."""

from .config import MiMoAudioConfig, MiMoAudioTokenizerConfig
from .family import MiMoAudio
from .model import MiMoAudioForConditionalGeneration
from .processor import MiMoAudioFeatureExtractor, MiMoAudioProcessor

__all__ = [
    "MiMoAudio",
    "MiMoAudioConfig",
    "MiMoAudioFeatureExtractor",
    "MiMoAudioForConditionalGeneration",
    "MiMoAudioProcessor",
    "MiMoAudioTokenizerConfig",
]
