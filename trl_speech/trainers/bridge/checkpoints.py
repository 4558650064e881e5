"""Starting, saving and resuming a run."""

import os
from contextlib import ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel

from ...models.adapters import keeping_trainable, whole_adapters
from ...models.loading import restore_weights
from .checks import TOO_FEW_ROWS
from .folder import Run, RunFolder, locked
from .policy import uses_zero3
from .rehearsal import RehearsingTrainer
from .stopping import RandomState, SaveOnStop


class ResumableTrainer(RehearsingTrainer):
    """Keeps its output folder to itself, resumes only its own whole checkpoints, and saves before it stops."""

    def _needs_starting_weights(self) -> bool:
        """Whether the loss compares the model with the weights that it began with."""
        return False

    def _resumes_exactly(self) -> bool:
        """Whether a checkpoint of the step that has just ended holds all that the next step depends on."""
        return True

    @cached_property
    def _identity(self) -> Run:
        return Run(
            method=self._name,
            data=f"{self._findings['train'].digest:x}" if isinstance(self.train_dataset, Dataset) else None,
            processes=int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.args.world_size > 1 else 1,
            adapter=getattr(self.model, "active_peft_config", None),
            source=self.policy.source,
            base=self.model.name_or_path,
            base_weights=self.policy.base_weights,
            loaded=self.policy.loaded,
            needs_start=self._needs_starting_weights(),
        )

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.args.output_dir, self._identity, self.args.overwrite_output_dir)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._spent_by_dry_run:
            raise RuntimeError("DeepSpeed and FSDP keep a dry run's state, so load the model into a new trainer.")
        self._check_fills_a_batch()
        self.policy.tuning.reapply(self.model)
        with ExitStack() as stack:
            checkpoint = self._take_folder(resume_from_checkpoint, stack)
            self._describe_data()
            saver = SaveOnStop(self.accelerator, self._save_now, self._resumes_exactly)
            self.add_callback(saver)
            stack.callback(self.remove_callback, saver)
            with saver.watching():
                return super().train(checkpoint, *args, **kwargs)

    def _take_folder(self, resume: Any, stack: ExitStack) -> str | None:
        """The process that saves locks the folder and finds the checkpoint. The others share its result or error."""
        outcome: list[Any] = []
        if self.args.should_save:
            try:
                stack.enter_context(locked(self._folder.path))
                if self.args.push_to_hub and self.hub_model_id is None:
                    self.init_hf_repo()
                outcome = [self._folder.begin(resume)]
            except (OSError, ValueError) as error:
                outcome = [error]
        outcomes = gather_object(outcome)
        for found in outcomes:
            if isinstance(found, Exception):
                raise found
        return outcomes[0]

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self.state.global_step >= self.state.max_steps:  # resumed at its end, `Trainer` would take one step more
            self.control.should_training_stop = True
            return [], None
        samples = super().get_batch_samples(*args, **kwargs)
        if not (samples[0] or self.state.global_step):
            raise ValueError(f"The train dataset ended before it filled one batch. {TOO_FEW_ROWS}")
        return samples

    def _save_now(self) -> None:
        self._save_checkpoint(self.model, None)
        self.callback_handler.on_save(self.args, self.state, self.control)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with RandomState(self.args.device):  # so that a checkpoint from before an evaluation resumes like one after it
            return super().evaluate(*args, **kwargs)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:
            target = Path(self.args.output_dir if output_dir is None else output_dir)
            checkpoint = _internal_call and output_dir is not None
            self._folder.prepare_save(target, self.state.global_step, checkpoint)
        with whole_adapters(self.model) if uses_zero3(self.args) else nullcontext():
            super().save_model(output_dir and os.fspath(output_dir), _internal_call, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self._saves_whole_model:
            restore_weights(self.model, resume_from_checkpoint)
        else:
            with keeping_trainable(self.model):
                super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self, *args: Any, **kwargs: Any) -> None:
        if self._saves_whole_model:
            restore_weights(self.model, self.state.best_model_checkpoint)
        else:
            super()._load_best_model(*args, **kwargs)

    @property
    def _saves_whole_model(self) -> bool:
        return not (isinstance(self.model, PeftModel) or self.is_fsdp_enabled or self.is_deepspeed_enabled)
