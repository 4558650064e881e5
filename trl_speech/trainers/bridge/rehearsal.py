"""A dry run: a few of a run's own steps, taken by a copy of the trainer that changes no weight and saves nothing."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerControl

from ..dry_run.meter import Cost, Meter
from ..dry_run.results import DryRun
from ..dry_run.schedule import Rounds, dataset_rounds, evaluations, stream_rounds
from .completions import Completion
from .examples import Example
from .folder import other_runs
from .pacing import PacedTrainer
from .stopping import RandomState

Stage = Literal["warm-up", "typical", "largest", "token limit"]
_MOST_ROUNDS_SCANNED = 10_000  # once a whole epoch has been
_STREAM_ROUNDS_SCANNED = 32
_TYPICAL_EVAL_BATCHES = 3
_SILENCED = {
    "report_to": [],
    "push_to_hub": False,
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "auto_find_batch_size": False,
}


@dataclass
class _Round:
    """One of the run's rounds, by its number. `share` is how much of the run it stands for."""

    stage: Stage
    index: int
    share: float = 0.0
    cost: Cost | None = None
    metrics: dict[str, list[float]] = field(default_factory=dict)


class RehearsingTrainer(PacedTrainer):
    """Has `dry_run`. A method adapts it through the members that come before it."""

    model_wrapped: Any
    _spent_by_dry_run = False

    @property
    def _batch_uses(self) -> int:
        """How many micro-batches in a row are served by one batch of the loader."""
        return 1

    @property
    def _can_force_token_limit(self) -> bool:
        return False

    def _understudy(self) -> Self:
        """A trainer of the same model whose own state may change freely, and which tells no callback or tracker."""
        twin: Any = copy.copy(self)
        for cached in ("_timer", "_eval_dataloaders"):
            vars(twin).pop(cached, None)
        twin.args, twin.callback_handler = copy.copy(self.args), copy.copy(self.callback_handler)
        vars(twin.args).update(_SILENCED)
        twin.callback_handler.callbacks, twin.control, twin.lr_scheduler = [], TrainerControl(), None
        twin._metrics, twin.bad_rows = defaultdict(lambda: defaultdict(list)), copy.deepcopy(self.bad_rows)
        twin.log = lambda *args, **kwargs: None
        return twin

    def _set_stage(self, understudy: Self, stage: Stage, run_steps: int) -> None:
        """Make the understudy's next round the kind that `stage` calls for."""

    def _take_replies(self) -> Sequence[Completion]:
        """What was last sampled in training."""
        return ()

    def dry_run(self, steps: int = 6) -> DryRun:
        """Take `steps` typical steps and the largest one, and print and return what the whole run would cost.

        Nothing is saved or sent, and the weights stay as they are. Every process must call it.
        """
        if steps < 1:
            raise ValueError(f"A dry run takes at least one typical step, not {steps}.")
        self._remove_new_folders()
        self._check_fills_a_batch()
        self.policy.tuning.reapply(self.model)
        self._describe_data()
        understudy = self._understudy()
        try:
            with RandomState(self.args.device), _unchanged(self.model, self.optimizer, self.accelerator.scaler):
                result = self._rehearse(understudy, steps)
        finally:
            self.model_wrapped = understudy.model_wrapped  # a model can be wrapped for its processes only once
            self._spent_by_dry_run = self.is_deepspeed_enabled or self.is_fsdp_enabled
            understudy.optimizer = understudy.lr_scheduler = understudy.callback_handler = None
            self.accelerator.free_memory()
            self._remove_new_folders()
        if self.accelerator.is_main_process:
            result.show("Dry run")
        return result

    def _rehearse(self, twin: Any, typical_steps: int) -> DryRun:
        args, loader = self.args, twin.get_train_dataloader()
        _, steps_per_epoch, *_, epoch_batches, steps = twin.set_initial_training_values(args, loader)
        accumulated = args.gradient_accumulation_steps
        run_batches = steps // steps_per_epoch * epoch_batches + steps % steps_per_epoch * accumulated
        if not run_batches:
            raise ValueError("The run would take no step. Check `max_steps` and `num_train_epochs`.")
        size = math.lcm(accumulated, self._batch_uses)
        round_steps, run_rounds = size // accumulated, run_batches / size
        source = self._rounds(loader, size, math.ceil(run_rounds), math.ceil(epoch_batches / size))
        smallest, typical, largest = source.choose(math.ceil(typical_steps / round_steps), self._train_batch_size)
        # The first step makes the optimizer's state, and pays for whatever is set up on first use.
        plan = [_Round("warm-up", smallest), *(_Round("typical", t.index, t.share) for t in typical)]
        plan += [_Round("largest", largest), *[_Round("token limit", largest)] * self._can_force_token_limit]

        replies: list[Completion] = []
        evaluated: list[Cost] = []
        notes, times_evaluated = self._notes(), evaluations(args, steps, steps_per_epoch)

        def after(number: int) -> None:
            done = plan[number]
            done.cost, done.metrics = meter.lap(), twin._metrics.pop("train")
            sampled = twin._take_replies()
            replies.extend(sampled if done.stage == "typical" else ())
            if done.stage == "largest" and times_evaluated:
                evaluated.extend(twin._try_evaluation(meter, notes))
            if number + 1 < len(plan):
                self._set_stage(twin, plan[number + 1].stage, steps)

        twin.get_train_dataloader = lambda: [batch for one in plan for batch in source.batches(one.index)]
        twin.args.max_steps = len(plan) * round_steps
        twin.add_callback(_StandStill(round_steps, after))
        self._set_stage(twin, "warm-up", steps)
        with Meter(args.device) as meter:
            try:
                PacedTrainer.train(twin)  # below the layers that take the output folder
            except torch.OutOfMemoryError as error:
                stage = next(one.stage for one in plan if one.cost is None or one is plan[-1])
                if stage != "token limit" or self.accelerator.num_processes > 1:  # the others would wait for ever
                    error.add_note(f"The dry run ran out of memory in its {stage} step.")
                    raise
                notes.append("Memory ran out with every reply at the token limit. Lower it, or the batch size.")

        warm_up, *timed = [(one, one.cost) for one in plan if one.cost and one.stage != "token limit"]
        round_seconds = sum(one.share * cost.seconds for one, cost in timed) + source.fetch_seconds
        eval_seconds = times_evaluated * sum(cost.seconds for cost in evaluated)
        set_up_seconds = max(0.0, warm_up[1].seconds - timed[0][1].seconds)
        means, worst = _means(plan), plan[-1].cost if plan[-1].stage == "token limit" else None
        return DryRun(
            steps=steps,
            step_seconds=round_seconds * run_rounds / steps,
            run_seconds=round_seconds * run_rounds + set_up_seconds + eval_seconds,
            peak_bytes=max(cost.peak_bytes for cost in [warm_up[1], *(cost for _, cost in timed), *evaluated]),
            device=args.device.type,
            eval_seconds=eval_seconds,
            phases={name.removeprefix("time/"): value for name, value in means.items() if name.startswith("time/")},
            # The last round has no audio to read ahead, which can make it quicker than a typical one.
            at_token_limit=worst and replace(worst, seconds=max(worst.seconds, round_seconds) / round_steps),
            replies=replies,
            notes=[*_reply_notes(means), *notes],
        )

    def _rounds(self, loader: Any, size: int, run_rounds: int, epoch_rounds: int) -> Rounds:
        def measure(example: Example) -> float:
            with suppress(ValueError):  # a bad row is dealt with in its own step
                return self._row_tokens(self._understood(example))
            return 1.0

        if not isinstance(self.train_dataset, Dataset):
            return stream_rounds(loader, measure, min(run_rounds, _STREAM_ROUNDS_SCANNED), size, self._batch_uses)
        count, tokens = min(run_rounds, max(epoch_rounds, _MOST_ROUNDS_SCANNED)), self._findings["train"].tokens
        return dataset_rounds(loader, self.train_dataset, "train", tokens, count, size, self._batch_uses)

    def _try_evaluation(self, meter: Meter, notes: list[str]) -> Iterator[Cost]:
        """For a few batches of each evaluation dataset, the cost of all the batches that they stand for."""
        several = isinstance(self.eval_dataset, dict)
        for name, dataset in self.eval_dataset.items() if several else [("eval", self.eval_dataset)]:
            if not isinstance(dataset, Dataset):
                notes.append(f"The {name} dataset is a stream of unknown length, so its cost is left out.")
                continue
            loader = self.get_eval_dataloader(name if several else None)
            source = dataset_rounds(loader, dataset, "eval", self._findings[name].tokens, len(loader))
            _, typical, largest = source.choose(_TYPICAL_EVAL_BATCHES, self.args.eval_batch_size)
            self.model.eval()
            for index, share in ({largest: 0.0} | {chosen.index: chosen.share for chosen in typical}).items():
                meter.lap()
                self.prediction_step(self.model, source.batches(index)[0], prediction_loss_only=True)
                cost = meter.lap()
                yield replace(cost, seconds=cost.seconds * share * len(loader))

    def _notes(self) -> list[str]:
        args, notes = self.args, []
        if not isinstance(self.train_dataset, Dataset):
            notes.append("Only the start of the stream was seen, so a later batch may be larger.")
        if args.device.type == "cpu":
            notes.append("On a CPU, a long run's memory grows by a few hundred MiB as PyTorch caches more kernels.")
        if getattr(args, "use_vllm", False):
            notes.append("A vLLM server's memory is not counted, and replies were not forced to the token limit.")
        if not (args.overwrite_output_dir or args.resume_from_checkpoint) and other_runs(Path(args.output_dir)):
            notes.append(f"{args.output_dir} holds a run already, so a new one would be refused there.")
        return notes


class _StandStill(TrainerCallback):
    """Lets the optimizer do all its work and move nothing, and calls `after` at the end of each round."""

    def __init__(self, round_steps: int, after: Callable[[int], None]) -> None:
        self._round_steps, self._after = round_steps, after

    def on_step_begin(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = 0.0

    def on_pre_optimizer_step(self, *args: Any, model: Any, **kwargs: Any) -> None:
        for weight in model.parameters():
            if weight.grad is not None:
                weight.grad.nan_to_num_(0.0, 0.0, 0.0)  # zero times NaN would still spoil the weight

    def on_step_end(self, args: Any, state: Any, *more: Any, **kwargs: Any) -> None:
        if state.global_step % self._round_steps == 0:
            self._after(state.global_step // self._round_steps - 1)


@contextmanager
def _unchanged(model: Any, optimizer: Any, scaler: Any) -> Iterator[None]:
    """Put back what a step changes even with no learning rate. An optimizer that exists works on a blank state."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    training, scale = model.training, scaler and scaler.state_dict()
    if optimizer is not None:
        state, groups = optimizer.state, optimizer.param_groups
        optimizer.state, optimizer.param_groups = defaultdict(dict), [dict(group) for group in groups]
    try:
        yield
    finally:
        model.zero_grad()
        model.train(training)
        for buffer, before in statistics:
            buffer.copy_(before)
        if scale:
            scaler.load_state_dict(scale)
        if optimizer is not None:
            optimizer.state, optimizer.param_groups = state, groups


def _means(plan: Sequence[_Round]) -> dict[str, float]:
    """Each logged metric over the whole run, as the typical rounds tell it."""
    means: dict[str, float] = defaultdict(float)
    for one in plan:
        for name, values in one.metrics.items() if one.share else ():
            means[name] += one.share * sum(values) / len(values)
    return means


def _reply_notes(means: dict[str, float]) -> Iterator[str]:
    if "completions/mean_length" in means:
        yield (
            f"Replies took {means['completions/mean_length']:.0f} tokens on average, and "
            f"{means['completions/clipped_ratio']:.0%} were cut at the limit. The time will follow their length."
        )
    if flat := means.get("frac_reward_zero_std"):
        saved = "" if "kl" in means else " They are left out of the update, so a step takes longer as they get fewer."
        yield f"{flat:.0%} of the groups had equal rewards throughout, and give the rewards nothing to teach.{saved}"
