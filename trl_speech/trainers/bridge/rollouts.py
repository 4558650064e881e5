"""What the trainers that sample during training share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from accelerate.utils import gather_object
from trl.models import unwrap_model_for_generation

from ...answers.targets import cell_text
from ...engine.attention.prefill import Prefill
from ...engine.decoding.drafts import Drafter
from ...engine.decoding.loop import sample
from ...engine.decoding.sampler import SamplingParams
from ...engine.prompts import Prompt
from ...engine.vllm.audio import check_vllm_prompt
from ...models.tuning import has_dropout
from . import compat
from .batch import Rollout, RolloutBatch
from .checkpoints import ResumableTrainer
from .completions import Completion, Table, completions_of, playable
from .examples import Example
from .policy import Policy, uses_zero3
from .rehearsal import Stage
from .vllm import VllmRollouts, check_vllm_options
from .vllm_server import ServerGeneration

_CHARACTERS_PER_TOKEN = 16  # more than any text averages


class RolloutTrainer(ResumableTrainer):
    """Samples on the audio path.

    TRL carries the rows' media, which it calls `images` and never opens, from tokenising through sampling to scoring.
    We give it the `RolloutBatch` in their place.
    """

    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {**ResumableTrainer.refused, "cache_implementation": (None,)}
    _phases: ClassVar[tuple[str, ...]] = ("data", "sampling", "reference")
    _buffered_inputs: Any

    def _rollouts(self, examples: list[Example], split: str) -> list[Rollout]:
        """What to sample for each of the loader's rows."""
        raise NotImplementedError

    def _reward_rows(self, rollouts: list[Rollout]) -> list[dict[str, Any]]:
        """The rollouts as the rows that TRL reads."""
        return [{"prompt": rollout.prompt.source.messages} for rollout in rollouts]

    @contextmanager
    def _building(self, policy: Policy, args: Any, *data: Any, **hidden: Any) -> Iterator[compat.SharedArguments]:
        served = args.use_vllm and args.vllm_mode == "server"
        if args.use_vllm:
            check_vllm_options(args, policy.family)
        if served:  # TRL would connect with its own client, which cannot send audio
            hidden |= {"use_vllm": False, "generation_kwargs": None}
        if not getattr(args, "log_completions_hub_repo", None):
            hidden |= {"log_completions": False}  # TRL would make the table's folder now, even for a dry run
        with super()._building(policy, args, *data, **hidden) as shared:
            yield shared
        self.log_completions = False  # TRL's table cannot say what was heard, so ours takes its place
        self._tables: dict[str, Table] = {}
        if served:
            self.use_vllm, self._last_loaded_step = True, -1
            tokenizer = self.family.processor.tokenizer
            self.vllm_generation = ServerGeneration(self.model, self.accelerator, tokenizer, args, self.eos_token_ids)
        if self.use_vllm:
            self._vllm = VllmRollouts(self.vllm_generation, self.reader, self._run, args.seed)
        else:
            self._sampling = SamplingParams.from_generation_kwargs(self.generation_kwargs)

    def _check_example(self, example: Example) -> bool:
        if self.args.use_vllm:
            check_vllm_prompt(example.row.prompt(), self.family)
        return super()._check_example(example)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._start_afresh()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._last_loaded_step = -1

    def _start_afresh(self) -> None:
        self._buffered_inputs, self._step, self._tables = None, 0, {}  # a call that was stopped leaves these behind
        # TRL knows vLLM's weights by their step, which a second run, or loading the best model, gives other weights.
        self._last_loaded_step = -1

    @property
    def _rows_in_a_whole_batch(self) -> int:
        return self.args.per_device_train_batch_size * self.args.world_size * self.args.gradient_accumulation_steps

    @property
    def _batch_uses(self) -> int:
        return self.args.gradient_accumulation_steps

    @property
    def _can_force_token_limit(self) -> bool:
        return not self.use_vllm

    def _understudy(self) -> Self:
        twin = super()._understudy()
        twin._start_afresh()
        twin.args.log_completions = True
        if self.use_vllm:
            twin._vllm = copy(self._vllm)
        return twin

    def _set_stage(self, understudy: Self, stage: Stage, run_steps: int) -> None:
        if stage == "token limit":
            understudy._sampling = replace(self._sampling, min_new_tokens=self._sampling.max_new_tokens)

    def _take_replies(self) -> Sequence[Completion]:
        return self._tables.pop("train").entries

    def _prepare_inputs(self, generation_batch: Any, *args: Any, **kwargs: Any) -> RolloutBatch:
        batch = RolloutBatch(generation_batch)
        inputs = super()._prepare_inputs(batch, *args, **kwargs)
        if batch.rollouts and self.args.log_completions:
            self._tables[self._split] = self._table(batch)
        if not (batch.rollouts and self.model.training):
            return inputs
        # TRL has shuffled the new batch, which would scatter a prompt's completions. The sampler's order is random too.
        self._buffered_inputs = batch.split(len(self._buffered_inputs))
        return self._buffered_inputs[self._step % len(self._buffered_inputs)]

    def _table(self, batch: RolloutBatch) -> Table:
        chat, rate = self.family.chat, self.family.sampling_rate
        texts = chat.tokenizer.batch_decode(batch["completion_ids"], skip_special_tokens=True)
        replies = [chat.opened_reasoning(prompt.ids) + text for prompt, text in zip(batch.prompts, texts, strict=True)]
        own = completions_of([(r.example, r.view, r.prompt) for r in batch.rollouts], replies)
        tracked = self.accelerator.is_main_process and {"wandb", "trackio"} & set(self.args.report_to)
        audio = playable(zip(own, batch.prompts, strict=True), rate) if tracked else {}
        return Table(self._with_scores(gather_object(own)), audio, rate)

    def _with_scores(self, entries: list[Completion]) -> list[Completion]:
        """The latest batch's entries, with what the method made of each."""
        return entries

    def log(self, *args: Any, **kwargs: Any) -> None:
        super().log(*args, **kwargs)
        tables, self._tables = self._tables, {}
        for split, table in tables.items() if self.accelerator.is_main_process else ():
            table.log("completions" if split == "train" else "eval_completions", self.state.global_step, self.args)

    def _generate_and_score_completions(self, inputs: RolloutBatch, *args: Any, **kwargs: Any) -> RolloutBatch:
        inputs.rollouts = self._read_batch(inputs.loaded, self._split, self._rollouts)
        rows = [{**row, "prompt": inputs.tag(row["prompt"])} for row in self._reward_rows(inputs.rollouts)]
        inputs.update(super()._generate_and_score_completions(rows, *args, **kwargs))
        del inputs["images"]
        return inputs

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._timer.phase("sampling"):
            return super()._generate(*args, **kwargs)

    def _tokenize_prompts(self, prompts: list[Any], *more: Any, **options: Any) -> tuple[list[list[int]], RolloutBatch]:
        compat.check_unused(self.trl_parent, "_tokenize_prompts", more, options)
        batch = prompts[0].batch
        return [prompt.ids for prompt in batch.prompts], batch

    def _sample(self, batch: RolloutBatch) -> list[list[int]]:
        args, prompts = self.args, batch.prompts
        gathered = uses_zero3(args) and args.ds3_gather_for_generation
        # Only sharded weights tie the processes together. Otherwise each stops when its own replies end.
        lockstep = self._is_sharded and not gathered
        if self._update_follows(batch):
            batch.prefill = self._task(lambda network: Prefill(network, prompts))(self.model)
        drafters = self._drafters(batch.rollouts)
        task = self._task(lambda net: sample(net, prompts, self._sampling, batch.prefill, drafters), lockstep=lockstep)
        options = {"gradient_checkpointing_kwargs": args.gradient_checkpointing_kwargs}
        weights = unwrap_model_for_generation(self.model_wrapped, self.accelerator, **options)
        with weights if gathered else nullcontext(), torch.no_grad():
            return self.model(speech_task=task)

    def _drafters(self, rollouts: list[Rollout]) -> dict[Prompt, Drafter]:
        """A row's views share one, which drafts from the row's reference or solution and its transcript."""
        drafters, longest = {}, _CHARACTERS_PER_TOKEN * self._sampling.max_new_tokens
        for example in dict.fromkeys(rollout.example for rollout in rollouts):
            known = dict.fromkeys(map(cell_text, (example.row.target, example.columns.get("transcript"))))
            if texts := [text[:longest] for text in known if text]:
                ids = self.family.chat.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
                drafters[example] = Drafter(ids)
        return {rollout.prompt: drafters[rollout.example] for rollout in rollouts if rollout.example in drafters}

    def _update_follows(self, batch: RolloutBatch) -> bool:
        """Whether the next forward with gradients would repeat the prefill exactly, so that one pass can serve both.

        On a GPU the prefill is a few percent of a step, and a second graph's launches cost as much as it saves.
        """
        config = self.model.config.get_text_config()
        return (
            self.model.training
            and not self.family.slow_path
            and self.accelerator.device.type == "cpu"
            and self.accelerator.distributed_type == "NO"
            and len(batch.loaded) == self.args.per_device_train_batch_size
            and not (self.args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
            and not (self.args.activation_checkpointing_kwargs or {}).get("use_reentrant")
            and not hasattr(config, "num_experts_per_tok")
            and not has_dropout(self.model, self.family, encoder=not self._encoder_is_fixed)
        )
