"""`DistillationTrainer` on the audio path, with a teacher that may be the student's own earlier self."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from trl import DistillationConfig, DistillationTrainer

from ...engine.network import Network
from ...engine.prompts import Prompt, PromptReader
from ...engine.scoring.divergence import Predictions
from ...engine.scoring.log_probs import ForwardPass
from ...engine.scoring.text import TextReader, text_predictions
from ...models import Family
from ...models.adapters import starting_weights
from ...models.modes import evaluating
from . import compat
from .base import Data, EvalData
from .batch import RolloutBatch
from .policy import ModelLike, Policy
from .rollouts import RolloutTrainer
from .teachers import Teacher

_ADAPTER_RATE, _FULL_RATE = 1e-4, 2e-5


class DistillationBridge(RolloutTrainer, DistillationTrainer):
    """Sets up the teacher that the config's `teacher` and `teacher_model` describe. A method gives the divergences.

    Attributes:
        teacher_reader: reads prompts for a teacher that is another model. None where the student teaches itself.
    """

    trl_parent = DistillationTrainer

    def __init__(
        self,
        model: ModelLike,
        teacher_model: ModelLike = None,
        args: DistillationConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: None = None,
        environment_factory: None = None,
        **kwargs: Any,
    ) -> None:
        self._refuse(tools=tools, environment_factory=environment_factory)
        teacher = teacher_model or getattr(args, "teacher_model_name_or_path", None)
        args = self._own_config(args, model, **({} if teacher is None else {"scaffold": ""}))
        other = None if teacher is None else Teacher.load(teacher, args, processing_class)
        self.teacher_reader = None if other is None else other.reader
        policy = Policy.load(model, args, processing_class, quantization_config, peft_config)
        if args.learning_rate is None:
            args.learning_rate = _ADAPTER_RATE if policy.tuning.adapted else _FULL_RATE
        if args.feature_weight:
            _check_features(policy, self.teacher_reader)
        if other is not None:
            teacher = other.fitted_to(policy.family)
        elif args.teacher == "frozen" and not policy.tuning.can_switch_back(policy.model):
            teacher = policy.frozen_copy(args)
        with self._building(policy, args, train_dataset, eval_dataset, teacher_model_init_kwargs=None) as shared:
            super().__init__(**shared, teacher_model=teacher, callbacks=callbacks, optimizers=optimizers, **kwargs)
        self._switches_adapter = teacher is None and args.teacher == "frozen"
        if self._switches_adapter:
            policy.tuning.keep_reference(self.model)

    def _speech_models(self) -> list[tuple[Any, Family]]:
        reader = self.teacher_reader
        teachers = [(self.teacher_models[None], reader.family)] if isinstance(reader, PromptReader) else []
        return super()._speech_models() + teachers

    def _divergences(self, model: Any, batch: RolloutBatch) -> tuple[Tensor, Tensor]:
        """The divergence from the teacher, and the student's entropy, at each token of the batch's replies."""
        raise NotImplementedError

    def _predict(self, prompts: list[Prompt], replies: list[list[int]]) -> Predictions:
        """The teacher's distributions along the replies. It may switch the student's adapter, so call it first."""
        teacher, reader = self.teacher_models.get(None, self.model), self.teacher_reader

        def work(network: Network) -> Predictions:
            return Predictions.of(ForwardPass(network, prompts, replies), self.is_fsdp_enabled)

        with starting_weights(self.model) if self._switches_adapter else nullcontext(), evaluating(teacher):
            if isinstance(reader, TextReader):
                bare = self.accelerator.unwrap_model(teacher)
                with self._timer.phase("reference"):
                    return text_predictions(teacher, bare, prompts, replies, self.is_fsdp_enabled)
            return self._run(teacher, work, reader.family if reader else None)

    def compute_loss(
        self, model: Any, inputs: RolloutBatch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """A mean over the reply tokens of the whole step, however they are split into processes and micro-batches."""
        values, entropies = self._divergences(model, inputs)
        tokens = len(values)
        if self.model.training:
            tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        loss = values.sum() / tokens
        totals = torch.stack([entropies.detach().sum(), entropies.new_tensor(len(entropies))])
        entropy, count = self.accelerator.reduce(totals, "sum").tolist()
        self._record("entropy", entropy / count)
        return (loss, None) if return_outputs else loss

    def _needs_starting_weights(self) -> bool:
        return self.args.teacher == "frozen" and self.teacher_reader is None

    def _generate_single_turn(self, prompt_ids: Any, images: RolloutBatch, *more: Any, **options: Any) -> Any:
        compat.check_unused(DistillationTrainer, "_generate_single_turn", more, options)
        if self.use_vllm:
            return self._vllm.generate(images.prompts, super()._generate_single_turn)
        return self._sample(images)


def _check_features(policy: Policy, teacher_reader: PromptReader | TextReader | None) -> None:
    """Refuse a `feature_weight` that could teach nothing."""
    families = [policy.family, *([teacher_reader.family] if isinstance(teacher_reader, PromptReader) else [])]
    if not (policy.tuning.encoder or policy.tuning.projector):
        raise ValueError("`feature_weight` trains what makes the audio embeddings, so set `train_audio_encoder=True`.")
    if any(family.slow_path for family in families):
        raise ValueError("`feature_weight` cannot be used on the slow path, which shows no embeddings. Leave it at 0.")
    if len({(type(family), family.config.get_text_config().hidden_size) for family in families}) > 1:
        raise ValueError("`feature_weight` needs a `teacher_model` that is another checkpoint of the student's model.")
