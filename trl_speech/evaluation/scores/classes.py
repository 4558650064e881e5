"""Multiple choice as classification. A class is a choice's text, so the choices may come in any order."""

from collections import Counter
from collections.abc import Sequence
from statistics import harmonic_mean

import numpy as np
from scipy.sparse import csr_array

from ..records import Record
from .statistics import Pooled

NO_ANSWER = "(no answer)"
_FEW_CLASSES, _ROWS_A_CLASS = 50, 5


def _classified(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if "wanted" in record.marks]


def macro_f1(records: Sequence[Record]) -> Pooled | None:
    """The mean F1 of the classes that were wanted or picked. A reply that picks nothing only misses its class."""
    if not (records := _classified(records)):
        return None
    rows, owners = np.unique([record.row for record in records], return_inverse=True)
    classes: dict[str, int] = {}
    cells = [
        (classes.setdefault(name, len(classes)), owner, record.marks["wanted"] == record.marks["picked"])
        for record, owner in zip(records, owners, strict=True)
        for name in (record.marks["wanted"], record.marks["picked"])
        if name is not None
    ]
    if len(classes) > max(_FEW_CLASSES, len(rows) // _ROWS_A_CLASS):
        return None  # each question has choices of its own, and they are no classes
    # F1 is 2 TP / (2 TP + FP + FN): each reply counts once for the class it should have and once for the one it has.
    named, owned, right = (np.array(column) for column in zip(*cells, strict=True))
    hits, counts = (
        csr_array((values.astype(float), (named, owned)), shape=(len(classes), len(rows)))
        for values in (right, np.ones(len(cells)))
    )

    def compute(weights: np.ndarray) -> np.ndarray:
        return (hits @ weights[rows] / (counts @ weights[rows])).mean(axis=0)

    # A rare class weighs as much as a common one, so each of its instructions can move the mean further.
    sizes = Counter(wanted for wanted, _ in {(record.marks["wanted"], record.row) for record in records})
    support = min(len(rows), len(sizes) * harmonic_mean([*sizes.values()]))
    return Pooled(compute, rows, hits.sum(axis=0) / counts.sum(axis=0), support=support)


def confusion_matrix(records: Sequence[Record]) -> dict[str, dict[str, int]]:
    """For each right choice, how often each choice was picked. Pairs that never occur are left out."""
    plain = _classified([record for record in records if not record.scaffold])
    matrix: dict[str, dict[str, int]] = {}
    pairs = Counter((r.marks["wanted"], NO_ANSWER if r.marks["picked"] is None else r.marks["picked"]) for r in plain)
    for (wanted, picked), count in sorted(pairs.items()):
        matrix.setdefault(wanted, {})[picked] = count
    return matrix
