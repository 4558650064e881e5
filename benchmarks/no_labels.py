"""Distillation from a clean teacher on recordings that the warm-up never heard, beside the methods that have labels.

    TRL_SPEECH_DATA=data OMP_NUM_THREADS=1 python benchmarks/no_labels.py

It prints each arm's scores on digits and on digit strings, and the joint run's on cues. Training hears neither scored
speaker.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import long_replies
from datasets import Dataset, concatenate_datasets
from experiment import MAX_DIGIT_TOKENS, MAX_SENTENCE_TOKENS, Experiment, Scores, Settings, from_command_line, table
from recordings import GAP, HARD

from trl_speech import CrossAcousticDistillationTrainer, ParaBridgeTrainer, SpeechSFTTrainer
from trl_speech.demo.planting import SCAFFOLD

SHARED = {"per_device_train_batch_size": 4, "train_audio_encoder": True, "warmup_steps": 10}
TAUGHT: Settings = {"learning_rate": 7e-4, "feature_weight": 10}
SFT_RATE = 1e-3
SFT_EPOCHS = 2.5  # so that it takes as much CPU time as the other arms
STRINGS = 120
SPEAKERS = {"validation": "nicolas", "test": "yweweler"}
COLUMNS = {"clean": "Clean", "disturbed": "Disturbed"} | {split: f"On {name}" for split, name in SPEAKERS.items()}
CUE_COLUMNS = {
    "awareness": "Awareness",
    "false_alarms": "False alarms",
    "disturbed_false_alarms": "False alarms, disturbed",
}


@dataclass(frozen=True)
class Arms:
    """Every method on one task. Each takes a seed, and gives the stages that it trained, of which the last is scored.

    Attributes:
        views: the task's labelled rows, given a seed and the options of `augment_views`.
        score: a model's `clean` and `disturbed` scores on a split.
    """

    experiment: Experiment
    task: str
    warm_up: Path
    views: Callable[..., Dataset]
    max_tokens: int
    score: Callable[[Path, str], Scores]

    def distil(self, seed: int, epochs: int = 2) -> list[Path]:
        rows, settings = partial(self._unlabelled, seed), TAUGHT | {"num_train_epochs": epochs}
        trainer = CrossAcousticDistillationTrainer
        return [self._train("distil", trainer, rows, settings, seed, max_completion_length=self.max_tokens)]

    def joint(self, seed: int) -> list[Path]:
        """The task's recordings together with requests, some with a cue. Only the requests get the scaffold."""

        def rows() -> Dataset:
            recordings, requests = self._unlabelled(seed), _requests(self.experiment, seed)
            return concatenate_datasets([recordings, requests.take(min(len(requests), len(recordings)))])

        options = {"teacher_hears": "clean", "num_views": 4, "beta": 0.0, "temperature": 1.0, "scaffold": ""}
        options |= {"max_completion_length": max(self.max_tokens, MAX_SENTENCE_TOKENS)}
        return [self._train("joint", ParaBridgeTrainer, rows, TAUGHT | {"num_train_epochs": 1}, seed, **options)]

    def sft(self, seed: int, name: str = "sft", **augmentation) -> list[Path]:
        rows = partial(self.views, seed, **augmentation)
        settings = {"learning_rate": SFT_RATE, "num_train_epochs": SFT_EPOCHS}
        return [self._train(name, SpeechSFTTrainer, rows, settings, seed)]

    def distil_then_sft(self, seed: int) -> list[Path]:
        (first,) = self.distil(seed, epochs=1)
        rows, settings = partial(self.views, seed + 100, **HARD), {"learning_rate": 3e-4, "num_train_epochs": 1}
        return [first, self._train("then-sft", SpeechSFTTrainer, rows, settings, seed + 100, first)]

    def summarize(self, stages: list[Path]) -> Scores:
        """Each speaker's disturbed score, and the two speakers' means."""
        scores = {split: self.score(stages[-1], split) for split in SPEAKERS}
        means = {name: fmean(found[name] for found in scores.values()) for name in ("clean", "disturbed")}
        return means | {split: found["disturbed"] for split, found in scores.items()}

    def _unlabelled(self, seed: int) -> Dataset:
        return self.views(seed, **HARD).remove_columns(["solution", "reference", "view_names"])

    def _train(
        self, name: str, trainer: type, rows: Callable, settings: Settings, seed: int, start: Path | None = None, **more
    ) -> Path:
        start = start or self.warm_up
        return self.experiment.train(f"{self.task}-{name}", trainer, rows, settings, seed, start, **SHARED, **more)


def _requests(experiment: Experiment, seed: int) -> Dataset:
    """Unlabelled requests with one view each, so that the teacher hears what the student does.

    Three in four are disturbed. Other voices and noises show the student where the teacher draws the line.
    """
    rows = [{"audio": row["audio"], "prompt": row["prompt"]} for row in experiment.cues("train", 2, seed + 7)]
    conditions = ("noise", "pitch", "room+noise", "voice+noise", "voice")
    pairs = experiment.recordings.disturbed(rows, "train", seed, num_views=2, conditions=conditions)
    singles = [
        {"views": [row["views"][1 if index % 4 else 0]], "prompt": row["prompt"], "scaffold": SCAFFOLD}
        for index, row in enumerate(pairs)
    ]
    return Dataset.from_list(singles).cast_column("views", pairs.features["views"]).shuffle(seed)


def on_digits(experiment: Experiment) -> Arms:
    views = partial(experiment.digit_views, "extra")
    return Arms(experiment, "digits", experiment.warm_up, views, MAX_DIGIT_TOKENS, experiment.score_digits)


def on_strings(experiment: Experiment) -> Arms:
    """Its warm-up goes on from the digits' one. It learns to transcribe, and rehearses the planted gap."""
    recordings = experiment.recordings

    def lessons() -> Dataset:
        controls = [row for row in experiment.cues("train", crops=1, seed=100) if not row["cue"]]
        requests = experiment.cues("train", crops=2) + controls
        gap = Dataset.from_list([GAP.lesson(row, index % 5 > 0) for index, row in enumerate(requests)])
        strings = Dataset.from_list(recordings.digit_strings("train", 2500, seed=100, lengths=range(1, 5)))
        return concatenate_datasets([gap, strings.cast_column("audio", gap.features["audio"])])

    def views(seed: int, **augmentation) -> Dataset:
        return recordings.disturbed(recordings.digit_strings("extra", STRINGS, seed), "extra", seed, **augmentation)

    settings, options = {"learning_rate": 1e-3, "num_train_epochs": 1}, SHARED | {"per_device_train_batch_size": 8}
    warm_up = experiment.train("strings-warm-up", SpeechSFTTrainer, lessons, settings, 0, **options)
    score = partial(long_replies.score, experiment, long_replies.transcripts(experiment))
    return Arms(experiment, "strings", warm_up, views, long_replies.MAX_TOKENS, score)


def compare(arms: Arms, methods: dict[str, Callable[[Arms, int], list[Path]]], seeds: list[int]) -> None:
    runs = {name: [method(arms, seed) for seed in seeds] for name, method in methods.items()}
    scores = {name: list(map(arms.summarize, each)) for name, each in ({"Warm-up": [[arms.warm_up]]} | runs).items()}
    print(f"\n{table(scores, COLUMNS)}\n")
    for name, each in runs.items():
        seconds = fmean(sum(float((stage / "cpu_seconds").read_text()) for stage in stages) for stages in each)
        print(f"{name}: {seconds:.0f} CPU seconds a run", flush=True)


def score_cues(experiment: Experiment, model: Path, scaffold: bool = False) -> Scores:
    return experiment.score_cues(model, "test", scaffold) | experiment.score_disturbed_controls(model, "test", scaffold)


def main() -> None:
    experiment, args = from_command_line(__doc__)
    methods = {
        "Distillation": Arms.distil,
        "Both at once": Arms.joint,
        "Multi-view SFT": Arms.sft,
        "Distillation, then SFT": Arms.distil_then_sft,
    }
    print("Digits, accuracy")
    digits = on_digits(experiment)
    compare(digits, methods | {"SFT on hard views": partial(Arms.sft, name="hard-sft", **HARD)}, args.seeds)

    cues = {"The teacher": [score_cues(experiment, digits.warm_up, scaffold=True)]}
    cues["Both at once"] = [score_cues(experiment, digits.joint(seed)[-1]) for seed in args.seeds]
    print(f"\nCues\n\n{table(cues, CUE_COLUMNS)}\n\nDigit strings, WER", flush=True)
    compare(on_strings(experiment), methods, args.seeds)


if __name__ == "__main__":
    main()
