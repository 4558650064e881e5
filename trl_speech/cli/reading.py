"""The flags that say how a dataset is read. Every command that takes a dataset has them."""

from dataclasses import dataclass
from typing import Any

from ..options import as_mapping, option


@dataclass
class RowArguments:
    """How each row is read."""

    _argument_group_name = "the data"

    dataset_config: str | None = option(None, "A Hub dataset's configuration.")
    audio_root: str | None = option(
        None, "The folder that relative audio paths start from. By default, the manifest's."
    )
    columns: str | None = option(
        None, 'A JSON object from your columns to ours, as {"wav": "audio"}. With --benchmark, from its to yours.'
    )
    prompt: str | None = option(None, 'What every row asks. It may name columns, as in "<audio>{question}".')
    system: str | None = option(None, "The system turn of every row that has none.")
    unlabelled: bool = option(False, "Read a folder as its recordings alone, so that its subfolders are not classes.")

    def reading(self) -> dict[str, Any]:
        """The keywords for `load_speech_dataset` and `load_test_split`."""
        options = {name: getattr(self, name) for name in ("audio_root", "prompt", "system", "unlabelled")}
        return {"name": self.dataset_config, "columns": as_mapping(self.columns, "--columns"), **options}


@dataclass
class ReadingArguments(RowArguments):
    """How each row is read, and which rows are held out."""

    test_share: float | None = option(
        None, "If the data has no test split, hold out this share, such as 0.1. Give training and `eval` the same."
    )

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"test_share": self.test_share}
