"""What each trainer's config adds to TRL's. This file imports nothing heavy, so that `--help` answers at once."""

import copy
import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from ..options import option

Config = TypeVar("Config", bound="SpeechOptions")
_BETA = "0 is the forward KL, 1 the reverse KL, and 0.5 the Jensen-Shannon divergence."


@dataclass
class SpeechOptions:
    """What every speech trainer adds to its parent's config."""

    train_audio_encoder: bool = option(False, "Train the audio encoder too. Under LoRA, it gets adapters.")
    train_projector: bool = option(False, "Train the projector in full. Under LoRA, it is saved with the adapter.")
    truncate_audio: bool = option(False, "Cut a clip at the model's limit, in place of refusing it.")
    require_audio: bool = option(True, "Refuse a dataset in which no audio is found.")
    skip_bad_rows: bool = option(False, "List the rows that cannot be used and go on, up to one row in a hundred.")
    overwrite_output_dir: bool = option(False, "Delete another run's checkpoints and model from `output_dir`.")

    @classmethod
    def adopt(cls: type[Config], args: Any, **plain: Any) -> Config:
        """A trainer's own copy of `args`, which may be the parent's plain config. Every value that it holds is kept.

        `plain` has the values that a plain config takes in place of our defaults, so that its loss stays TRL's.
        """
        from trl import DistillationConfig, DPOConfig, GRPOConfig, SFTConfig

        parent = next(base for base in cls.__mro__ if base in (GRPOConfig, DistillationConfig, SFTConfig, DPOConfig))
        if not isinstance(args, parent):
            raise TypeError(f"`args` must be a {cls.__name__} or a {parent.__name__}, not {type(args).__name__}.")
        adopted: Any = copy.copy(args)
        if not isinstance(args, cls):
            adopted.__class__ = cls
            adopted.model_init_kwargs = {"dtype": "float32", **(adopted.model_init_kwargs or {})}  # as TRL loads it
            for field in fields(cls):
                if not hasattr(args, field.name):
                    setattr(adopted, field.name, plain.get(field.name, field.default))
        adopted.check()
        return adopted

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        self.check()

    def check(self) -> None:
        """Complete and check our own options."""


@dataclass
class GRPOOptions(SpeechOptions):
    """CA-GRPO's options, with VIRBA's defaults."""

    learning_rate: float = option(5e-6, "The peak learning rate.")
    beta: float = option(0.05, "The weight of the KL divergence from the starting model.")
    loss_type: str = option("grpo", "Any of TRL's loss types.")
    num_generations: int = option(16, "The size of a group: `num_views` times the samples for each view.")
    per_device_train_batch_size: int = option(16, "Completions in a micro-batch, on each device.")
    per_device_eval_batch_size: int = option(16, "Completions in an evaluation batch, on each device.")
    num_views: int | None = option(
        None, "Views in a group. It divides `num_generations`. The default is 4, or 2 or 1 where 4 does not divide it."
    )
    advantage_scope: str = option("group", "Normalise rewards over the whole `group`, or within each `view`.")
    sft_weight: float = option(0.2, "The weight of the cross-entropy on `reference`, for rows that have one.")
    sft_steps: int | None = option(None, "The step at which that term ends. The default is a tenth of the run.")
    scaffold: str | None = option(None, "Sample and train under this scaffold: ParaBridge's GRPO baseline.")

    def check(self) -> None:
        if self.num_views is None:
            self.num_views = math.gcd(4, self.num_generations)
        if self.num_views < 1 or self.num_generations % self.num_views:
            raise ValueError(f"`num_views` ({self.num_views}) must divide `num_generations` ({self.num_generations}).")
        if self.advantage_scope not in ("group", "view"):
            raise ValueError(f"`advantage_scope` must be 'group' or 'view', not {self.advantage_scope!r}.")
        if self.advantage_scope == "view" and self.num_generations < 2 * self.num_views:
            raise ValueError("`advantage_scope='view'` needs two samples a view or more. Raise `num_generations`.")
        aggregation = self.multi_objective_aggregation  # type: ignore[attr-defined]
        if self.advantage_scope == "view" and aggregation != "sum_then_normalize":
            raise ValueError("`advantage_scope='view'` needs `multi_objective_aggregation='sum_then_normalize'`.")
        if self.sft_weight < 0 or (self.sft_steps or 0) < 0:
            raise ValueError("`sft_weight` and `sft_steps` cannot be negative.")


@dataclass
class TeacherOptions(SpeechOptions):
    """What the trainers with a teacher share."""

    teacher_can_hear: ClassVar[tuple[str, ...]] = ("clean", "transcript")
    teacher: str = option("frozen", "`frozen`: the weights when training began. `live`: the student's own.")
    teacher_hears: str = option("clean", "`clean`: the row's first view. `transcript`: its words, as text.")
    num_views: int = option(4, "The views of each row that the student replies to. A batch size counts rows.")
    feature_weight: float = option(0.0, "Also draw an augmented view's audio embeddings to the teacher's. Try 10.")

    def check(self) -> None:
        if self.teacher not in ("frozen", "live"):
            raise ValueError(f"`teacher` must be 'frozen' or 'live', not {self.teacher!r}.")
        if self.teacher_hears not in self.teacher_can_hear:
            allowed = " or ".join(map(repr, self.teacher_can_hear))
            raise ValueError(f"`teacher_hears` must be {allowed}, not {self.teacher_hears!r}.")
        if self.num_views < 1:
            raise ValueError(f"`num_views` must be at least 1, not {self.num_views}.")
        if not self.feature_weight >= 0:
            raise ValueError(f"`feature_weight` must be 0 or more, not {self.feature_weight}.")
        if self.feature_weight and (self.teacher_hears == "transcript" or self.teacher == "live"):
            # A live teacher's embeddings would shrink with the student's until every sound was the same.
            raise ValueError("`feature_weight` needs a frozen teacher that hears the recording.")


@dataclass
class DistillationOptions(TeacherOptions):
    """Cross-acoustic distillation's options."""

    learning_rate: float | None = option(None, "The peak learning rate. By default 1e-4 for an adapter, else 2e-5.")
    beta: float = option(0.0, _BETA)


@dataclass
class ParaBridgeOptions(TeacherOptions):
    """ParaBridge's options, with the defaults of the authors' recipe."""

    teacher_can_hear: ClassVar[tuple[str, ...]] = ("same", "clean", "transcript")
    learning_rate: float = option(2e-5, "The peak learning rate.")
    beta: float = option(0.5, _BETA)
    temperature: float = option(1.2, "For sampling, and for both distributions in the loss.")
    scaffold: str = option(
        "voice", "`voice`, `background`, `voice_zh`, `background_zh`, or any text. A row's own column wins."
    )
    teacher_hears: str = option(
        "same", "`same`: the student's audio. `clean`: the row's first view. `transcript`: its words, as text."
    )
    num_views: int = option(1, "The views of each row that the student replies to. A batch size counts rows.")
    cue_carrier: str | None = option(
        None, "Where the cues are, in the `voice` or the `background`. A built-in scaffold says so itself."
    )

    def check(self) -> None:
        from ..acoustics import spare_cue

        super().check()
        spare_cue((), self.cue_carrier)


_MAX_LENGTH = "Refuse a prompt and reply of more tokens than this. Nothing is ever cut."


@dataclass
class SFTOptions(SpeechOptions):
    """Supervised tuning's options."""

    max_length: int | None = option(None, _MAX_LENGTH)
    num_views: int | None = option(None, "Draw this many of a row's views at each step. The default is all of them.")

    def check(self) -> None:
        if self.num_views is not None and self.num_views < 1:
            raise ValueError(f"`num_views` must be at least 1, not {self.num_views}.")


@dataclass
class DPOOptions(SpeechOptions):
    """DPO's options."""

    max_length: int | None = option(None, _MAX_LENGTH)
