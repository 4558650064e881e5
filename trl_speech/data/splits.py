"""Tell training rows from held-out ones, by a file's name, a folder's or a column's values."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from datasets import Dataset, NamedSplit

from .columns import plain_name
from .tables import AnyDataset, column_names, column_values, with_split

logger = logging.getLogger(__name__)

# Each kind of split and its names. Evaluation prefers the held-out kinds in this order.
_KINDS = {
    "test": ("test", "testing", "heldout", "holdout"),
    "validation": ("validation", "valid", "val", "dev", "development"),
    "eval": ("eval", "evaluation"),
    "train": ("train", "training"),
}
_KIND_OF = {word: kind for kind, words in _KINDS.items() for word in words}
_SPLIT_COLUMNS = ("split", "subset", "set", "partition", "fold", "data_split", "dataset_split")
_STREAM_ROWS_SAMPLED = 64
ALL = "all"


def split_name(dataset: Any) -> str | None:
    """The split that a dataset was read from, if that is known."""
    split = getattr(dataset, "split", None)
    return str(split) if isinstance(split, NamedSplit | str) else None


def split_words(name: str) -> list[str]:
    """The words of a name such as `digits_held-out` or `TestSet` that name a split."""
    words = re.findall("[a-z]+", re.sub(r"(held|hold)[-_ ]out", r"\1out", name.lower()))
    return [word.removesuffix("set") for word in words if word.removesuffix("set") in _KIND_OF]


def is_training(name: str | None) -> bool:
    """Whether the name is that of training rows, and of nothing held out."""
    return _kinds(name or "") == {"train"}


def is_held_out(name: str | None) -> bool:
    """Whether the name is that of held-out rows alone."""
    return bool(_kinds(name or "")) and "train" not in _kinds(name or "")


def is_split_word(name: str) -> bool:
    """Whether the whole name is a split's, as `Test` and `dev-clean` are and `test_tone` is not."""
    bare = re.sub(r"([-_ ]?set|-(clean|other)(-\d+)?)$", "", name.lower())
    return re.sub("[-_ ]", "", bare) in _KIND_OF


def check_one_split(counts: Mapping[str, int], split: str | None = None) -> None:
    """Refuse a mix of training and held-out rows, unless `split` is `all`. `counts` are of their `split` column."""
    if split != ALL and any(map(is_training, counts)) and any(map(is_held_out, counts)):
        held = ", ".join(f"{name} ({count:,} row{'s' * (count != 1)})" for name, count in counts.items())
        raise ValueError(
            f"The dataset mixes training and held-out rows: its `split` column holds {held}. Filter it to one split, "
            "or remove the column to use them all."
        )


def wanted_splits(split: str | None, held_out: bool) -> list[str]:
    """The splits to look for, best first."""
    return [split] if split else list(_KINDS) if held_out else ["train"]


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """The names that mean the split `wanted`: itself, else those that hold it as a word, else its synonyms.

    A name such as `train_test` means neither of its splits.
    """
    names, wanted = list(names), wanted.lower()
    clear = [name for name in names if is_training(name) or "train" not in _kinds(name)]
    word, kind = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])"), _KIND_OF.get(wanted)
    return (
        [name for name in names if name.lower() == wanted]
        or [name for name in clear if word.search(name.lower())]
        or [name for name in clear if kind in _kinds(name)]
    )


def keep_split(dataset: AnyDataset, split: str | None, held_out: bool, name: str, where: str) -> AnyDataset:
    """The rows of the split, which the result's `split` names. `name` is what their file or folder is called.

    A column that divides the rows is always heeded. Rows never pass for a split that nothing says they are.
    """
    if split == ALL:
        return with_split(dataset, ALL)
    own = split_words(name)[0] if is_training(name) or is_held_out(name) else None
    is_named = bool(split and matching([name], split))
    column, values = _split_column(dataset)
    divided = any(map(_kinds, values))
    if column and (divided or (split and not is_named)):
        order = wanted_splits(split, held_out)
        if own and not split:  # test.csv is for testing, but only its training rows are for training
            order.insert(0 if held_out and is_held_out(own) else len(order), own)
        for wanted in order:
            if (kept := _rows_in(dataset, column, values, wanted)) is dataset:
                return with_split(kept, split or own or wanted)
            if kept is not None:
                if not split and (
                    stray := [v for v in values if not _kinds(v) and (v or any(map(is_training, values)))]
                ):
                    raise ValueError(
                        f"Some rows of {where} have {stray[0]!r} in their `{column}` column, which names no split. "
                        f"Correct them, or pass the split `{wanted}` to leave them out."
                    )
                if own:
                    logger.warning("%s: only the rows whose `%s` is %s are read.", where, column, wanted)
                return with_split(kept, split or wanted)
        if not split and (len(values) == 1 or is_held_out(own)):
            return with_split(dataset, own or values[0])
        if not is_named and (divided or not is_training(split)):
            raise ValueError(
                f"No row of {where} has `{split or 'train'}` in its `{column}` column, which holds {values[:20]}. "
                f"Pass one of these as the split, or `{ALL}`."
            )
    if not is_named:
        _check_lone_split(split, name, where)
    return with_split(dataset, split or (name if is_split_word(name.partition("+")[0]) else own))


def _check_lone_split(split: str | None, name: str, where: str) -> None:
    if split and (not is_training(split) or is_held_out(name)):
        raise ValueError(
            f"{where} is a single split, not `{split}`: neither its name nor a `split` column says which rows those "
            "are. Leave `split` out, or give that split's own file."
        )
    if {"train", "test"} <= _kinds(name):
        raise ValueError(
            f"{where} is named for both training and test rows, and no `split` column tells them apart. Add one, or "
            f"pass the split `{ALL}`."
        )


@lru_cache(maxsize=4096)
def _kinds(name: str) -> frozenset[str]:
    return frozenset(_KIND_OF[word] for word in split_words(name))


def _text(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _split_column(dataset: AnyDataset) -> tuple[str | None, list[str]]:
    """The column that says which split a row is in, and its values. Of a stream, only the first rows' are known."""
    spelled = {plain_name(column): column for column in column_names(dataset)}
    for column in (spelled[name] for name in _SPLIT_COLUMNS if name in spelled):
        if isinstance(dataset, Dataset):
            cells = column_values(dataset, column)
        else:
            cells = [row.get(column) for row in islice(dataset, _STREAM_ROWS_SAMPLED)]
        values = list(dict.fromkeys(map(_text, cells)))
        if any(values) if column == "split" else any(map(is_split_word, values)):
            return column, values
    return None, []


def _rows_in(dataset: AnyDataset, column: str, values: list[str], wanted: str) -> AnyDataset | None:
    """The rows whose `column` means `wanted`, if there are any. Where only held-out rows are marked, the rest train."""
    unmarked = is_training(wanted) and "" in values and all(is_held_out(value) for value in values if value)
    if not isinstance(dataset, Dataset):
        kept = dataset.filter(partial(_means, wanted, unmarked), input_columns=column)
        return None if next(iter(kept), None) is None else kept
    chosen = {""} if unmarked else set(matching(values, wanted))
    if not chosen or chosen == set(values):
        return dataset if chosen else None
    cells = column_values(dataset, column)
    return dataset.select([index for index, cell in enumerate(cells) if _text(cell) in chosen], keep_in_memory=True)


def _means(wanted: str, unmarked: bool, cell: Any) -> bool:
    return bool(matching([_text(cell)], wanted)) if _text(cell) else unmarked
