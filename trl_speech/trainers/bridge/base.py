"""What every speech trainer adds to its TRL parent: set-up, checked data, and work on the audio path."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset

from ...data.splits import check_one_split, split_name
from ...data.tables import undecoded
from ...engine.network import Network
from ...engine.prompts import PromptReader
from ...engine.proof import find_fault, take_slow_path, unsuitability
from ...engine.tasks import accept_tasks
from ...models import Family
from ...models.dtypes import widen_trainable
from ...models.lora import make_lean
from ...models.modes import overriding
from ...models.tuning import encoder_is_fixed
from ..dry_run.batches import row_tokens
from . import compat
from .card import add_speech_example
from .checks import STREAM_ROWS_CHECKED, TOO_FEW_ROWS, BadRowError, BadRows, Findings, check_form, check_rows
from .examples import Example, Examples, as_examples, numbered
from .metrics import conditions_of
from .policy import ModelLike, Policy, conceal_credentials, path_of, uses_zero3

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

T = TypeVar("T")
Data: TypeAlias = Dataset | IterableDataset
EvalData: TypeAlias = Data | dict[str, Data]


class SpeechTrainer(Trainer):
    """It stands before the TRL parent among a trainer's bases.

    A trainer's `__init__` calls `_own_config`, loads a `Policy`, and builds its parent within `_building`.
    """

    trl_parent: ClassVar[type]
    config_class: ClassVar[Any]
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "neftune_noise_alpha": (None,),
        "torch_compile": (False,),
        "train_sampling_strategy": ("random", "sequential"),
    }
    """The config's options that cannot carry audio, with the values at which they do nothing."""
    args: Any
    _nothing_to_learn = "No row of the train dataset can teach the model anything."

    def _own_config(self, args: Any, model: ModelLike, **plain: Any) -> Any:
        """The trainer's own copy of the config, checked. `plain` is as in `SpeechOptions.adopt`."""
        compat.check_methods(self.trl_parent)
        name = os.path.basename(os.path.normpath(path_of(model) or model.name_or_path))
        args = self.config_class.adopt(args or self.config_class(f"{name}-{self._name}"), **plain)
        for option, idle in self.refused.items():
            if getattr(args, option) not in idle:
                raise ValueError(f"`{option}` cannot be used with {type(self).__name__}. Leave it at {idle[0]!r}.")
        if args.parallelism_config is not None and args.parallelism_config.non_data_parallel_size > 1:
            raise ValueError("`parallelism_config` may only split the data. Use DDP, DeepSpeed or FSDP.")
        args.remove_unused_columns = False  # the audio would be among them
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = args.train_audio_encoder  # an Omni tower has weights that it never uses
        return args

    def _refuse(self, **arguments: Any) -> None:
        """Raise if any of these arguments of the parent, which cannot carry audio, was given."""
        for name, value in arguments.items():
            if value:
                raise ValueError(f"`{name}` cannot be used with {type(self).__name__}. Leave it at None.")

    @contextmanager
    def _building(
        self, policy: Policy, args: Any, train_dataset: Data | None, eval_dataset: EvalData | None, **hidden: Any
    ) -> Iterator[compat.SharedArguments]:
        """Check the data, give the arguments that all of TRL's trainers share, and then complete what TRL has built.

        `hidden` has the values that the config takes meanwhile, to keep TRL from doing what we do ourselves.
        """
        self.args, self.policy, self.family = args, policy, policy.family
        self.reader = PromptReader(policy.family, args.truncate_audio, reply_limit(args))
        self.bad_rows = BadRows(args.skip_bad_rows, quiet=args.process_index > 0)
        self._findings: dict[str, Findings] = {}
        self._stream_heads: dict[str, list[dict[str, Any]]] = {}
        args.train_projector = policy.tuning.projector
        conceal_credentials(args)
        shared = compat.SharedArguments(
            model=policy.model,
            args=args,
            train_dataset=self._checked(train_dataset, "train"),
            eval_dataset=self._checked(eval_dataset, "eval"),
            processing_class=policy.family.processor.tokenizer,  # given a processor, TRL takes it for a vision model's
            peft_config=policy.tuning.peft_config,
        )
        output = Path(args.output_dir).absolute()
        self._new_folders = [folder for folder in (output, *output.parents) if not folder.exists()]
        # TRL would warn that the model is already loaded. The Hub's repository is made when training starts.
        with overriding(args, model_init_kwargs=None, push_to_hub=False, **hidden):
            yield shared
        compat.check_attributes(self.trl_parent, self)
        self.processing_class = self.callback_handler.processing_class = policy.family.processor
        policy.tuning.apply(self.model)
        own_copies = self.is_fsdp_enabled or self.is_deepspeed_enabled  # these keep float32 copies of what trains
        if policy.tuning.adapted and (args.bf16 or args.fp16) and not own_copies:
            widen_trainable(self.model)
        self._encoder_is_fixed = encoder_is_fixed(self.model, self.family)
        accept_tasks(self.model)
        if not self._is_sharded:
            make_lean(self.model, args.activation_checkpointing or args.gradient_checkpointing)
        self._proved = False
        if not (self.is_fsdp_enabled or self.is_deepspeed_enabled):  # these place the weights when the run begins
            self._prove()

    def _prove(self) -> None:
        """Compare the engine with the stock forward, once. If any process finds a fault, all take the slow path."""
        specimens = [found.specimen for found in self._findings.values() if found.specimen]
        if self._proved or not specimens:
            return
        self._proved = True
        specimen = min(specimens, key=unsuitability)
        for model, family in self._speech_models():
            with torch.no_grad():  # ZeRO-3 takes a list, but no string, for a forward's output
                own = None if family is self.family else family
                faults = self._run(model, lambda network: [find_fault(network, specimen)], own)
            take_slow_path(family, next(filter(None, gather_object(faults)), None), self.args.process_index == 0)

    def _speech_models(self) -> list[tuple[Any, Family]]:
        """The trainer's models that have a family of their own."""
        return [(self.model, self.family)]

    def _checked(self, dataset: Any, name: str) -> Any:
        """The dataset, ready for a loader. Every row is checked now; of a stream, the first rows are."""
        if dataset is None:
            return None
        if isinstance(dataset, dict):
            return {key: self._checked(part, key) for key, part in dataset.items()}
        if not isinstance(dataset, Data):
            raise TypeError(
                f"The {name} dataset must be a `Dataset` or an `IterableDataset`, not {type(dataset).__name__}."
            )
        split, rows = split_name(dataset), undecoded(dataset)
        dataset = rows
        check_form(dataset, name, self.args.require_audio)
        if isinstance(dataset, IterableDataset):
            rows = self._stream_heads["train" if name == "train" else "eval"] = [*islice(dataset, STREAM_ROWS_CHECKED)]
            dataset = numbered(dataset)
        share = self.args.process_index, self.args.world_size
        found = self._findings[name] = check_rows(rows, name, self._survey, self.bad_rows, *share)
        found.split = split
        if name == "train":
            check_one_split(found.summary.splits, split)
            if not found.teaching:
                raise ValueError(self._nothing_to_learn)
        return dataset

    def _survey(self, example: Example, found: Findings) -> None:
        example = self._understood(example)
        found.teaching += self._check_example(example)
        found.summary.add(example.columns, example.row, self.reader.seconds)
        found.conditions.update({c for view in range(example.row.num_views) for c in conditions_of(example.row, view)})
        found.tokens[-1] = self._row_tokens(example)
        found.offer(example.row.prompt())
        if found.prompt is None:
            chat = self.family.chat
            found.prompt = chat.tokenizer.decode(chat.prompt_ids(example.row.prompt(scaffold=self._policy_scaffold)))

    def _row_tokens(self, example: Example) -> float:
        return row_tokens(example, self.reader, getattr(self.args, "num_views", 1))

    def _remove_new_folders(self) -> None:
        """Take away the output folder, if building the trainer made it and it is still empty."""
        for folder in self._new_folders if self.args.should_save else ():
            with suppress(OSError):
                folder.rmdir()

    def _describe_data(self) -> None:
        """Print what was understood of each dataset, unless `log_level` asks for errors alone."""
        for name, found in self._findings.items() if self.args.log_level not in ("error", "critical") else ():
            streamed = name in self._stream_heads
            text = found.summary.describe(name, found.split, found.prompt if name == "train" else None)
            size = self._rows_in_a_whole_batch
            if streamed:
                text += "\n  This is a stream, so only its first rows are counted."
            elif name == "train" and (dropped := len(self.train_dataset) % size):
                text += f"\n  Each epoch leaves out {dropped:,} of the rows, which do not fill a batch of {size:,}."
            self.accelerator.print(text)

    @property
    def _rows_in_a_whole_batch(self) -> int:
        """The rows that all the processes draw at once, if the loader drops a batch of fewer. Otherwise 1."""
        return self.args.train_batch_size * self.args.world_size if self.args.dataloader_drop_last else 1

    def _check_fills_a_batch(self) -> None:
        """`Trainer` would take no step, and save the model as if it were trained."""
        streamed = not isinstance(self.train_dataset, Dataset)
        rows, size = len(self._stream_heads["train"] if streamed else self.train_dataset), self._rows_in_a_whole_batch
        if rows < size and not (streamed and rows == STREAM_ROWS_CHECKED):
            raise ValueError(f"The train dataset has {rows:,} row(s), and a batch takes {size:,}. {TOO_FEW_ROWS}")

    @property
    def _policy_scaffold(self) -> str | None:
        """The scaffold under which the policy hears its prompts."""
        return None

    def _understood(self, example: Example) -> Example:
        """The example in the form that this method's other hooks take."""
        return example

    def _check_example(self, example: Example) -> bool:
        """Raise what can be known to be wrong without decoding the row's audio. Return whether the row can teach."""
        for view in range(example.row.num_views):
            self.reader.check(example.row.prompt(view))
        return True

    def _read_batch(self, loaded: Sequence[Any], split: str, read: Callable[[list[Example], str], T]) -> T:
        """`read` on a loader's rows. If a row is bad, every process stops, or gives its place to another row."""
        self._prove()
        examples = as_examples(loaded, split)
        source: Any = examples[0].source
        streamed = not isinstance(source, Dataset)
        for attempt in count():
            faults: dict[int, str] = {}
            error = None
            try:
                understood = [self._understood(example) for example in examples]
                # A stream's later rows have not been checked, and rows that were found bad are still in the dataset.
                for example in dict.fromkeys(understood) if streamed or self.bad_rows.skip else ():
                    self._check_example(example)
                result = read(understood, split)
            except ValueError as raised:
                error = str(raised)
                faults = {e.index: fault for e in dict.fromkeys(examples) if (fault := self._fault(e, split))}
            reports = [report for report in gather_object([(error, faults)]) if report[0] is not None]
            if not reports:
                break
            faults = {index: fault for _, found in reports for index, fault in found.items()}
            if not faults:
                raise BadRowError(reports[0][0])
            rows = self._stream_heads[split] if streamed else source
            self.bad_rows.add(split, faults, None if streamed else len(rows))
            # The batch keeps its shape, and every process draws the same stand-in for a group that they share.
            for bad in faults:
                index = int(np.random.default_rng([self.args.seed, bad, self._epoch(split), attempt]).choice(len(rows)))
                stand_in = Example(index, split, rows[index] if streamed else rows)
                examples = [stand_in if example.index == bad else example for example in examples]
        return result

    def _fault(self, example: Example, split: str) -> str | None:
        """Why the row cannot be used, with all its audio decoded."""
        try:
            example = self._understood(example)
            self._check_example(example)
            for view in range(example.row.num_views):
                self.reader.read([example.row.prompt(view, epoch=self._epoch(split))])
        except ValueError as error:
            return str(error)
        return None

    def _run(self, model: Any, work: Callable[[Network], T], family: Family | None = None) -> T:
        """`work` within the forward of any of the trainer's models. Give `family` for one with its own encoder."""
        return model(speech_task=self._task(work, family))

    def _task(self, work: Callable[[Network], Any], family: Family | None = None, lockstep: bool = True) -> Any:
        """`work` as a model's `speech_task`. Without `lockstep`, it may run at its own pace on each process."""
        tied = self._is_sharded or self.accelerator.num_processes > 1
        return partial(self._run_task, work, family, lockstep and tied)

    def _run_task(self, work: Callable[[Network], Any], family: Family | None, lockstep: bool, model: Any) -> Any:
        with self.accelerator.autocast():
            return work(Network(model, family or self.family, bool(family) or self._encoder_is_fixed, lockstep))

    @property
    def _is_sharded(self) -> bool:
        return uses_zero3(self.args) or self.is_fsdp_enabled

    @property
    def _split(self) -> str:
        return "train" if self.model.training else "eval"

    def _epoch(self, split: str) -> int:
        """The epoch for which augmented views are drawn. Evaluation always hears the first draw."""
        return int(self.state.epoch or 0) if split == "train" else 0

    def _draw_number(self, split: str) -> int:
        """What seeds this step's choice of views. Evaluation always makes the same choice."""
        return self.state.global_step + 1 if split == "train" else 0

    def _views(self, example: Example, step: int) -> list[int]:
        """The row's views that the model hears at this `_draw_number`."""
        raise NotImplementedError

    def _record(self, name: str, value: float) -> None:
        self._metrics[self._split][name].append(value)

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Dataset):
            dataset = Examples(dataset, "train" if kwargs.get("is_training") else "eval")
        return super()._get_dataloader(dataset, description, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        if not isinstance(eval_dataset, str):
            eval_dataset = self._checked(eval_dataset, "eval")
        return super().evaluate(eval_dataset, *args, **kwargs)

    def create_model_card(self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None) -> None:
        source = self.hub_model_id or os.fspath(self.args.output_dir)
        super().create_model_card(model_name or os.path.basename(os.path.abspath(source)), dataset_name, tags)
        if self.is_world_process_zero():
            add_speech_example(os.path.join(self.args.output_dir, "README.md"), self.model, self.family, source)


def reply_limit(args: Any) -> int:
    """The most tokens that a sampled reply can have, or 1 where nothing is sampled."""
    overrides = getattr(args, "generation_kwargs", None) or {}
    name = "max_tokens" if getattr(args, "use_vllm", False) else "max_new_tokens"
    return overrides.get(name) or getattr(args, "max_completion_length", None) or 1
