"""A clip, a question and an answer under other names: NeMo, Alpaca, ms-swift's older rows, verl and R1-AQA."""

import re
from collections.abc import Mapping
from string import ascii_lowercase
from typing import Any

from ..columns import CLIP_COLUMNS, SUFFIXES_IN_TEXT, clips_in, filled
from .conversations import take_tagged_paths

_AUDIO_PATHS = ("audio_filepath", "audio_path", "audio_file", "audio_url", "wav_path", "audio_paths")
_ANY_PATHS = ("wav", "path", "file", "filename", "filepath", "file_path", "audio_id")
_QUESTIONS = ("query", "question", "instruction", "problem", "question_text")
_SOLUTIONS = ("answer", "answers", "ground_truth", "correct_answer", "answer_gt", "reward_model")
_REPLIES = ("response", "output")
_LETTERED = [
    [f"{prefix}{letter}" for letter in ascii_lowercase[:10]]
    for prefix in ("choice_", "option_", "choice", "option", "")
]

PATH_COLUMNS = (*_AUDIO_PATHS, *_ANY_PATHS, "audios")
AVQA_COLUMNS = ("multi_choice",)
QUESTION_COLUMNS = (*_QUESTIONS, "input", "context")
ANSWER_COLUMNS = (*_SOLUTIONS, *_REPLIES)
OPTION_COLUMNS = ("options", *(column for columns in _LETTERED for column in columns))

_IDENTIFIER = re.compile(r"[A-Za-z_-]*\d[\w-]*", re.ASCII)  # such as q17: it names a question, and asks nothing


def read_path(row: dict[str, Any]) -> None:
    """The clip, from a column such as `audio_filepath`, or from verl's `[{"audio": path}]`."""
    if isinstance(row.get("audios"), list):
        row["audios"] = [_unwrapped(clip) for clip in row["audios"]]
    column = filled(row, *_AUDIO_PATHS) or next((name for name in _ANY_PATHS if _is_recording(row.get(name))), None)
    if column and not filled(row, *CLIP_COLUMNS) and not clips_in(row):
        row["audios" if isinstance(row[column], list) else "audio"] = row[column]


def read_avqa(row: dict[str, Any]) -> None:
    """R1-AQA's rows, whose `answer` counts `multi_choice` from 0."""
    choices, answer = row.get("multi_choice"), row.get("answer")
    if not isinstance(choices, list) or filled(row, "choices"):
        return
    row["choices"] = choices
    if type(answer) is int and not filled(row, "solution"):
        if not 0 <= answer < len(choices):
            raise ValueError(f"`answer` is {answer}, but it must count the {len(choices)} of `multi_choice` from 0.")
        row["solution"] = choices[answer]
    if isinstance(row.get("question_text"), str) and not filled(row, "prompt", "messages"):
        # The questions were written about videos, and the model has only their sound.
        row["prompt"] = re.sub(r"\bvideo", "audio", row["question_text"])


def read_question(row: dict[str, Any]) -> None:
    """The prompt, from the question and Alpaca's `input`, or from NeMo's `context`."""
    if filled(row, "prompt", "messages"):
        return
    texts = [row[name].strip() for name in _QUESTIONS if _is_question(row.get(name))][:1]
    if _is_question(row.get("input")) or (texts and _is_text(row.get("input"))):
        texts.append(row["input"].strip())
    if not texts and "audio_filepath" in row and _is_text(row.get("context")):
        texts.append(row["context"])
    question = "\n".join(texts)
    if question and question != str(row.get("transcript")).strip():  # a spoken question is not also shown
        row["prompt"] = take_tagged_paths(question, row)
        _read_reply(row)


def read_answer(row: dict[str, Any]) -> None:
    """`solution`, from an answer, and `reference`, from a response."""
    if not filled(row, "solution"):
        answers = (_answer(row[column]) for column in _SOLUTIONS if filled(row, column))
        if (answer := next((answer for answer in answers if answer not in (None, "")), None)) is not None:
            row["solution"] = answer
    # Beside our own columns, a `response` may as well be some model's saved reply.
    if not filled(row, "solution", "instruction_id_list") and filled(row, *CLIP_COLUMNS):
        _read_reply(row)


def read_options(row: dict[str, Any]) -> None:
    """`choices`, from a list of `options` or from a column for each letter."""
    if filled(row, "choices") or not filled(row, "solution"):
        return
    options = row.get("options")
    if isinstance(options, Mapping) and "".join(options).lower() == ascii_lowercase[: len(options)]:
        options = [option for option in options.values() if option is not None]
    for columns in [] if isinstance(options, list) else _LETTERED:
        if filled(row, columns[0]) and filled(row, columns[1]):
            last = max(index for index, column in enumerate(columns) if filled(row, column))
            options = ["" if row.get(column) is None else str(row[column]) for column in columns[: last + 1]]
            break
    if isinstance(options, list) and len(options) > 1:
        row["choices"] = options


def _read_reply(row: dict[str, Any]) -> None:
    column = filled(row, *_REPLIES)
    answered = isinstance(row.get("messages"), list) and any(
        isinstance(turn, Mapping) and turn.get("role") == "assistant" for turn in row["messages"][-1:]
    )
    if column and not answered and not filled(row, "reference", "completion"):
        reply = row[column][0] if isinstance(row[column], list) else row[column]  # ms-swift takes the first, too
        if isinstance(reply, str | int | float):
            row["reference"] = str(reply)


def _answer(value: Any) -> Any:
    """The answer itself, out of verl's `ground_truth` and `target`, or SQuAD's `text`."""
    if isinstance(value, Mapping):
        key = filled(value, "ground_truth", "target", "answer", "text")
        return _answer(value[key]) if key else None
    return [_answer(item) for item in value] if isinstance(value, list) else value


def _unwrapped(clip: Any) -> Any:
    key = filled(clip, "audio", "audio_url") if isinstance(clip, Mapping) else None
    return clip[key] if key else clip


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not _is_recording(value)


def _is_question(value: Any) -> bool:
    return _is_text(value) and not _IDENTIFIER.fullmatch(value)


def _is_recording(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(SUFFIXES_IN_TEXT)
