"""The demo's stages, from composing the model to the report."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from .. import CrossAcousticGRPOTrainer, ParaBridgeTrainer, SpeechSFTTrainer, evaluate
from ..evaluation import Evaluation, build_report
from ..extras import require
from ..rewards import get_invariance_reward, verifiable_reward
from . import questions, small
from .planting import SCAFFOLD
from .questions import GAP

_MAX_TOKENS = 8
_BATCH = 8
_TRAIN_VIEWS = ["noise", "room+noise", "voice+noise"]
# The student takes a kind of sound that it has never heard for an alarm, so this stage has every kind.
_UNLABELLED_VIEWS = [*_TRAIN_VIEWS, "babble", "voice+telephone"]
_TEST_VIEWS = {"noise": "noise", "noisy room": "room+noise", "babble": "babble", "noisy call": "noise+telephone"}


@dataclass(frozen=True)
class Budget:
    """How many times each question is spoken, and each stage's steps."""

    train_takes: int = 6
    test_takes: int = 3
    warm_up_steps: int = 200
    grpo_steps: int = 40
    parabridge_steps: int = 80


@dataclass(frozen=True)
class Outcome:
    """The model after each stage, by the stage's name, on the disturbed `views` and on the `cues`."""

    views: dict[str, Evaluation]
    cues: dict[str, Evaluation]
    report: Path


def run_demo(folder: Path, seed: int, budget: Budget, announce: Callable[[str], None]) -> Outcome:
    """Train and evaluate in `folder`, which is new or empty. `announce` is told of each stage as it starts."""
    if any(folder.glob("*")):
        raise FileExistsError(f"{folder} is not empty. Remove it, or choose another `--output_dir`.")
    require("piper", "piper")  # before anything is written, so that the same command works once it is installed

    announce(f"Composing whisper-tiny and the first {small.DECODER_LAYERS} layers of SmolLM2-135M-Instruct")
    base = small.compose(folder / "models/base", seed)
    models: dict[str, Path] = {}

    def stage(name: str, trainer_class: Any, rows: Dataset, **options: Any) -> None:
        """Each stage goes on from the one before."""
        start, output_dir = [base, *models.values()][-1], folder / "models" / name.lower()
        options = {"seed": seed, "per_device_train_batch_size": _BATCH, **options}
        models[name] = small.train(trainer_class, start, rows, output_dir, **options)

    announce("Speaking the questions: two voices to train on, and a third to test on")
    train = questions.speak(folder / "data/train", "train", budget.train_takes, seed)
    test = questions.speak(folder / "data/test", "test", budget.test_takes, seed)

    announce("Warming up on clean speech, and planting a gap: the model acts on an alarm only when told to listen")
    alarms = questions.with_cues(train, folder / "data/train-alarms", seed)
    lessons = Dataset.from_list(GAP.lessons(alarms + train, budget.warm_up_steps * _BATCH, seed))
    stage(
        "Warm-up",
        SpeechSFTTrainer,
        lessons,
        learning_rate=2e-3,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
    )

    announce("CA-GRPO: rewarding the right answer, and the same answer, across four views of each question")
    stage(
        "CA-GRPO",
        CrossAcousticGRPOTrainer,
        questions.disturbed(train, _TRAIN_VIEWS, seed),
        reward_funcs=[verifiable_reward, get_invariance_reward()],
        reward_weights=[0.30, 0.25],
        max_steps=budget.grpo_steps,
        learning_rate=2.5e-4,
        per_device_train_batch_size=48,
        max_completion_length=_MAX_TOKENS,
    )

    announce("ParaBridge, with no labels: the teacher hears clean audio and is told to listen, and the student is not")
    # Where noise hides the beeps, the student goes by how common alarms are. So only one clip in five has them.
    unlabelled = [row for index, row in enumerate(alarms) if not row["cue"] or index % 4 == 0] + train
    stage(
        "ParaBridge",
        ParaBridgeTrainer,
        questions.disturbed(unlabelled, _UNLABELLED_VIEWS, seed + 2, num_views=4).select_columns("views"),
        scaffold=SCAFFOLD,
        teacher_hears="clean",
        num_views=4,
        # CA-GRPO rewards ignoring the sound, which wears away what the scaffold brings out. The warm-up still has it.
        teacher_model_name_or_path=str(models["Warm-up"]),
        feature_weight=10,
        beta=0.0,
        temperature=1.0,
        max_steps=budget.parabridge_steps,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        max_completion_length=_MAX_TOKENS,
    )

    announce("Evaluating on the unseen voice, with unseen noise and alarms")
    return _evaluate(models, test, folder, seed + 1)


def _evaluate(models: dict[str, Path], recordings: list[dict[str, Any]], folder: Path, seed: int) -> Outcome:
    disturbed = questions.disturbed(recordings, list(_TEST_VIEWS.values()), seed)
    disturbed = disturbed.map(lambda _: {"view_names": ["clean", *_TEST_VIEWS]})
    # A false alarm can come from a pause, from noise or from plain speech, so the controls have all three.
    cued = questions.with_cues(recordings, folder / "data/test-alarms", seed) + [
        row | {"cue": ""} for row in recordings
    ]
    alarms = questions.disturbed(cued, list(_TEST_VIEWS.values()), seed, num_views=2)
    alarms = alarms.select_columns(["views", "transcript", "cue"]).map(lambda _: {"view_names": ["clean", "disturbed"]})
    options: dict[str, Any] = {"max_completion_length": _MAX_TOKENS, "batch_size": 32, "embedding_model": None}
    views, cues, folders = {}, {}, {}
    for name, model in models.items():
        first, second = folders[name] = [folder / "eval" / model.name / part for part in ("views", "cues")]
        views[name] = evaluate(model, disturbed, first, dataset_name="questions", **options)
        cues[name] = evaluate(
            model, alarms, second, dataset_name="alarms", judge=GAP.judge, scaffold=SCAFFOLD, **options
        )
    report = build_report(folders, folder / "report.html", title="Demo: a small model with a planted gap")
    return Outcome(views, cues, report)
