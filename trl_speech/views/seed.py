"""Seed data from a teacher model: instructions from topics, and replies for the rows that lack one."""

import json
import logging
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from datasets import Dataset

from ..data.rows import label_row
from ..data.standard import standardise
from ..data.tables import from_columns, from_rows, with_columns
from ..judge import JudgeLike, Judgement, as_judge
from .source import as_text_conversation

logger = logging.getLogger(__name__)

_PER_REQUEST = 10
_IDLE_ROUNDS = 3
_FORMS = (
    "factual questions",
    "requests for advice",
    "requests to explain something",
    "small creative tasks",
    "problems that take a few steps of reasoning",
    "requests to compare or to choose",
    "requests for a plan or a list",
    "tasks with a rule about the reply's length or form",
)
_REQUEST = """Write {count} different things that a person might say to a voice assistant about this topic: {topic}

Favour {forms}. Vary the wording, the length and the difficulty. Each must stand alone, take under 40 words, and hold \
nothing that cannot be spoken, such as code, links or tables. Write them in the language whose code is "{language}".
{taken}
Reply with a JSON list of strings and nothing else."""


def write_instructions(
    topics: Sequence[str], teacher: JudgeLike, *, per_topic: int = 10, language: str = "en", seed: int = 0
) -> Dataset:
    """Have `teacher` write `per_topic` distinct spoken instructions on each topic.

    Returns rows of `transcript` and `topic`. Raises if the teacher stops finding new ones before there are enough.
    """
    if isinstance(topics, str) or not topics or per_topic < 1:
        raise ValueError("Give a list of topics, and a `per_topic` of at least 1.")
    judge, rng = as_judge(teacher), random.Random(seed)
    written: dict[str, list[str]] = {topic: [] for topic in topics}
    idle = dict.fromkeys(written, 0)
    seen: set[str] = set()
    while short := [topic for topic in written if len(written[topic]) < per_topic]:
        requests = [_request(topic, written[topic], per_topic, language, rng) for topic in short]
        seeds = [rng.getrandbits(31) for _ in short]
        replies = judge.ask(requests, max_tokens=1024, temperature=1.0, seed=seeds, parse=_parse_list)
        for topic, reply in zip(short, replies, strict=True):
            idle[topic] += 1
            for text in [] if reply.error else reply.value:
                key = re.sub(r"\W", "", text.casefold())
                if key and key not in seen and len(written[topic]) < per_topic:
                    seen.add(key)
                    written[topic].append(text.strip())
                    idle[topic] = 0
            if idle[topic] >= _IDLE_ROUNDS:
                raise ValueError(
                    f"The teacher wrote only {len(written[topic])} of {per_topic} instructions on {topic!r}: "
                    f"{reply.error or 'it keeps repeating itself. Ask for fewer, or give more topics'}."
                )
    return Dataset.from_list([{"transcript": text, "topic": topic} for topic in written for text in written[topic]])


def fill_references(
    dataset: Dataset | Iterable[Mapping[str, Any]],
    teacher: JudgeLike,
    *,
    text_column: str | None = None,
    max_tokens: int = 1024,
    strict: bool = False,
) -> Dataset:
    """Give each row that has no reply a `reference`: the teacher's answer to the instruction as text.

    A reply that failed or was cut off would be a bad target, so its row keeps an empty `reference`, with a warning.
    With `strict`, a failed request raises instead, so that a rerun over the teacher's cache asks only for those.
    A refusal never raises, since it would only be repeated.
    Rows with a `cue` are left too, since a teacher that only reads cannot respond to the voice.
    """
    judge = as_judge(teacher)
    dataset = standardise(dataset if isinstance(dataset, Dataset) else from_rows(list(dataset)))
    references, requests = [], {}
    for index, row in enumerate(dataset):
        references.append(row.get("reference") or None)
        answered = any(turn["role"] == "assistant" for turn in (row.get("messages") or [])[-1:])
        if not (references[-1] or row.get("completion") or answered or row.get("cue")):
            requests[index] = as_text_conversation(row, label_row(row, index), text_column)
    replies = judge.ask(list(requests.values()), max_tokens=max_tokens)
    failures = []
    for index, reply in zip(requests, replies, strict=True):
        if strict and reply.error and not reply.refused:
            raise ValueError(f"The teacher failed on {label_row(dataset[index], index)}: {reply.error}. Run it again.")
        if reply.error or reply.truncated or not (text := reply.answer):
            failures.append(f"{label_row(dataset[index], index)}: {reply.error or 'the reply is empty or cut off'}")
        else:
            references[index] = text
    if failures and len(failures) == len(requests):
        raise ValueError(f"The teacher answered none of {len(requests)} rows. {failures[0]}")
    if failures:
        logger.warning(
            "%d of %d rows got no reference, so `sft` cannot use them: `require_reply` leaves them out of a build. "
            "The first: %s",
            len(failures),
            len(requests),
            failures[0],
        )
    return with_columns(dataset, from_columns({"reference": references}))


def _request(topic: str, written: list[str], per_topic: int, language: str, rng: random.Random) -> str:
    examples = rng.sample(written, min(len(written), 20))
    return _REQUEST.format(
        count=min(_PER_REQUEST, per_topic - len(written)),
        topic=json.dumps(topic, ensure_ascii=False),
        forms=", ".join(rng.sample(_FORMS, 3)),
        language=language,
        taken=f"Make them unlike these: {json.dumps(examples, ensure_ascii=False)}\n" if examples else "",
    )


def _parse_list(reply: Judgement) -> list[str]:
    text = reply.answer
    items = json.loads(text[text.find("[") : text.rfind("]") + 1])
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("expected a JSON list of strings")
    return items
