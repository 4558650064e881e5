"""The baselines that sample first and train afterwards: Group-DPO and rejection-sampling fine-tuning."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm

from ..data.tables import undecoded
from ..engine import Reply, Responder
from ..engine.prompts import Prompt, PromptReader
from ..rewards.coverage import NO_REWARD_APPLIES
from .bridge.checks import BadRows, Findings, check_rows
from .bridge.completions import Completion, completions_of
from .bridge.examples import Example, reward_rows, spread_views
from .dry_run.batches import row_tokens
from .rewarding import Reward, hearing, is_rewarded


class NothingKeptError(ValueError):
    """No reply was good enough to make a row to train on."""


class Trial(Protocol):
    """A dry run, which has only a few of the batches sampled."""

    def choose(self, batches: list[list[int]], tokens: Sequence[float]) -> Iterable[list[int]]: ...

    def record(self, replies: list[Completion]) -> None: ...


@dataclass(frozen=True)
class Draws:
    """How replies are drawn for each row.

    Attributes:
        num_generations: replies for each row, spread over `num_views` of its views.
        batch_size: rows sampled together.
        skip_bad_rows: list the rows that cannot be used and go on, unless they pass 1% of all rows.
        trial: set by `dry_run_sampling`.
    """

    num_generations: int = 16
    num_views: int = 4
    max_completion_length: int = 512
    temperature: float = 1.0
    batch_size: int = 4
    seed: int = 42
    skip_bad_rows: bool = False
    trial: Trial | None = None


@dataclass(frozen=True)
class _Sample:
    view: int
    reply: Reply
    reward: float


def group_preferences(
    model: Any,
    dataset: Dataset,
    reward_funcs: Sequence[Reward],
    reward_weights: Sequence[float] | None = None,
    **draws: Any,
) -> Dataset:
    """Group-DPO's pairs: each row's best and worst reply across its views, for `SpeechDPOTrainer`.

    The rows gain `chosen`, `rejected` and `view_id`, the view that drew the worst reply. A row whose replies all
    score the same is left out. `model` is a path, a model or a `Responder`; `draws` are the fields of `Draws`.
    """
    pairs = []
    for index, samples in _scored(model, dataset, reward_funcs, reward_weights, None, Draws(**draws)):
        best = max((sample for sample in samples if not sample.reply.truncated), key=_reward, default=None)
        worst = min(samples, key=_reward, default=None)
        if best and worst and best.reward > worst.reward:
            pairs.append((index, {"chosen": best.reply.text, "rejected": worst.reply.text, "view_id": worst.view}))
    return _extend(dataset, pairs, "No row has a finished reply that scores above another")


def rejection_sample(
    model: Any,
    dataset: Dataset,
    reward_funcs: Sequence[Reward],
    reward_weights: Sequence[float] | None = None,
    *,
    threshold: float = 1.0,
    scaffold: str | None = "voice",
    **draws: Any,
) -> Dataset:
    """RFT's data: replies drawn under the scaffold that score `threshold` or more, for `SpeechSFTTrainer`.

    Each distinct reply that passed and finished gives one row, as its `reference`. SFT never shows the scaffold.
    """
    kept = []
    for index, samples in _scored(model, dataset, reward_funcs, reward_weights, scaffold, Draws(**draws)):
        passed = (s.reply.text for s in samples if s.reward >= threshold and s.reply.text and not s.reply.truncated)
        kept += [(index, {"reference": text}) for text in dict.fromkeys(passed)]
    return _extend(dataset, kept, f"No finished reply scored {threshold} or more")


def _scored(
    model: Any,
    dataset: Dataset,
    rewards: Sequence[Reward],
    weights: Sequence[float] | None,
    scaffold: str | None,
    draws: Draws,
) -> Iterator[tuple[int, list[_Sample]]]:
    if not isinstance(dataset, Dataset):
        raise TypeError("Sampling ahead of training needs a `Dataset`, not a stream.")
    responder = model if isinstance(model, Responder) else Responder(model)
    dataset, size, limit = undecoded(dataset), draws.num_generations, draws.max_completion_length
    bad_rows, trial = BadRows(draws.skip_bad_rows), draws.trial

    def check(example: Example, found: Findings) -> None:
        for view in range(example.row.num_views):
            responder.check(example.row.prompt(view, scaffold), limit)
        found.teaching += is_rewarded(example, rewards, draws.num_views)
        if trial:
            found.tokens[-1] = row_tokens(example, PromptReader(responder.family), draws.num_views)

    def read(example: Example) -> list[tuple[Example, int, Prompt]]:
        """The row's samples to draw. A bad row has none."""
        views = spread_views(example.row.num_views, draws.num_views, size, draws.seed, example.index)
        spoken = {view: example.row.prompt(view, scaffold) for view in set(views)}
        try:
            prompts = responder.read([spoken[view] for view in views], limit)
        except ValueError as error:
            bad_rows.add("train", {example.index: str(error)}, len(dataset))
            return []
        return [(example, view, prompt) for view, prompt in zip(views, prompts, strict=True)]

    found = check_rows(dataset, "train", check, bad_rows)
    if not found.teaching:
        raise ValueError(NO_REWARD_APPLIES)
    good = [index for index in range(len(dataset)) if index not in found.faults]
    batches = [good[start : start + draws.batch_size] for start in range(0, len(good), draws.batch_size)]
    torch.manual_seed(draws.seed)
    with _event_loop() as wait_for:
        for batch in trial.choose(batches, found.tokens) if trial else tqdm(batches, "Sampling", delay=2, unit="batch"):
            slots = [slot for index in batch for slot in read(Example(index, "train", dataset))]
            if not slots:
                continue
            examples, views, prompts = zip(*slots, strict=True)
            rows = reward_rows([(example, example.index, view) for example, view, _ in slots])
            replies = responder.sample(prompts, limit, draws.temperature)
            heard = [hearing(reward, prompts, responder.family.sampling_rate) for reward in rewards]
            values = _call_rewards(heard, rows, replies, wait_for)
            samples = list(map(_Sample, views, replies, _totals(values, weights or [1.0] * len(rewards))))
            if trial:
                trial.record(_completions(slots, replies, rewards, values))
            for first in range(0, len(slots), size):
                yield examples[first].index, [s for s in samples[first : first + size] if not np.isnan(s.reward)]


@contextmanager
def _event_loop() -> Iterator[Callable[[Coroutine], Any]]:
    """Runs coroutines on one loop in a thread of its own, since a notebook's thread already runs a loop."""
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        try:
            yield lambda coroutine: thread.submit(runner.run, coroutine).result()
        finally:
            thread.submit(runner.close)


def _call_rewards(
    rewards: Sequence[Reward],
    rows: list[dict[str, Any]],
    replies: list[Reply],
    wait_for: Callable[[Coroutine], Any],
) -> np.ndarray:
    """The (rewards, replies) values, with NaN where a reward gave None."""
    standard = isinstance(rows[0]["prompt"], str)
    arguments = {name: [row.get(name) for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
    arguments["prompts"] = [row["prompt"] for row in rows]
    arguments["completions"] = [r.text if standard else [{"role": "assistant", "content": r.text}] for r in replies]
    arguments["completion_ids"] = [reply.ids for reply in replies]
    results = [reward(**arguments) for reward in rewards]
    return np.array([wait_for(r) if inspect.iscoroutine(r) else r for r in results], dtype=float)


def _totals(values: np.ndarray, weights: Sequence[float]) -> list[float]:
    """The weighted sum, as in TRL: None counts as nothing, and a reply that no reward scores is NaN."""
    weighted = np.array([weight * row for weight, row in zip(weights, values, strict=True)])
    return np.where(np.isnan(values).all(0), np.nan, np.nansum(weighted, 0)).tolist()


def _completions(
    slots: Sequence[tuple[Example, int, Prompt]], replies: list[Reply], rewards: Sequence[Reward], values: np.ndarray
) -> list[Completion]:
    names = [getattr(reward, "__name__", type(reward).__name__) for reward in rewards]
    entries = zip(completions_of(slots, [reply.text for reply in replies]), values.T.tolist(), strict=True)
    return [replace(entry, rewards=dict(zip(names, own, strict=True))) for entry, own in entries]


def _reward(sample: _Sample) -> float:
    return sample.reward


def _extend(dataset: Dataset, rows: list[tuple[int, dict[str, Any]]], if_empty: str) -> Dataset:
    if not rows:
        raise NothingKeptError(f"{if_empty}, so there is nothing to train on. Check the rewards, or draw more replies.")
    names = list(rows[0][1])
    dataset = undecoded(dataset).select([index for index, _ in rows])
    dataset = dataset.remove_columns([name for name in names if name in dataset.column_names])
    for name in names:
        dataset = dataset.add_column(name, [columns[name] for _, columns in rows])
    return dataset
