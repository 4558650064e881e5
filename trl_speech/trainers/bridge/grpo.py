"""`GRPOTrainer` on the audio path."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer, SyncRefModelCallback
from trl.models import prepare_deepspeed, prepare_fsdp

from ...engine.network import Network
from ...engine.scoring.log_probs import ForwardPass
from ...models.adapters import keeping_trainable
from ...models.modes import overriding
from ...models.onednn import use_onednn
from ...rewards.ahead import JudgedReward
from ...rewards.coverage import NO_REWARD_APPLIES
from ...rewards.samples import read_samples
from ..rewarding import hearing, is_rewarded
from . import compat
from .base import Data, EvalData
from .batch import Rollout, RolloutBatch, unpadded
from .completions import Completion
from .examples import Example, reward_rows
from .metrics import common_conditions, conditions_of, flat_share, view_metrics
from .policy import ModelLike, Policy
from .rehearsal import Stage
from .rollouts import RolloutTrainer
from .stopping import RandomState

Scores = dict[str, Tensor]
"""`log_probs` and perhaps `entropy`, each (completions, tokens), and a mixture of experts' `aux_loss`."""


class GRPOBridge(RolloutTrainer, GRPOTrainer):
    """TRL still calls the rewards and computes the advantages and the loss. A method adds to the last two."""

    trl_parent = GRPOTrainer
    _phases = ("data", "sampling", "reference", "rewards")
    _nothing_to_learn = NO_REWARD_APPLIES
    _skips_flat_groups = True
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **RolloutTrainer.refused,
        "use_transformers_continuous_batching": (False,),
    }

    def __init__(
        self,
        model: ModelLike,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: None = None,
        rollout_func: None = None,
        environment_factory: None = None,
        **kwargs: Any,
    ) -> None:
        self._refuse(tools=tools, rollout_func=rollout_func, environment_factory=environment_factory)
        args = self._own_config(args, model, sft_weight=0.0)
        policy = Policy.load(model, args, processing_class, quantization_config, peft_config)
        if args.cast_lm_head_to_fp32:  # TRL reads this, and not every family's config has it
            vars(policy.model.config).setdefault("tie_word_embeddings", False)
        # At `beta=0` TRL makes no reference. It would load one by name, which gives the wrong class for Omni and
        # misses changes in memory. It is left to refuse `sync_ref_model` where there is no copy to sync.
        copy = policy.frozen_copy(args) if args.beta != 0 and not policy.tuning.adapted else None
        hidden = {"beta": 0.0, "sync_ref_model": False} if copy is not None or not args.sync_ref_model else {}
        # The rows are checked against the rewards before TRL sets this.
        self.reward_funcs = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
        with self._building(policy, args, train_dataset, eval_dataset, **hidden) as shared:
            super().__init__(
                **shared,
                reward_funcs=reward_funcs,
                reward_processing_classes=reward_processing_classes,
                callbacks=callbacks,
                optimizers=optimizers,
                **kwargs,
            )
        self.beta, self.log_multimodal = args.beta, False
        if copy is not None:
            self._use_reference(copy)
        elif args.beta != 0:
            with RandomState(args.device):  # adding an adapter draws random numbers, which would change the samples
                policy.tuning.keep_reference(self.model)

    def _use_reference(self, model: Any) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            self.ref_model = (prepare_deepspeed if self.is_deepspeed_enabled else prepare_fsdp)(model, self.accelerator)
        else:
            self.ref_model = self.accelerator.prepare_model(model, evaluation_mode=True)
            use_onednn(self.ref_model)
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(ref_model=self.ref_model, accelerator=self.accelerator))

    def _rewarded(self, batch: RolloutBatch) -> None:
        """Complete a batch whose rewards and advantages TRL has just computed."""
        raise NotImplementedError

    def _loss(self, model: Any, batch: RolloutBatch) -> Tensor:
        """A micro-batch's share of the step's loss."""
        raise NotImplementedError

    def _grpo_loss(self, model: Any, batch: RolloutBatch, scores: Scores) -> Tensor:
        """TRL's loss and metrics, from the policy's scores for the batch's completions."""
        loss = super()._compute_loss(model, {**batch, "images": scores})
        if self.loss_type == "bnpo" and "all_tokens" in batch:  # it alone divides by the tokens that it is shown
            return loss * batch["completion_mask"].sum() / batch["all_tokens"].clamp(min=1)
        return loss

    def _completion_scores(self, forward: ForwardPass, batch: RolloutBatch) -> Scores:
        """The scores that `_grpo_loss` takes, from a pass whose first replies are the batch's."""
        count, width = batch["completion_ids"].shape
        return self._scores(forward, count, width, batch.get("sampling_mask"), entropy=True)

    def _scores(self, forward: ForwardPass, count: int, width: int, support: Tensor | None, entropy: bool) -> Scores:
        outputs = ("log_probs", "entropy") if entropy else ("log_probs",)
        options = {"temperature": self.temperature, "fp32_head": self.args.cast_lm_head_to_fp32, "support": support}
        return dict(forward.scores(slice(count), width=width, outputs=outputs, **options))

    def _set_advantages(self, batch: RolloutBatch, advantages: Tensor) -> None:
        """Replace TRL's advantages with these, which are of all the processes, in the batch and in the logged table."""
        batch["advantages"] = advantages.view(self.accelerator.num_processes, -1)[self.accelerator.process_index]
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(advantages))):
            logged.pop()
        logged.extend(advantages.tolist())

    def _with_scores(self, entries: list[Completion]) -> list[Completion]:
        """TRL keeps the scores of as many replies as a training batch has, which an evaluation batch may exceed."""
        logs = self._logs
        return [
            replace(
                entries[index],
                rewards={name: values[index] for name, values in logs["rewards"].items()},
                extra={name: values[index] for name, values in logs["extra"].items()},
                advantage=logs["advantages"][index],
            )
            for index in range(-min(len(entries), len(logs["advantages"])), 0)
        ]

    @property
    def _micro_batches_seen(self) -> int:
        return self._step

    def _check_example(self, example: Example) -> bool:
        super()._check_example(example)
        return is_rewarded(example, self.reward_funcs, self.args.num_views)

    def _needs_starting_weights(self) -> bool:
        return self.beta != 0

    def _resumes_exactly(self) -> bool:
        return self._step % self._batch_uses == 0 or self.state.global_step >= self.state.max_steps

    @property
    def _rows_in_a_whole_batch(self) -> int:
        return self.args.generation_batch_size // self.num_generations

    @property
    def _batch_uses(self) -> int:
        return self.args.steps_per_generation * self.num_iterations

    def _understudy(self) -> Self:
        twin = super()._understudy()
        twin._logs = deepcopy(self._logs)
        return twin

    def _set_stage(self, understudy: Self, stage: Stage, run_steps: int) -> None:
        """A typical step has the supervised term if most of the run has. The largest has it, and skips no reply."""
        super()._set_stage(understudy, stage, run_steps)
        heaviest, sft_steps = stage in ("largest", "token limit"), self.args.sft_steps
        supervised = sft_steps != 0 if heaviest else 2 * (sft_steps or 0) > run_steps
        understudy.args.sft_steps = understudy.args.max_steps if supervised else 0
        if heaviest:
            understudy._skips_flat_groups = understudy.mask_truncated_completions = False

    def _reward_rows(self, rollouts: list[Rollout]) -> list[dict[str, Any]]:
        return reward_rows([(rollout.example, rollout.group, rollout.view) for rollout in rollouts])

    def _generate_and_score_completions(self, inputs: RolloutBatch, *args: Any, **kwargs: Any) -> RolloutBatch:
        self._logs["extra"].clear()  # a column that this batch lacks would show an earlier batch's values
        with keeping_trainable(self.model) if self.policy.tuning.adapted else nullcontext():
            batch = super()._generate_and_score_completions(inputs, *args, **kwargs)
        self._rewarded(batch)
        return batch

    def _generate_single_turn(
        self, prompt_ids: Any, images: RolloutBatch, num_generations: int, *more: Any, **options: Any
    ) -> tuple[Any, ...]:
        compat.check_unused(GRPOTrainer, "_generate_single_turn", more, options)
        if self.use_vllm:
            by_trl = partial(super()._generate_single_turn, num_generations=num_generations)
            return self._vllm.generate(images.prompts, by_trl)
        return self._sample(images), None, None

    def _generate(self, prompts: list[Any], *args: Any, **kwargs: Any) -> Any:
        """Sample, and then set the judges going, since TRL runs the reference pass before it calls the rewards."""
        generated = super()._generate(prompts, *args, **kwargs)
        batch, completions = prompts[0].batch, generated[3]
        for index, prompt in enumerate(batch.prompts):
            opened, said = self.family.chat.opened_reasoning(prompt.ids), self.family.chat.said
            if isinstance(completions[index], str):
                completions[index] = opened + said(completions[index])
            elif isinstance((message := completions[index][0]).get("content"), str):
                message["content"] = ("" if "reasoning_content" in message else opened) + said(message["content"])
        if judged := [reward for reward in self.reward_funcs if isinstance(reward, JudgedReward)]:
            with self._timer.phase("rewards"):
                rows = self._reward_rows(batch.rollouts)
                samples = read_samples(prompts, completions, {name: [row[name] for row in rows] for name in rows[0]})
                for reward in judged:
                    reward.begin(samples)
        return generated

    def _calculate_rewards(self, inputs: Any, prompts: list[Any], *args: Any, **kwargs: Any) -> Tensor:
        batch: RolloutBatch = prompts[0].batch
        prompts[:] = [str(p) if isinstance(p, str) else list(p) for p in prompts]  # TRL logs this list, so untag it
        # Those that wait for a judge go last, so that the others run meanwhile. Every process has the same order.
        order = sorted(range(len(self.reward_funcs)), key=lambda i: isinstance(self.reward_funcs[i], JudgedReward))
        reordered = {
            "reward_funcs": [hearing(self.reward_funcs[i], batch.prompts, self.family.sampling_rate) for i in order],
            "reward_func_names": [self.reward_func_names[i] for i in order],
            "reward_processing_classes": [self.reward_processing_classes[i] for i in order],
        }
        with self._timer.phase("rewards"), overriding(self, **reordered):
            by_function = super()._calculate_rewards(inputs, prompts, *args, **kwargs)[:, torch.tensor(order).argsort()]
        totals = (by_function * self.reward_weights.to(by_function.device)).nansum(1)
        batch.rewards = totals.masked_fill(by_function.isnan().all(1), torch.nan)
        self._log_rewards(batch, by_function)
        return by_function

    def _log_rewards(self, batch: RolloutBatch, by_function: Tensor) -> None:
        views = gather_object([(r.group, r.view, conditions_of(r.example.row, r.view)) for r in batch.rollouts])
        common = {name for f in self._findings.values() for name in common_conditions(f.conditions, f.summary.rows)}
        for name, value in view_metrics(views, batch.rewards, common).items():
            self._record(name, value)
        size = self.num_generations if self.model.training else self.num_generations_eval
        for name, rewards in zip(self.reward_func_names, by_function.T, strict=True):
            self._record(f"rewards/{name}/frac_zero_std", flat_share(rewards, size))

    def _compute_loss(self, model: Any, inputs: RolloutBatch, *more: Any, **options: Any) -> Tensor:
        compat.check_unused(GRPOTrainer, "_compute_loss", more, options)
        if not self._only_advantages_teach:
            return self._loss(model, inputs)
        batch = inputs.keeping(inputs["advantages"].reshape(len(inputs.rollouts), -1).any(1))
        batch["all_tokens"] = inputs["completion_mask"].sum()
        loss = self._loss(model, batch)
        if not self.accelerator.reduce(batch["completion_mask"].sum(), "sum"):
            self._metrics["train"]["entropy"][-1] = torch.nan  # TRL gives 0 for no tokens, and passes over NaN
        return loss

    @property
    def _only_advantages_teach(self) -> bool:
        """Whether a reply with no advantage adds nothing to the gradient, so that it needs no pass."""
        uses_entropy = self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        skips = self._skips_flat_groups and self.model.training
        return skips and self.beta == 0 and not (uses_entropy or self.aux_loss_enabled)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: Tensor | None = None,
        *more: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`images` is the batch for the old policy and the reference, and the finished scores for the loss."""
        compat.check_unused(GRPOTrainer, "_get_per_token_logps_and_entropies", more, options)
        if not isinstance(images, RolloutBatch):
            return images["log_probs"], images["entropy"], images.get("aux_loss")
        prompts, replies = images.prompts, unpadded(input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:])

        def work(rows: slice, network: Network) -> Scores:
            forward = ForwardPass(network, prompts[rows], replies[rows])
            support = None if sampling_mask is None else sampling_mask[rows]
            return self._scores(forward, len(replies[rows]), logits_to_keep, support, entropy=False)

        size = batch_size or len(replies)
        chunks = [slice(start, start + size) for start in range(0, len(replies), size)]
        return torch.cat([self._run(model, partial(work, rows))["log_probs"] for rows in chunks]), None, None
