"""Hold out a share of a dataset that has no test split, so that training and evaluation agree on which rows it is."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset

from .clips import Clip
from .columns import CLIP_COLUMNS, MESSAGE_COLUMNS, clips_in
from .tables import with_split

_TEXT_COLUMNS = ("transcript", *MESSAGE_COLUMNS, "text", "instruction")
Subject = str | PurePath


def hold_out(dataset: Dataset, share: float, test: bool) -> Dataset:
    """The `test` rows, or else the others. Rows with one recording, or with no audio and one text, stay together."""
    columns = [name for name in dataset.column_names if name in (*CLIP_COLUMNS, *_TEXT_COLUMNS)]
    rows = dataset.select_columns(columns).with_format(None)
    chosen = choose_test_rows([_subject(row) for row in rows], share)
    kept = dataset.select([index for index, held in enumerate(chosen) if held == test], keep_in_memory=True)
    return with_split(kept, "test" if test else "train")


def choose_test_rows(subjects: Sequence[Subject], share: float) -> list[bool]:
    """Whether each row is held out, given what it is about.

    Each subject draws its own lot, so a row keeps its side when the dataset is moved, shuffled or added to. The share
    is therefore met only on average, but neither side is left empty.
    """
    if not 0 < share < 1:
        raise ValueError(f"`test_share` must be between 0 and 1, such as 0.1, not {share}.")
    files = {subject for subject in subjects if isinstance(subject, PurePath)}
    # A name alone keeps clean/7.wav with noisy/7.wav. Where most names repeat, as audio.wav would, folders count too.
    depth = 1 if 2 * len({file.stem for file in files}) >= len(files) else 2
    names = ("/".join([*s.parts[-depth:-1], s.stem]) if isinstance(s, PurePath) else s for s in subjects)
    lots = [xxhash.xxh3_64_intdigest(ascii(name).encode()) / 2**64 for name in names]
    distinct = sorted(set(lots))
    if len(distinct) < 2:
        raise ValueError("`test_share` needs at least two different recordings or texts to divide.")
    limit = min(max(share, distinct[0]), distinct[-2])
    return [lot <= limit for lot in lots]


def text_subject(text: str) -> str:
    """The same for texts that would be spoken alike."""
    return re.sub(r"[\W_]", "", text.casefold())


def clip_subject(clip: Clip) -> Subject:
    """The same for all the segments and augmentations of a recording."""
    parts = clip if isinstance(clip, Mapping) else {"path" if isinstance(clip, str | os.PathLike) else "array": clip}
    if (sound := parts.get("bytes") or parts.get("array")) is not None:
        return xxhash.xxh3_128_hexdigest(np.asarray(sound).tobytes())
    file = PurePath(parts.get("path") or parts.get("url") or "")
    return file if parts.get("byte_offset") is None else f"{file.name} {parts['byte_offset']}"  # one of a shard's


def _subject(row: Mapping[str, Any]) -> Subject:
    if clips := [clip for clip in clips_in(row) if clip is not None]:
        return clip_subject(clips[0])
    return text_subject(str(next(filter(None, map(row.get, _TEXT_COLUMNS)), "")))
