"""Load a manifest, a folder or a Hub dataset as a `datasets` dataset whose audio is read only when it is used."""

import glob
import hashlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset, ReadInstruction, load_dataset, load_from_disk

from .columns import path_resolver, resolve_paths, standard_names
from .folders import MANIFEST_SUFFIXES, find_split, names_split, read_audio_folder
from .grouping import group_views
from .manifests import check_manifest_size, read_manifest
from .tables import AnyDataset, column_values, from_columns, from_rows, holds_its_sound, undecoded, with_columns

__all__ = ["group_views", "load_speech_dataset", "undecoded"]


def load_speech_dataset(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    name: str | None = None,
    audio_root: str | os.PathLike[str] | None = None,
    streaming: bool = False,
) -> Dataset | IterableDataset:
    """Load one split of a speech dataset. No audio is opened.

    Args:
        source: a JSONL, JSON, CSV, TSV or Parquet manifest; a folder that holds manifests or recordings, or that
            `save_to_disk` wrote; or a Hub id.
        split: the default is `train`, or the only split there is. Slices such as `train[:100]` work.
        name: a Hub dataset's configuration.
        audio_root: the folder that relative paths start from. The default is the manifest's own.
        streaming: return an `IterableDataset`, which reads the rows as it goes.
    """
    path = Path(os.path.abspath(os.path.expanduser(source)))
    root = None if audio_root is None else os.path.abspath(os.path.expanduser(audio_root))
    if root and not os.path.isdir(root):
        raise FileNotFoundError(f"`audio_root` is {root}, which is not a folder.")
    if not path.exists():
        hub_id = os.fspath(source)
        if path.suffix.lower() in MANIFEST_SUFFIXES or hub_id.count("/") > 1 or hub_id.startswith(("/", ".", "~")):
            raise FileNotFoundError(f"{path} does not exist. Give a manifest, a folder or a Hub id.")
        loaded = load_dataset(hub_id, name, split=split, streaming=streaming)
        return _standardise(_choose(loaded, None, hub_id), root, hub_id)
    if name is not None:
        raise ValueError(f"`name` chooses a Hub dataset's configuration, but {path} is local. Leave it out.")
    if split and "[" in split:
        whole = load_speech_dataset(path, split=split.partition("[")[0], audio_root=root)
        (part,) = ReadInstruction.from_spec(split).to_absolute({split.partition("[")[0]: len(whole)})
        sliced = whole.select(range(part.from_ or 0, len(whole) if part.to is None else part.to))
        return sliced.to_iterable_dataset() if streaming else sliced
    if (path / "dataset_dict.json").is_file() or all((path / f).is_file() for f in ("state.json", "dataset_info.json")):
        saved = load_from_disk(str(path))
        dataset = _standardise(_choose(saved, split, str(path)), root or str(path), str(path))
        dataset = dataset if isinstance(saved, dict) else _keep_split(dataset, split, path)
        return dataset.to_iterable_dataset() if streaming else dataset

    files = find_split(path, split) if path.is_dir() else [path]
    return _keep_split(_load_files(files, root, streaming), split, files[0], within=path)


def _load_files(files: list[Path], root: str | None, streaming: bool) -> Dataset | IterableDataset:
    first = files[0]
    if first.suffix.lower() == ".parquet":
        return _standardise(_load_parquet(files, streaming), root or str(first.parent), str(first))
    if first.is_file() and first.suffix.lower() not in MANIFEST_SUFFIXES:
        raise ValueError(f"{first} is not a manifest. Save it as one of {', '.join(MANIFEST_SUFFIXES)}.")
    if streaming:
        columns = list({column: None for row in _read_rows(files, root) for column in row})
        dataset = IterableDataset.from_generator(partial(_stream_rows, files, root, columns))
    else:
        for file in files:
            check_manifest_size(str(file))
        dataset = from_rows(list(_read_rows(files, root)))
        columns = dataset.column_names
    if not columns:
        raise ValueError(f"{first} has no {'manifest or recordings' if first.is_dir() else 'rows'}.")
    return dataset


def _read_rows(files: list[Path], root: str | None) -> Iterator[dict[str, Any]]:
    for file in files:
        yield from read_audio_folder(file) if file.is_dir() else read_manifest(str(file), root or str(file.parent))


def _stream_rows(files: list[Path], root: str | None, columns: list[str]) -> Iterator[dict[str, Any]]:
    for row in _read_rows(files, root):
        yield {column: row.get(column) for column in columns}


def _load_parquet(files: list[Path], streaming: bool) -> Dataset | IterableDataset:
    # `datasets` keys its cache on the modification time, which copying and unpacking preserve. They move `st_ctime`.
    stamp = hashlib.sha256(repr([(file.stat().st_size, file.stat().st_ctime_ns) for file in files]).encode())
    patterns = [glob.escape(str(file)) for file in files]
    return load_dataset("parquet", stamp.hexdigest()[:16], data_files=patterns, split="train", streaming=streaming)


def _choose(loaded: Any, split: str | None, where: str) -> Dataset | IterableDataset:
    if not isinstance(loaded, dict):
        return loaded
    wanted = split or (next(iter(loaded)) if len(loaded) == 1 else "train")
    if wanted not in loaded:
        raise ValueError(f"{where} has no split `{wanted}`. Pass `split=` one of {list(loaded)}.")
    return loaded[wanted]


def _keep_split(dataset: AnyDataset, split: str | None, file: Path, within: Path | None = None) -> AnyDataset:
    """The rows of `split`. A file is never passed off as a split that nothing says it is: that would test on train."""
    folders = file.relative_to(within).parts if within and within != file else ()
    if split is None or names_split(file, split) or split in folders:
        return dataset
    if "split" in (dataset.column_names or next(iter(dataset))):
        dataset = dataset.filter(partial(_in_split, split), input_columns="split")
        if next(iter(dataset), None) is None:
            raise ValueError(f"No row of {file} has `{split}` in its `split` column.")
    elif split != "train":
        raise ValueError(f"{file} is a single split, not `{split}`. Leave `split` out, or give that split's own file.")
    return dataset


def _in_split(wanted: str, value: Any) -> bool:
    return str(value).lower() == wanted.lower()


def _standardise(dataset: AnyDataset, root: str | None, where: str) -> AnyDataset:
    """Give a dataset that `datasets` has read the standard column names, undecoded audio and absolute paths."""
    dataset = undecoded(dataset)
    columns = dataset.column_names or list(next(iter(dataset), {}))
    if renamed := {old: new for old, new in standard_names(columns, where).items() if old != new}:
        dataset = dataset.rename_columns(renamed)
    if root is None:
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(partial(resolve_paths, root=root))
    changed = {}
    for column in dataset.column_names:
        resolve = path_resolver(column, root)
        if resolve and not holds_its_sound(dataset, column):
            values = column_values(dataset, column)
            if (resolved := [resolve(value) for value in values]) != values:
                changed[column] = resolved
    return with_columns(dataset, from_columns(changed)) if changed else dataset
