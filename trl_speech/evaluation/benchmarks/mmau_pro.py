"""MMAU-Pro's instruction-following rows, as the nearest of IFEval's constraints."""

import re
from collections.abc import Mapping
from typing import Any

from .loading import Row

Constraint = tuple[str, dict[str, Any]]

# What is counted: the constraint, and its names for the count and the relation.
_COUNTED = {
    "Number Words": ("length_constraints:number_words", "num_words", "relation"),
    "Number Sentences": ("length_constraints:number_sentences", "num_sentences", "relation"),
    "All-capital Words": ("change_case:capital_word_frequency", "capital_frequency", "capital_relation"),
    "Keyword Frequency": ("keywords:frequency", "frequency", "relation"),
}
# The rest: the constraint, and for each of its arguments the row's name for it.
_NAMED: dict[str, tuple[str, dict[str, str]]] = {
    "Include Keywords": ("keywords:existence", {"keywords": "keywords"}),
    "Forbidden Words": ("keywords:forbidden_words", {"forbidden_words": "forbidden_words"}),
    "Number Paragraphs": ("length_constraints:number_paragraphs", {"num_paragraphs": "N"}),
    "Postscript": ("detectable_content:postscript", {"postscript_marker": "postscript_marker"}),
    "Number Placeholder": ("detectable_content:number_placeholders", {"num_placeholders": "N"}),
    "Number Bullets": ("detectable_format:number_bullet_lists", {"num_bullets": "N"}),
    "Title": ("detectable_format:title", {}),
    "Minimum Number Highlighted Section": ("detectable_format:number_highlighted_sections", {"num_highlights": "N"}),
    "Multiple Sections": (
        "detectable_format:multiple_sections",
        {"section_spliter": "section_splitter", "num_sections": "N"},
    ),
    "Repeat Prompt": ("combination:repeat_prompt", {"prompt_to_repeat": "prompt_transcription"}),
    "Start Checker": ("combination:repeat_prompt", {"prompt_to_repeat": "start_phrase"}),
    "End Checker": ("startend:end_checker", {"end_phrase": "end_phrase"}),
    "Two Responses": ("combination:two_responses", {}),
    "All Uppercase": ("change_case:english_capital", {}),
    "All Lowercase": ("change_case:english_lowercase", {}),
    "Quotation": ("startend:quotation", {}),
    "No Commas": ("punctuation:no_comma", {}),
}


def instruction_columns(row: Row) -> dict[str, Any]:
    """`instruction_id_list` and `kwargs`, for the row's `task_identifier`."""
    task, given = row["task_identifier"], {**row, **(row["kwargs"] or {})}
    kind, _, bound = re.sub(r"\)$", "", task).partition(" (")
    if kind in _COUNTED:
        constraints = _counted(kind, bound, given)
    elif task in _NAMED:
        name, sources = _NAMED[task]
        arguments = {ours: given[theirs] for ours, theirs in sources.items()}
        lists = {key: text.split(", ") for key, text in arguments.items() if key.endswith("words")}
        constraints = [(name, arguments | lists)]
    else:
        raise ValueError(f"its task_identifier {task!r} is unknown")
    return {"instruction_id_list": [name for name, _ in constraints], "kwargs": [each for _, each in constraints]}


def _counted(kind: str, bound: str, given: Mapping[str, Any]) -> list[Constraint]:
    """IFEval has only "at least" and "less than". With no `bound`, the count is exact."""
    name, count, relation = _COUNTED[kind]
    least, most = (given["N1"], given["N2"]) if bound == "range" else (given["N"], given["N"])
    limits = {"at least": least} if bound != "at most" else {}
    limits |= {"less than": most + 1} if bound != "at least" else {}
    return [(name, {count: limit, relation: how, "keyword": given.get("keyword")}) for how, limit in limits.items()]
