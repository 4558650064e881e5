"""What a model without labels can be measured by: whether it says what it says when it hears or is told more."""

from collections.abc import Mapping

import numpy as np

from ...rewards.invariance import Gist, gist_similarity
from ..records import Key


def agreement_marks(gists: Mapping[Key, Gist]) -> dict[Key, dict[str, float]]:
    """Each plain reply's similarity to its row's first view, to another row's, and to its scaffolded twin."""
    rows = np.random.default_rng(0).permutation(sorted({key.row for key in gists})).tolist()
    strangers = dict(zip(rows, rows[1:] + rows[:1], strict=True))

    def marks(key: Key) -> dict[str, float]:
        others = {"scaffold_agreement": Key(key.row, key.view, True)}
        if key.view:
            others["clean_agreement"] = Key(key.row, 0, False)
        if key.view and strangers[key.row] != key.row:
            others["chance_agreement"] = Key(strangers[key.row], 0, False)
        return {name: gist_similarity(gists[key], gists[other]) for name, other in others.items() if other in gists}

    return {key: marks(key) for key in gists if not key.scaffold}
