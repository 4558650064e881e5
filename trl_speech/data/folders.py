"""Find what holds a split's rows in a local folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from .columns import AUDIO_SUFFIXES, KNOWN_COLUMNS, SUFFIXES_IN_TEXT, standard_name
from .layouts import has_meaning
from .layouts.files import MANIFEST_SUFFIXES
from .layouts.kaldi import is_kaldi_folder
from .layouts.llama_factory import INFO
from .layouts.recordings import holds_recordings, recordings_under, visible
from .layouts.webdataset import SHARD_SUFFIXES
from .manifests import TEXT_SUFFIXES
from .splits import ALL, is_held_out, is_split_word, is_training, matching, split_words, wanted_splits
from .text import open_text, stem_of, suffix_of

REPLY_KEY = "request_hash"
"""The field that marks a line of `generate`'s output. Such a file may be written among the recordings."""
_PADDED_NUMBER = re.compile(r"[-_.]?(0\d{2,}|\d{5,}).*")
_ANY_NUMBER = re.compile(r"[-_.]\d.*|\d+$")


@dataclass(frozen=True)
class Found:
    """The manifests, or the folders of recordings, that hold a split. `name` may say which split it is."""

    paths: list[Path]
    name: str = ""


def find_split(folder: Path, split: str | None, held_out: bool = False) -> Found:
    """Where the split is. By default that is `train`, or with `held_out` the best held-out split, or the only one."""
    _refuse_unfinished(folder)
    if is_kaldi_folder(folder):
        return Found([folder])
    entries = visible(folder)
    files, folders = _manifests(entries), [entry for entry in entries if entry.is_dir()]
    parts = _split_folders(folders, split)
    general = list(filter(_is_general, files))
    likely = [file for file in files if suffix_of(file) != ".json"] or files  # beside others, a .json is settings
    unnamed = general or (likely if _is_one(likely) and not split_words(stem_of(likely[0])) else [])
    for wanted in wanted_splits(split, held_out):
        name_of = stem_of if re.search(r"\d", wanted) else _shard_name  # train-clean-100 is a name, not a shard
        if names := matching(map(name_of, files), wanted):
            return Found(_one([file for file in files if name_of(file) in names], folder), names[0])
        if not unnamed and (names := matching((part.name for part in parts), wanted)):
            return _within([folder / name for name in names], folder)
    holds_several = len(likely) == 1 and len(split_words(stem_of(likely[0]))) > 1  # as train_test.csv does
    if unnamed or holds_several or (likely and split in (None, ALL)):
        chosen = _one(unnamed or likely, folder)
        return Found(chosen, _shard_name(chosen[0]))
    if len(parts) == 1 and split is None:
        return _within(parts, folder)
    if files or parts:
        held = [path.name for path in files + parts]
        raise ValueError(f"{folder} has no split `{split or 'train'}`. It holds {held[:20]}.")
    # The corpus may lie further in: in an unpacked archive's one folder, or in the `data` of a recipe or a Hub clone.
    inner = folders if len(folders) == 1 else [each for each in folders if each.name == "data"]
    if inner and _holds_corpus(inner[0]) and not any(entry.suffix.lower() in AUDIO_SUFFIXES for entry in entries):
        return find_split(inner[0], split, held_out)
    return Found([folder])


def audio_files(folder: Path) -> list[Path]:
    """Every recording under the folder, in a fixed order."""
    return recordings_under(folder)


def is_only_recordings(folder: Path) -> bool:
    """Whether the folder has recordings, and no manifest of them."""
    if not holds_recordings(folder):
        return False
    return all(path.is_dir() and not is_kaldi_folder(path) for path in find_split(folder, None, held_out=True).paths)


def _refuse_unfinished(folder: Path) -> None:
    """Refuse a folder of views, or a part of one, whose build has not ended. Its clips have no manifest yet."""
    for root in (folder, *folder.parents):
        if (root / ".build" / "manifest.partial").exists():
            raise ValueError(
                f"{root} is an unfinished views folder: its build was stopped, or is still running. Run the same "
                "`trl-speech views` command again, which resumes it."
            )


def _manifests(entries: list[Path]) -> list[Path]:
    files = [each for each in entries if suffix_of(each) in MANIFEST_SUFFIXES and each.is_file() and each.name != INFO]
    files = [file for file in files if suffix_of(file) != ".json" or _holds_rows(file)]
    if (own := [file for file in files if not _is_stray(file)]) != files and holds_recordings(files[0].parent):
        files = own
    # Lhotse keeps several manifests of each split. Its cuts are the most finished, and then its supervisions.
    for kind in ("cuts", "supervisions"):
        if own := [file for file in files if suffix_of(file) in (".json", ".jsonl") and _has_word(file, kind)]:
            return own
    # Beside a manifest, an archive holds its audio. Beside recordings, it is what they were unpacked from.
    shards = [file for file in files if suffix_of(file) in SHARD_SUFFIXES]
    if len(shards) < len(files):
        return [file for file in files if file not in shards]
    return [] if not shards or holds_recordings(shards[0].parent) else shards


def _has_word(file: Path, word: str) -> bool:
    return word in re.split(r"[-_.]", file.name)


def _holds_rows(file: Path) -> bool:
    with open_text(file) as text:
        start = text.read(2**16)
    keys = re.findall(r'"([\w -]{2,})"\s*:', start)
    if re.match(r"\s*\[\s*\{|\s*\{.*\}\s*\n\s*\{", start):  # a list or lines of objects
        names_recordings = any(f'{suffix}"' in start.lower() for suffix in AUDIO_SUFFIXES)
        return names_recordings or any(map(has_meaning, keys)) or is_split_word(_shard_name(file))
    return any(standard_name(key) in (*KNOWN_COLUMNS, "audio_filepath", "audio_path") for key in keys)


def _is_stray(file: Path) -> bool:
    """Whether a table cannot be the manifest of recordings: it names none, or it holds `generate`'s replies."""
    if suffix_of(file) not in TEXT_SUFFIXES:
        return False
    with open_text(file) as text:
        start = text.read(2**16).lower()
    names = re.findall(r"\w+", start.partition("\n")[0] if suffix_of(file) in (".csv", ".tsv") else start)
    has_rows = any(map(has_meaning, names)) or any(suffix in start for suffix in SUFFIXES_IN_TEXT)
    return REPLY_KEY in names or not (has_rows or split_words(stem_of(file)) or _is_general(file))


def _is_general(file: Path) -> bool:
    return stem_of(file).lower() in ("manifest", "metadata")


def _split_folders(folders: list[Path], split: str | None) -> list[Path]:
    """The subfolders that are splits. Among class folders, `train` is a vehicle."""
    named = [each for each in folders if is_training(each.name) or is_held_out(each.name)]
    both = any(is_training(each.name) for each in named) and any(is_held_out(each.name) for each in named)
    if named and not both and not any(map(_holds_corpus, named)):
        named = [] if any(holds_recordings(each) for each in folders if each not in named) else named
    return named + [each for each in folders if each.name == split and not split_words(each.name)]


def _holds_corpus(folder: Path) -> bool:
    """Whether the folder is more than recordings: it has a manifest or splits, or only a folder that has."""
    entries = visible(folder)
    folders = [entry for entry in entries if entry.is_dir()]
    if is_kaldi_folder(folder) or _manifests(entries) or any(is_split_word(each.name) for each in folders):
        return True
    return len(folders) == 1 and _holds_corpus(folders[0])


def _within(parts: list[Path], folder: Path) -> Found:
    """LibriSpeech's train-clean-100 and train-other-500 add up. Kaldi's train_sp and train_nodup would not."""
    names = [part.name for part in parts]
    if len(parts) > 1 and not all(map(is_split_word, names)):
        raise ValueError(f"{folder} holds several such splits: {names}. Pass one as the split.")
    return Found([path for part in parts for path in find_split(part, None).paths], "+".join(names))


def _shard_name(file: Path) -> str:
    """The name that a file shares with its fellow shards, as in train-0, shard7.tar and cuts.000000.

    Any other short number may be a version or a fold.
    """
    stem = stem_of(file)
    name = _ANY_NUMBER.sub("", stem)
    if suffix_of(file) not in SHARD_SUFFIXES and not (is_split_word(name) and re.search(r"[-_.]\d", stem)):
        name = _PADDED_NUMBER.sub("", stem)
    return name if split_words(name) == split_words(stem) else stem


def _is_one(files: list[Path]) -> bool:
    """Shards belong together, but train.csv beside train.jsonl is probably the same rows twice."""
    return len({(_shard_name(file), suffix_of(file), file.suffix) for file in files}) == 1


def _one(files: list[Path], folder: Path) -> list[Path]:
    if not _is_one(files):
        raise ValueError(
            f"{folder} holds several manifests: {[file.name for file in files][:20]}. Give the path of one."
        )
    return files
