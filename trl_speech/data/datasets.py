"""Load a manifest, a folder or a Hub dataset as a `datasets` dataset whose audio is read only when it is used."""

import glob
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset, ReadInstruction, load_dataset, load_from_disk

from .folders import Found, audio_files, find_split
from .grouping import group_views
from .holdout import hold_out
from .layouts.files import MANIFEST_SUFFIXES, read_rows
from .manifests import TEXT_SUFFIXES, check_manifest_size, read_records
from .reading import Reading
from .splits import ALL, is_held_out, is_split_word, keep_split, matching, split_name, wanted_splits
from .standard import read_dataset
from .tables import from_rows, undecoded, with_split
from .templates import Template
from .text import stem_of, suffix_of

__all__ = ["group_views", "load_published", "load_speech_dataset", "load_test_split", "undecoded"]

Source = str | os.PathLike[str]


def load_speech_dataset(
    source: Source,
    *,
    split: str | None = None,
    name: str | None = None,
    audio_root: Source | None = None,
    streaming: bool = False,
    columns: Mapping[str, str | None] | None = None,
    prompt: str | None = None,
    system: str | None = None,
    unlabelled: bool = False,
    test_share: float | None = None,
    held_out: bool = False,
) -> Dataset | IterableDataset:
    """Load one split of a speech dataset, in our columns. No audio is opened.

    Args:
        source: a manifest, a shard or a folder in any layout that we know; a folder that `save_to_disk` wrote; or a
            Hub id.
        split: the default is `train`, or the only split there is. Slices such as `train[:100]` work. The result's
            `split` is the one that was read.
        name: a Hub dataset's configuration.
        audio_root: the folder that relative paths start from. The default is the manifest's own.
        streaming: return an `IterableDataset`, which reads the rows as it goes.
        columns: your columns' names, and ours for them, as in `{"wav": "audio"}`. None drops a column.
        prompt: what every row asks. It may name columns, as in `"<audio>{question}"`.
        system: the system turn of every row that has none.
        unlabelled: read a folder as its recordings alone. Subfolders are then no classes or splits, and no file beside
            the recordings is read.
        test_share: if there is no held-out split, make one, named `test`, of about this share of the recordings.
        held_out: by default, prefer a held-out split to `train`.
    """
    reading = Reading(columns or {}, None if prompt is None else Template(prompt), system)
    request = _Request(str(split) if split else None, name, _root(audio_root), reading, streaming, held_out, unlabelled)
    return _load_share(source, request, test_share) if test_share else _load(source, request)


def load_test_split(source: Source, split: str | None = None, **options: Any) -> Dataset | IterableDataset:
    """`load_speech_dataset`, except that by default a held-out split comes before `train`."""
    return load_speech_dataset(source, split=split, held_out=True, **options)


def load_published(
    source: Source, split: str | None = None, name: str | None = None, audio_root: Source | None = None
) -> Dataset | IterableDataset:
    """`load_speech_dataset` without the layouts' adapters, for callers that know what the columns mean."""
    return _load(source, _Request(split, name, _root(audio_root), Reading(adapt=False)))


@dataclass(frozen=True)
class _Request:
    split: str | None
    name: str | None
    root: str | None
    reading: Reading
    streaming: bool = False
    held_out: bool = False
    unlabelled: bool = False


def _root(audio_root: Source | None) -> str | None:
    root = None if audio_root is None else os.path.abspath(os.path.expanduser(audio_root))
    if root and not os.path.isdir(root):
        raise FileNotFoundError(f"`audio_root` is {root}, which is not a folder.")
    return root


def _load_share(source: Source, request: _Request, share: float) -> Dataset | IterableDataset:
    """The dataset's own split if it has a held-out one, and else one side of a division of its rows."""
    whole = _load(source, replace(request, split=None, held_out=True))
    if is_held_out(split_name(whole)):
        return whole if request.held_out and not request.split else _load(source, request)
    if request.split not in (None, "train", "test"):
        raise ValueError(f"`test_share` makes the splits `train` and `test`, so there is no `{request.split}`.")
    if request.streaming:
        raise ValueError("`test_share` has to see every row first, so it cannot divide a stream.")
    return hold_out(whole, share, test=request.split == "test" if request.split else request.held_out)


def _load(source: Source, request: _Request) -> Dataset | IterableDataset:
    path, split = Path(os.path.abspath(os.path.expanduser(source))), request.split
    if request.unlabelled and not path.is_dir():
        raise ValueError(f"`unlabelled` is for a folder of recordings, and {path} is not a folder.")
    if not path.exists():
        hub_id = os.fspath(source)
        suffixes = (*MANIFEST_SUFFIXES, ".txt", ".scp")
        is_path = hub_id.count("/") > 1 or hub_id.startswith(("/", ".", "~")) or hub_id.endswith("/")
        if is_path or suffix_of(path) in suffixes:
            raise FileNotFoundError(f"{path} does not exist. Give a manifest, a folder or a Hub id.")
        if split and (split == ALL or "+" in split):
            whole = load_dataset(hub_id, request.name, split=split, streaming=request.streaming)
            return with_split(_read(whole, request, hub_id, None), split)
    elif request.name is not None:
        raise ValueError(f"`name` chooses a Hub dataset's configuration, but {path} is local. Leave it out.")
    if split and "[" in split:
        if request.streaming and not path.exists():
            raise ValueError(f"A stream from the Hub cannot be sliced as `{split}`. Use the stream's `take`.")
        return _slice(source, split, request)
    if not path.exists():
        return _choose(load_dataset(hub_id, request.name, streaming=request.streaming), request, hub_id, None)
    if (path / "dataset_dict.json").is_file() or all((path / f).is_file() for f in ("state.json", "dataset_info.json")):
        dataset = _choose(load_from_disk(str(path)), request, str(path), path)
        return _streamed(dataset) if request.streaming else dataset
    return _load_local(path.parent if path.name == "wav.scp" else path, request)


def _slice(source: Source, split: str, request: _Request) -> Dataset | IterableDataset:
    name = split.partition("[")[0]
    whole = _load(source, replace(request, split=name, streaming=False))
    # `ReadInstruction` allows no hyphen in a name.
    (part,) = ReadInstruction.from_spec("rows" + split.removeprefix(name)).to_absolute({"rows": len(whole)})
    sliced = whole.select(range(part.from_ or 0, len(whole) if part.to is None else part.to))
    return _streamed(sliced) if request.streaming else sliced


def _streamed(dataset: Dataset) -> IterableDataset:
    return with_split(dataset.to_iterable_dataset(), dataset.split)


def _choose(loaded: Any, request: _Request, where: str, folder: Path | None) -> Dataset | IterableDataset:
    """One split of what `datasets` has loaded. Its only split may have a column that divides it further."""
    name = folder.name if folder and is_split_word(folder.name) else ""
    if isinstance(loaded, dict):
        offered = (matching(loaded, wanted) for wanted in wanted_splits(request.split, request.held_out))
        names = next(filter(None, offered), list(loaded) if len(loaded) == 1 else [])
        if len(names) != 1:
            raise ValueError(f"{where} has no split `{request.split or 'train'}`. Pass one of {list(loaded)}.")
        name, loaded = str(names[0]), loaded[names[0]]
    dataset = keep_split(_read(loaded, request, where, folder), request.split, request.held_out, name, where)
    return dataset if split_name(dataset) or not name else with_split(dataset, name)


def _read(dataset: Any, request: _Request, where: str, folder: Path | None) -> Dataset | IterableDataset:
    return read_dataset(dataset, request.reading, where, request.root, folder)


def _load_local(path: Path, request: _Request) -> Dataset | IterableDataset:
    if path.is_dir() and not request.unlabelled:
        found = find_split(path, request.split, request.held_out)
    else:
        found = Found([path], "" if request.unlabelled else stem_of(path))
    first = found.paths[0]
    if suffix_of(first) == ".parquet":
        dataset = _read(_load_parquet(found.paths, request.streaming), request, str(first), first.parent)
    else:
        dataset = _load_rows(found, request, whole_folder=path.is_dir() and not is_split_word(found.name))
    # A folder that is one split, such as LibriSpeech/test-clean, may say which.
    own = path.name if path.is_dir() and is_split_word(path.name) else None
    name = own if own and request.split and matching([own], request.split) else found.name
    dataset = keep_split(dataset, request.split, request.held_out, name, str(first))
    return dataset if split_name(dataset) else with_split(dataset, own)


def _load_rows(found: Found, request: _Request, whole_folder: bool) -> Dataset | IterableDataset:
    rows = partial(_rows, found.paths, request, whole_folder)
    if request.streaming:
        columns = list({column: None for row in rows() for column in row})
        dataset = IterableDataset.from_generator(partial(_stream_rows, rows, columns))
    else:
        for file in found.paths:
            if suffix_of(file) in TEXT_SUFFIXES:
                check_manifest_size(file)
        dataset = from_rows(rows())
        columns = dataset.column_names
    if not columns:
        first = found.paths[0]
        raise ValueError(f"{first} has no {'manifest or recordings' if first.is_dir() else 'rows'}.")
    return dataset


def _rows(paths: list[Path], request: _Request, whole_folder: bool) -> Iterator[Mapping[str, Any]]:
    for path in paths:
        written: Iterator[Mapping[str, Any]]
        if request.unlabelled:
            written = ({"audio": str(file)} for file in audio_files(path))
        elif request.reading.adapt or path.is_dir():
            written = read_rows(path, request.root, request.reading.columns, whole_folder)
        else:
            written = read_records(path)
        yield from request.reading.read_all(written, str(path), request.root, path if path.is_dir() else path.parent)


def _stream_rows(rows: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    for row in rows():
        yield {column: row.get(column) for column in columns}


def _load_parquet(files: list[Path], streaming: bool) -> Dataset | IterableDataset:
    # `datasets` keys its cache on the modification time, which copying and unpacking preserve. They move `st_ctime`.
    stamp = hashlib.sha256(repr([(file.stat().st_size, file.stat().st_ctime_ns) for file in files]).encode())
    patterns = [glob.escape(str(file)) for file in files]
    return load_dataset("parquet", stamp.hexdigest()[:16], data_files=patterns, split="train", streaming=streaming)
