"""Distillation from a teacher that knows more: it hears the clean recording, reads its words, or is told to listen."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..answers.solutions import accepted_answers
from ..data.clips import Clip, pack_clip
from ..data.rows import SpeechPrompt
from ..data.written import in_words
from ..engine.network import Network
from ..engine.prompts import Prompt
from ..engine.scoring.divergence import Predictions
from ..engine.scoring.features import feature_distance
from ..engine.scoring.log_probs import ForwardPass
from ..engine.scoring.text import TextReader
from .bridge.batch import Rollout, RolloutBatch
from .bridge.distillation import DistillationBridge
from .bridge.examples import Example, choose_views
from .configs import CrossAcousticDistillationConfig


class CrossAcousticDistillationTrainer(DistillationBridge):
    """It takes `DistillationTrainer`'s arguments, with a `CrossAcousticDistillationConfig` or a plain config.

    The student replies to `num_views` views of each row. The teacher hears the clean view, or reads the transcript, and
    gives the student its next-token distributions along those replies. With no `teacher_model`, the teacher is the
    model itself. No row needs a label.
    """

    config_class: ClassVar[Any] = CrossAcousticDistillationConfig
    _tag_names: ClassVar[list[str]] = ["trl", "trl-speech", "distillation", "cross-acoustic-distillation"]
    _name = "Cross-acoustic-distillation"
    _nothing_to_learn = (
        "There is nothing to learn: the teacher would be given just what the student is. For `teacher_hears='clean'`, "
        "give the rows several views with `augment_views` (--augment_views 4)."
    )

    def _divergences(self, model: Any, batch: RolloutBatch) -> tuple[Tensor, Tensor]:
        """L = mean over t of D(teacher(. | what the teacher is given, y<t), student(. | view, y<t))
            + feature_weight |student's audio embeddings - teacher's|^2 / |teacher's|^2

        The reply `y` is the student's own sample on that view, and no gradient reaches the teacher.
        """
        replies = batch.replies
        teacher = self._predict([rollout.teacher_prompt or rollout.prompt for rollout in batch.rollouts], replies)

        def learn(network: Network) -> tuple[Tensor, Tensor]:
            student = ForwardPass(network, batch.prompts, replies, prefill=batch.take_prefill())
            divergences, entropies = teacher.divergence_of(student, self.beta, self.temperature)
            if self.args.feature_weight:
                distances = self._feature_distances(batch.rollouts, replies, student, teacher)
                divergences = divergences + self.args.feature_weight * distances.to(divergences.device)
            return divergences, entropies

        return self._run(model, learn)

    def _feature_distances(
        self, rollouts: list[Rollout], replies: list[list[int]], student: ForwardPass, teacher: Predictions
    ) -> Tensor:
        """Each reply token's view's distance. It is 0 for another take, which does not keep time with the first."""
        distances = []
        for rollout, reply in zip(rollouts, replies, strict=True):
            ours, theirs = rollout.prompt, rollout.teacher_prompt or rollout.prompt
            distance = student.hidden.new_zeros((), dtype=torch.float32)
            if reply and ours.sounds and theirs.sounds and _same_take(ours.source.clips[-1], theirs.source.clips[-1]):
                distance = feature_distance(student.heard[ours.sounds[-1]], teacher.heard[theirs.sounds[-1]])
            distances.append(distance.to(student.hidden.device).expand(len(reply)))
        return torch.cat(distances)

    def _rollouts(self, examples: list[Example], split: str) -> list[Rollout]:
        """`num_views` for each row. Equal prompts are one object, so each is encoded and prefilled once."""
        epoch, hears = self._epoch(split), self.args.teacher_hears
        slots = [(example, view) for example in examples for view in self._views(example, self._draw_number(split))]
        sources = [(example, view if hears == "same" else 0) for example, view in slots]
        told = {(e, view): self._teacher_prompt(e, view, epoch) for e, view in dict.fromkeys(sources)}
        # A model that teaches itself shares its sounds with its teacher, so that a frozen encoder runs once for both.
        shared = [key for key, prompt in told.items() if prompt.clips and self.teacher_reader is None]
        wanted = list(dict.fromkeys(slots + shared))
        ours = dict(zip(wanted, self.reader.read([e.row.prompt(view, epoch=epoch) for e, view in wanted]), strict=True))
        theirs: dict[tuple[Example, int], Prompt]
        if self.teacher_reader is not None:
            theirs = dict(zip(told, self.teacher_reader.read(list(told.values())), strict=True))
        else:
            theirs = {
                key: self.reader.with_sounds(prompt, ours[key].sounds[: len(prompt.clips)] if prompt.clips else ())
                for key, prompt in told.items()
            }
        return [
            Rollout(*slot, ours[slot], teacher_prompt=theirs[source])
            for slot, source in zip(slots, sources, strict=True)
        ]

    def _views(self, example: Example, step: int) -> list[int]:
        """A row with too few views repeats them, so that every row and every process has as many replies."""
        usable, wanted = self._usable_views(example), self.args.num_views
        draw = self.args.seed, step, example.index
        if self.args.teacher_hears != "same" and 1 < wanted < len(usable):
            # The clean view is always among them. Nothing else would hold the student to what it does on clean speech.
            return [0, *(usable[1 + index] for index in choose_views(len(usable) - 1, wanted - 1, *draw))]
        return [usable[index] for index in choose_views(len(usable), wanted, *draw)]

    def _usable_views(self, example: Example) -> list[int]:
        """The views that the student may hear. The clean one comes first."""
        return list(range(example.row.num_views))

    @property
    def _teacher_scaffold(self) -> str | None:
        return None

    def _teacher_prompt(self, example: Example, view: int, epoch: int = 0) -> SpeechPrompt:
        prompt = example.row.prompt(view, self._teacher_scaffold, epoch)
        if self.args.teacher_hears != "transcript" or not prompt.clips:
            return prompt
        return _last_in_words(prompt, _transcript(example))

    def _check_example(self, example: Example) -> bool:
        super()._check_example(example)
        reader, hears = self.teacher_reader or self.reader, self.args.teacher_hears
        for view in range(example.row.num_views if self.teacher_reader and hears == "same" else 1):
            reader.check(told := self._teacher_prompt(example, view))
        # Tokens are compared, since a transcription model's chat template may drop the user's text.
        ids = (reader.chat if isinstance(reader, TextReader) else reader.family.chat).prompt_ids
        spoken = example.row.prompt(0, self._teacher_scaffold)
        if hears == "transcript" and spoken.clips and ids(told) == ids(_last_in_words(spoken, "")):
            raise ValueError(
                f"{example.label}: the teacher's chat template drops the user's text, so it would not see the "
                "transcript. Set `teacher_hears='clean'`, or give a text model as `teacher_model`."
            )
        disturbed = hears == "clean" and len(self._usable_views(example)) > 1
        return self.teacher_reader is not None or disturbed or ids(told) != ids(example.row.prompt())


def _last_in_words(prompt: SpeechPrompt, transcript: str) -> SpeechPrompt:
    """The transcript is of the clip that varies, which is the last. Any before it are context, and stay audio."""
    return in_words(prompt, [*[None] * (len(prompt.clips) - 1), transcript])


def _same_take(clip: Clip, other: Clip) -> bool:
    """Whether the two are one recording, whatever their recipes then do to it."""
    return clip is other or pack_clip(clip) | {"augment": None} == pack_clip(other) | {"augment": None}


def _transcript(example: Example) -> str:
    """What the row's audio says. A transcription row keeps that in its `solution`."""
    columns = example.columns
    words = [columns.get("transcript")]
    words += accepted_answers(columns.get("solution")) if columns.get("task") == "asr" else []
    for text in words:
        if text is not None and str(text).strip():
            return str(text).strip()
    raise ValueError(
        f"{example.label} has no `transcript`, which the teacher reads in place of the audio. Add one, or name its "
        "column with `columns={'transcript': NAME}`. Recordings alone need `teacher_hears='clean'`."
    )
