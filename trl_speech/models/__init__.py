"""Speech models: one small adapter a family, and loading, composing and exporting them."""

from .family import Family, Features
from .flamingo import AudioFlamingo3
from .generic import Generic
from .mimo import MiMoAudio
from .omni import Qwen3Omni, Qwen25Omni
from .qwen2_audio import Qwen2Audio
from .registry import family_of, import_family
from .voxtral import Voxtral

__all__ = [
    "AudioFlamingo3",
    "Family",
    "Features",
    "Generic",
    "MiMoAudio",
    "Qwen2Audio",
    "Qwen3Omni",
    "Qwen25Omni",
    "Voxtral",
    "family_of",
    "import_family",
]
