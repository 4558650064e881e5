"""Load a processor whose image or video part needs a library that is not installed, such as torchvision."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoFeatureExtractor, AutoProcessor, AutoTokenizer
from transformers.utils import PushToHubMixin, cached_file

_OWN_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


class _Unloaded(PushToHubMixin):
    """Stands for a vision part. It keeps the part's settings, so that the processor still saves a stock folder."""

    model_input_names: tuple[str, ...] = ()
    _auto_class = None

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def to_dict(self) -> dict[str, Any]:
        return self._settings


def load_processor(path: str, **kwargs: Any) -> Any:
    def stored(name: str) -> dict[str, Any]:
        file = cached_file(path, name, _raise_exceptions_for_missing_entries=False, **kwargs)
        return json.loads(Path(file).read_bytes()) if file else {}

    settings = stored("processor_config.json")
    named = (settings or stored("preprocessor_config.json")).get("processor_class")
    stock: Any = getattr(transformers, named or "", None)
    try:
        return AutoProcessor.from_pretrained(path, **kwargs)
    except (ImportError, ValueError):
        if not (parts := [name for name in _OWN_FILES if stock and name in stock.get_attributes()]):
            raise

    class Blind(stock):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if name in parts else super().check_argument_for_proper_class(name, argument)

    # Every part is given, or those that were loaded would keep the stand-ins among their own settings.
    given: dict[str, Any] = {name: _Unloaded(settings.get(name) or stored(_OWN_FILES[name])) for name in parts}
    for name in set(stock.get_attributes()) - set(parts):
        given[name] = (AutoTokenizer if "tokenizer" in name else AutoFeatureExtractor).from_pretrained(path, **kwargs)
    processor = Blind.from_pretrained(path, **given, **kwargs)
    processor.__class__ = stock
    return processor
