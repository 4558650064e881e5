"""One answer against its row, whatever the task."""

from dataclasses import dataclass
from statistics import fmean

from .choice import parse_choice
from .instruction import verdicts
from .mentions import Key
from .qa import read_answer
from .targets import Target
from .transcripts import Words, score_transcript, transcript_words
from .translation import score_bleu


@dataclass(frozen=True)
class Transcript:
    words: Words


Said = int | Key | Transcript | None


@dataclass(frozen=True)
class Checked:
    """What the row's rule makes of an answer.

    Args:
        score: From 0 to 1, or None for an open task.
        merit: Orders a row's answers from worse to better. It is `score`, except that wording does not count.
        gist: What the answer says, where a rule can tell: a choice's index, a short answer's keys or a transcript.
    """

    score: float | None
    merit: float = 0.0
    gist: Said = None


def transcript_gist(answer: str, reference: str) -> Transcript | None:
    """The answer's words, normalised as `reference` is."""
    words, _ = transcript_words(answer, reference)
    return Transcript(words) if words else None


def check_answer(
    answer: str, target: Target, request: str = "", loose: bool = False, bleu_tokenizer: str | None = None
) -> Checked:
    """`request` is the text of what was asked. `loose` is for IFEval's constraints."""
    match target.task:
        case "qa":
            reading = read_answer(answer, target.answers, request)
            return Checked(reading.score, reading.right, reading.gist or None)
        case "choice":
            pick = parse_choice(answer, target.choices, request)
            return Checked(float(pick in target.correct), pick in target.correct, pick)
        case "asr":
            score = score_transcript(answer, target.answers)
            return Checked(score, score, transcript_gist(answer, target.answers[0]))
        case "instruction":
            score = fmean(verdicts(answer, target.constraints, loose))
        case "translation":
            score = score_bleu(answer, target.answers, bleu_tokenizer)
        case _:
            return Checked(None)
    return Checked(score, score)
