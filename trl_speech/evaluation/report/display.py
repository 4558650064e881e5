"""How each score is named and printed, in the terminal and in the report."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..results import Evaluation
from ..scores.intervals import Score
from ..scores.metrics import EDITS, WITH_SCAFFOLD


@dataclass(frozen=True)
class Display:
    """A score is printed as `value * scale` with `digits` decimals. Plots run from 0 to `top`."""

    title: str
    meaning: str
    scale: float = 100
    digits: int = 1
    unit: str = "%"
    top: float = 1
    better: int = 1  # 1 if higher is better, -1 if lower is, 0 if neither

    def number(self, value: float, sign: str = "", more_digits: int = 0) -> str:
        shown = round(value * self.scale, digits := self.digits + more_digits)
        return f"{shown:{sign if shown else ''}z.{digits}f}".replace("-", "−")

    def figure(self, score: Score) -> str:
        return self.number(score.value) + self.unit

    def amount(self, change: float, sign: str = "") -> str:
        return self.number(change, sign) + (" points" if self.unit == "%" else self.unit)

    def interval(self, score: Score, sign: str = "") -> str:
        """It gets more digits where rounding would make its ends meet, or hide that a change leaves out zero."""
        nearest = max(score.low, -score.high) if sign else 0
        for more in range(5):
            low, high = self.number(score.low, sign, more), self.number(score.high, sign, more)
            if (low != high or score.low == score.high) and (nearest <= 0 or float(self.number(nearest, "", more))):
                break
        return f"{low} to {high}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 8) -> str:
    """The names as a sentence lists them."""
    *others, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(others)} and {last}" if others else last


def _rating(title: str, meaning: str) -> Display:
    return Display(title, f"{meaning}, 1 to 5", scale=1, digits=2, unit="", top=5)


def _error_rate(name: str, title: str, units: str) -> dict[str, Display]:
    parts = {
        f"{name}_{kind}": Display(f"{title}, {kind}", f"Per 100 {units} of the reference", better=-1) for kind in EDITS
    }
    return {name: Display(title, f"Errors per 100 {units} of the reference", better=-1), **parts}


_DISPLAYS = {
    "accuracy": Display("Accuracy", "Right answers, over all views"),
    "worst_view_accuracy": Display("Accuracy, worst view", "Right answers in the hardest view"),
    "all_views_accuracy": Display("Right in every view", "Instructions with no wrong view"),
    "macro_f1": Display("Macro-F1", "Mean F1 of the choices, however rare"),
    "exact_match": Display("Exact match", "Replies that are only the answer"),
    "f1": Display("Token F1", "Word overlap with the accepted answer"),
    "reference_f1": Display("Overlap with reference", "Token F1 with an open row's reference; blind to meaning"),
    **_error_rate("wer", "WER", "words"),
    "worst_view_wer": Display("WER, worst view", "Word errors on the hardest view", better=-1),
    **_error_rate("cer", "CER", "characters"),
    "consistency": Display("Consistency", "Agreement between views"),
    "chance_consistency": Display("Chance consistency", "Agreement between different instructions", better=0),
    "clean_agreement": Display("Agrees with clean", "Disturbed views that get the clean view's reply"),
    "worst_view_agreement": Display("Agrees with clean, worst view", "The same, in the hardest view"),
    "chance_agreement": Display("Chance agreement", "The same across instructions; should stay low", better=0),
    "scaffold_agreement": Display("Agrees with scaffolded", "Plain replies that match those under the scaffold"),
    "ifeval_prompt_strict": Display("IFEval prompt, strict", "Replies that meet every constraint"),
    "ifeval_instruction_strict": Display("IFEval instruction, strict", "Constraints met"),
    "ifeval_prompt_loose": Display("IFEval prompt, loose", "Replies that meet every constraint, loosely read"),
    "ifeval_instruction_loose": Display("IFEval instruction, loose", "Constraints met, loosely read"),
    "bleu": Display("BLEU", "Corpus BLEU, by sacrebleu", scale=1, unit="", top=100),
    "comet": Display("COMET", "Mean COMET score", scale=1, digits=3, unit=""),
    "win_rate": Display("Win rate", "Judged better than the baseline"),
    "lc_win_rate": Display("LC win rate", "At equal length; approximates AlpacaEval's"),
    "awareness": Display("Awareness", "Replies that act on the cue, also called SAR"),
    "awareness_without_skip": Display("Awareness without SKIP", "The same, leaving out broken and off-topic replies"),
    "awareness_gap": Display("Perception–behaviour gap", "Awareness that the scaffold adds", better=-1),
    "false_alarms": Display("False alarms", "Needless caution where there is no cue", better=-1),
    "mean_rating": _rating("Mean rating", "EchoMind's four ratings"),
    "context_fit": _rating("Context fit", "Fit with the topic and the request"),
    "naturalness": _rating("Naturalness", "Whether a person would say it"),
    "colloquialism": _rating("Colloquialism", "How spoken the wording is"),
    "cue_use": _rating("Use of the cue", "How well the reply uses the cue"),
    "quality": _rating("Quality", "A judge's rating"),
    "judged_accuracy": Display("Judged accuracy", "Replies that a judge finds to match the reference"),
    "logic_relevance": _rating("Relevance", "Whether the reasoning bears on the question"),
    "coherence": _rating("Coherence", "Whether the reasoning holds together"),
    "refusal_rate": Display("Refusal rate", "Requests that were declined"),
    "latency": Display("Latency", "Wait for a reply's batch", scale=1, digits=2, unit=" s", better=0),
    "throughput": Display("Throughput", "Replies a second", scale=1, unit="/s", better=0),
}
BUILT_IN_SCORES = frozenset(_DISPLAYS)
PROBLEMS = {
    "failed": "failed (scored as wrong)",
    "unparsed": "gave no readable answer (scored as wrong)",
    "truncated": "hit the length limit",
    "unjudged": "got no verdict from the judge (left out of its scores)",
}


def display_of(name: str) -> Display:
    metric = name.partition("/")[0].removesuffix(WITH_SCAFFOLD)
    return _DISPLAYS.get(metric) or Display(metric, "The mean of your own metric", scale=1, digits=3, unit="", better=0)


def title_of(metric: str) -> str:
    return display_of(metric).title + (", with scaffold" if metric.endswith(WITH_SCAFFOLD) else "")


def part_title(label: str) -> str:
    """The name of a view, a cue or a group. A view that its dataset gave no name goes by its number."""
    return re.sub(r"^view_(\d+)$", r"view \1", label)


def is_aside(metric: str) -> bool:
    """The scaffold is about cues, so what it does to the other scores is kept out of the main tables."""
    about_cues = metric.startswith(("awareness", "false_alarms", "cue_use", "mean_rating"))
    return metric.endswith(WITH_SCAFFOLD) and not about_cues


def in_order(names: Iterable[str]) -> list[str]:
    """Distinct names, each metric followed by its parts and then by its twin under the scaffold."""
    names = list(names)
    order = list(dict.fromkeys([*_DISPLAYS, *(name.partition("/")[0].removesuffix(WITH_SCAFFOLD) for name in names)]))

    def place(name: str) -> tuple[int, bool, bool]:
        metric = name.partition("/")[0]
        return order.index(metric.removesuffix(WITH_SCAFFOLD)), metric.endswith(WITH_SCAFFOLD), "/" in name

    return sorted(dict.fromkeys(names), key=place)


def main_parts(runs: Iterable[Evaluation]) -> list[tuple[str, str]]:
    """The (split, metric) pairs worth showing at a glance: the task's own scores, or else the agreements."""
    has = {(parts[1], parts[0]) for run in runs for name in run if len(parts := name.split("/", 2)) == 3}
    answers = [
        "accuracy",
        "wer",
        "ifeval_prompt_strict",
        "bleu",
        "win_rate",
        "judged_accuracy",
        "quality",
        "refusal_rate",
    ]
    cues = ["awareness", "cue_use"]
    agreements = ["clean_agreement", "scaffold_agreement"]
    wanted = {"view": answers, "cue": cues, "group": answers + cues}
    unlabelled = {
        "view": agreements if ("view", "clean_agreement") in has else ["consistency"],
        "cue": ["scaffold_agreement"],
        "group": agreements,
    }

    def present(metrics: Mapping[str, list[str]]) -> list[tuple[str, str]]:
        return [(split, metric) for split, names in metrics.items() for metric in names if (split, metric) in has]

    return present(wanted) or present(unlabelled)
