"""The settings of a build. `synthesize_views` takes them as keywords, and `trl-speech views` as flags."""

from dataclasses import dataclass

from ..acoustics import EFFECTS, parse_effects, spare_cue
from ..options import option
from .disfluency import KINDS, draw_disfluency


@dataclass(frozen=True)
class ViewSettings:
    """Everything here decides the result, so a build resumes only under the same settings."""

    num_views: int = option(4, "Views of each row, recordings included. The first is clean.")
    seed: int = option(0, "Fixes every draw.")
    split: str = option("train", "The manifest is written as <split>.jsonl.")
    test_share: float | None = option(
        None, "Write about this share of the instructions to test.jsonl, such as 0.1. The source's own test rows win."
    )
    require_reply: bool | None = option(
        None, "Leave out the rows that have no reply for `sft` to learn. --fill_references and --topics imply it."
    )
    text_column: str | None = option(None, "The column to speak. By default transcript, prompt, messages or text.")
    language: str | None = option(None, "A code such as en, zh or de. By default, told from the script and voices.")
    conditions: list[str] | None = option(
        None, "One view for each, such as: clean noise disfluent+room. It replaces num_views and the random choice."
    )
    effects: list[str] | None = option(None, f"The acoustic changes allowed. By default all: {' '.join(EFFECTS)}.")
    cue_carrier: str | None = option(None, "voice or background: what carries a row's cue. By default spare both.")
    disfluent_share: float = option(0.5, "The chance that a synthetic view other than the clean one is disfluent.")
    disfluency_rate: float = option(0.15, "Disfluencies a word in such a view.")
    disfluency_kinds: list[str] | None = option(None, f"By default all: {' '.join(KINDS)}.")
    max_seconds: float = option(30.0, "No view is longer. Qwen2-Audio hears 30 s.")
    check: bool = option(True, "Transcribe each new view, and redraw those that lost the words.")
    check_model: str = option("openai/whisper-large-v3-turbo", "The Whisper checkpoint for the check.")
    max_word_error_rate: float = option(0.1, "The most that a kept view may have.")
    max_attempts: int = option(4, "Draws of a view before it is dropped.")

    def __post_init__(self) -> None:
        if min(self.num_views, self.max_attempts) < 1 or self.max_seconds <= 0:
            raise ValueError("`num_views`, `max_attempts` and `max_seconds` must be positive.")
        if self.test_share is not None and not (0 < self.test_share < 1 and self.split == "train"):
            raise ValueError("`test_share` must be between 0 and 1. It makes both splits, so leave `split` out.")
        for name in ("disfluent_share", "disfluency_rate", "max_word_error_rate"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"`{name}` must be between 0 and 1; got {getattr(self, name)}.")
        if isinstance(self.conditions, str) or set(self.effects or ()) - set(EFFECTS):
            raise ValueError(f"`conditions` must be a list, and `effects` a list of some of {', '.join(EFFECTS)}.")
        for condition in self.conditions or ():
            if barred := set(parse_condition(condition)[1]) - set(self.allowed_effects(cue=None)):
                raise ValueError(f"The condition {condition!r} needs {sorted(barred)}, which `effects` leaves out.")
        self.allowed_effects(cue="any")  # these two refuse a bad `cue_carrier` or kind before any work is done
        draw_disfluency("", kinds=self.disfluency_kinds or KINDS)

    def allowed_effects(self, cue: str | None) -> tuple[str, ...]:
        """Control rows are treated like cued ones, or the effects themselves would tell the model which is which."""
        effects = EFFECTS if self.effects is None else tuple(self.effects)
        return effects if cue is None else spare_cue(effects, self.cue_carrier)


def parse_condition(condition: str) -> tuple[bool, tuple[str, ...]]:
    """Whether a name such as `disfluent+room` asks for disfluency, and its acoustic effects."""
    names = [name.strip() for name in condition.split("+")]
    acoustic = [name for name in names if name not in ("clean", "disfluent")]
    return "disfluent" in names, parse_effects("+".join(acoustic)) if acoustic else ()
