"""What matters most on a dataset: the scores that get a card, and the sentences that sum them up."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from ...answers.checks import transcript_gist
from ...answers.replies import extract_answer
from ...rewards.invariance import Gist, gist_similarity
from ..records import grouped
from ..scores.metrics import WITH_SCAFFOLD
from .comparison import Change, Comparison, Entry, Standing
from .display import BUILT_IN_SCORES, Display, counted, display_of, listed

_OF_THE_TASK = (
    *("accuracy", "worst_view_accuracy", "wer", "worst_view_wer", "awareness", "false_alarms", "lc_win_rate", "bleu"),
    *("comet", "ifeval_prompt_strict", "mean_rating", "quality", "judged_accuracy", "refusal_rate"),
)
_WITHOUT_LABELS = ("clean_agreement", "scaffold_agreement", "worst_view_agreement", "chance_agreement")
_IF_THERE_IS_ROOM = ("awareness_gap", "cer", "macro_f1", "consistency", "reference_f1")
_FEWEST_CARDS, _MOST_CARDS = 3, 8


def headlines(comparison: Comparison) -> list[str]:
    """The scores that get a card. With no labels, the agreements are all that there is to go by."""
    has = [name for name in comparison.score_names if "/" not in name and not name.endswith(WITH_SCAFFOLD)]
    chosen = [name for name in _OF_THE_TASK if name in has] or [name for name in _WITHOUT_LABELS if name in has]
    chosen += [name for name in has if name not in BUILT_IN_SCORES]
    chosen += [name for name in _IF_THERE_IS_ROOM if name in has][: max(0, _FEWEST_CARDS - len(chosen))]
    return chosen[:_MOST_CARDS] or has[:1]


def _against_the_first(standing: Standing) -> Change | None:
    return next((change for change in standing.changes if change.role == "first"), None)


def _if_all_noise(changes: Sequence[Change], sentence: str) -> str:
    return f" {sentence}" if changes and not any(change.direction for change in changes) else ""


def _overall(standings: Sequence[Standing], style: Display) -> str:
    scores = {each.entry: each.score for each in standings if each.score}
    leaders = [each for each in standings if each.leads]
    if len(scores) == 1:
        ((entry, score),) = scores.items()
        count = counted(score.n, "instruction")
        return f"{entry.name} has {style.figure(score)} on {count} (95% interval: {style.interval(score)})."
    changes = [change for each in standings for change in each.changes]
    if not leaders:
        figures = listed([f"{entry.name} has {style.figure(score)}" for entry, score in scores.items()])
        return f"{figures}.{_if_all_noise(changes, 'No change is beyond noise.')}"
    names = listed([each.entry.name for each in leaders])
    lead = f"{names} {'leads' if len(leaders) == 1 else 'lead'} with {style.figure(scores[leaders[0].entry])}"
    if change := _against_the_first(leaders[0]):
        return (
            f"{lead}, against {style.figure(scores[change.against])} for {change.against.name}. That change of "
            f"{style.amount(change.score.value, '+')} is {'beyond' if change.direction else 'within'} noise."
        )
    return f"{lead}.{_if_all_noise(changes, 'That lead is within noise.')}"


def _beyond_noise(standings: Sequence[Standing], style: Display, kind: str, roles: Sequence[str]) -> Iterator[str]:
    """A sentence for each run that others differ from in this way."""
    found = [(each.entry, c) for each in standings for c in each.changes if c.kind == kind and c.role in roles]
    for rival, pairs in grouped(found, lambda pair: pair[1].against).items():
        who = listed([entry.name for entry, _ in pairs]) if len(pairs) <= 2 else f"{len(pairs)} runs"
        sizes = sorted(abs(change.score.value) for _, change in pairs)
        by = style.amount(sizes[-1]) if len(pairs) == 1 else f"{style.number(sizes[0])} to {style.amount(sizes[-1])}"
        yield f"{who} {'is' if len(pairs) == 1 else 'are'} {kind} than {rival.name} by {by}, beyond noise."


def _kept_on_clean(first: Entry, other: Entry) -> str:
    """A model can agree with itself and yet have forgotten what it used to say, which no score of one run shows."""

    def gists(entry: Entry) -> Iterator[Gist]:
        answers = (extract_answer(r.reply or "") for r in entry.result.records if not (r.view or r.scaffold))
        return (transcript_gist(answer, answer) for answer in answers)

    kept = fmean(map(gist_similarity, gists(first), gists(other)))
    return f"On the undisturbed recordings, the replies of {other.name} agree {kept:.1%} with those of {first.name}."


def findings(comparison: Comparison) -> list[tuple[str, str]]:
    """(topic, sentences) for the leading score, and for each other card on which a run has changed beyond noise."""
    found, first = [], comparison.entries[0]
    for place, (name, standings) in enumerate(comparison.standings(headlines(comparison)).items()):
        style = display_of(name)
        said = list(_beyond_noise(standings, style, "better", ["first"])) if place else [_overall(standings, style)]
        said += _beyond_noise(standings, style, "worse", ["first"] if place else ["first", "leader"])
        if name not in BUILT_IN_SCORES:
            for kind in ("higher", "lower"):
                said += _beyond_noise(standings, style, kind, ["first", "previous"])
        if name == "chance_agreement" and (rose := list(_beyond_noise(standings, style, "higher", ["first"]))):
            said += [*rose, "Replies to different recordings have grown more alike, which raises agreement by itself."]
        if name == "clean_agreement":
            said += [_kept_on_clean(first, each.entry) for each in standings[1:] if each.leads][:1]
        if len(standings) == 1 and (only := standings[0]).views and only.score:
            said.append(f"It is {style.figure(only.score)}, in {listed(only.views)}.")
        if said:
            found.append(("Robustness, by agreement with clean" if name == "clean_agreement" else style.title, said))
    return [(topic, " ".join(said)) for topic, said in found]
