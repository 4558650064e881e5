"""Cross-acoustic GRPO: one group of samples spans several renderings of one instruction."""

import math
from itertools import groupby
from typing import Any, ClassVar

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..engine.network import Network
from ..engine.scoring.log_probs import ForwardPass
from .bridge.batch import Rollout, RolloutBatch
from .bridge.card import paper
from .bridge.examples import Example, spread_views
from .bridge.grpo import GRPOBridge, Scores
from .configs import CrossAcousticGRPOConfig


class CrossAcousticGRPOTrainer(GRPOBridge):
    """VIRBA's trainer. It takes `GRPOTrainer`'s arguments, with a `CrossAcousticGRPOConfig` or a plain `GRPOConfig`.

    Each row's `num_generations` samples are spread over `num_views` of its views and compared as one group, so the
    same answer is worth the same whoever asks. Rewards also receive `group_id` and `view_id`.
    """

    config_class = CrossAcousticGRPOConfig
    _tag_names: ClassVar[list[str]] = ["trl", "trl-speech", "grpo", "cross-acoustic-grpo"]
    _name = "CA-GRPO"
    _paper = paper("VIRBA", "2509.03526")

    def _loss(self, model: Any, batch: RolloutBatch) -> Tensor:
        """L = -E[min(r A, clip(r) A)] + beta KL(policy || reference) + sft_weight L_CE

        The first two terms are GRPO's, with `A` taken over all the views of a row and `r` on a completion's own view.
        `L_CE` is the cross-entropy of the row's `reference`, which is one more branch of each prompt in the same pass.
        """
        supervising = self._supervising() and batch.supervised_tokens > 0
        supervised = [rollout.supervised for rollout in batch.rollouts] if supervising else []
        prompts, replies = batch.prompts + batch.prompts[: len(supervised)], [*batch.replies, *supervised]

        def work(network: Network) -> Scores:
            forward = ForwardPass(network, prompts, replies, self.aux_loss_enabled, batch.take_prefill())
            scores = self._completion_scores(forward, batch)
            if supervising:
                given = forward.scores(slice(len(supervised), None), fp32_head=self.args.cast_lm_head_to_fp32)
                scores["supervised"] = given.log_probs
            return scores

        scores = self._run(model, work)
        loss = self._grpo_loss(model, batch, scores)
        if not supervising:
            return loss
        # A mean over the supervised tokens of the whole batch, however it is split into processes and micro-batches.
        shares = self.accelerator.num_processes * self.args.steps_per_generation
        cross_entropy = -scores["supervised"].sum() * shares / batch.supervised_tokens
        self._record("sft_loss", self.accelerator.reduce(cross_entropy.detach(), "mean").item())
        return loss + self.args.sft_weight * cross_entropy / self.current_gradient_accumulation_steps

    def _supervising(self) -> bool:
        steps = math.ceil(self.state.max_steps / 10) if self.args.sft_steps is None else self.args.sft_steps
        return self.model.training and self.args.sft_weight > 0 and self.state.global_step < steps

    def _rollouts(self, examples: list[Example], split: str) -> list[Rollout]:
        args, slots = self.args, self._slots(examples, self._micro_batches_seen if split == "train" else None)
        distinct = list(dict.fromkeys((example, view) for example, view, _ in slots))
        spoken = [example.row.prompt(view, args.scaffold, self._epoch(split)) for example, view in distinct]
        prompts = dict(zip(distinct, self.reader.read(spoken), strict=True))
        supervised = {
            example: self.family.chat.reply_ids(prompt.source, example.row.reference)
            for (example, _), prompt in prompts.items()
            if example.row.reference and self._supervising()
        }
        return [Rollout(e, view, prompts[e, view], group, supervised.get(e, ())) for e, view, group in slots]

    def _slots(self, examples: list[Example], micro_batch: int | None) -> list[tuple[Example, int, int]]:
        """Spread each row's group over its views, as (row, view, group). Evaluation has no `micro_batch` number.

        Every process works out the same views for a group.
        """
        size = self.num_generations_eval if micro_batch is None else self.num_generations
        if len(examples) * self.accelerator.num_processes % size:
            raise ValueError(f"The global evaluation batch must be a multiple of the group size, {size}.")
        slots = []
        for position, example in enumerate(examples, self.accelerator.process_index * len(examples)):
            group, member = divmod(position, size)
            draw = (0, example.index) if micro_batch is None else (micro_batch + 1, group)
            views = spread_views(example.row.num_views, self.args.num_views, size, self.args.seed, *draw)
            slots.append((example, views[member], group))
        return slots

    def _views_ahead(self, examples: list[Example], distance: int) -> list[tuple[Example, int]]:
        micro_batch = self._micro_batches_seen + distance
        samples = micro_batch % (self.args.steps_per_generation * self.num_iterations) == 0
        return list(dict.fromkeys(slot[:2] for slot in self._slots(examples, micro_batch))) if samples else []

    def _rewarded(self, batch: RolloutBatch) -> None:
        if self.args.advantage_scope == "view":
            views = gather_object([(rollout.group, rollout.view) for rollout in batch.rollouts])
            self._set_advantages(batch, view_advantages(batch.rewards, views, self.scale_rewards))
        if self._supervising():
            batch.supervised_tokens = sum(gather_object([len(rollout.supervised) for rollout in batch.rollouts]))

    @property
    def _policy_scaffold(self) -> str | None:
        return self.args.scaffold

    def _check_example(self, example: Example) -> bool:
        if self.args.scaffold is not None:
            self.reader.check(example.row.prompt(scaffold=self.args.scaffold))
        return super()._check_example(example)


def view_advantages(rewards: Tensor, views: list[Any], scale: str) -> Tensor:
    """A = (R - mean) / (std + 1e-4) as in TRL, with each run of equal `views` in the place of a group."""
    advantages = []
    for part in rewards.split([len(list(run)) for _, run in groupby(views)]):
        scored = part[~part.isnan()]
        centred = part - (scored[0] if len(scored.unique()) == 1 else scored.mean())
        over = scored if scale == "group" else rewards[~rewards.isnan()]
        spread = over.std() if len(over) > 1 else torch.nan
        advantages.append(centred if scale == "none" else centred / (spread + 1e-4))
    return torch.cat(advantages).nan_to_num(0.0)
