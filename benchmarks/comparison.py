"""Both methods and their baselines on real speech, from one small model, with equal numbers of sampled replies.

    TRL_SPEECH_DATA=data OMP_NUM_THREADS=1 python benchmarks/comparison.py

Settings are chosen on the validation split. It prints a table of the test split, and writes comparison.png.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
from datasets import Dataset, concatenate_datasets
from experiment import (
    GAP_BATCH,
    GAP_CANDIDATES,
    GAP_OPTIONS,
    GAP_STEPS,
    MAX_DIGIT_TOKENS,
    MAX_SENTENCE_TOKENS,
    Experiment,
    Scores,
    Settings,
    Train,
    choose,
    from_command_line,
    table,
)
from recordings import GAP

from trl_speech import CrossAcousticGRPOTrainer, SpeechDPOTrainer, SpeechSFTTrainer, group_preferences, rejection_sample
from trl_speech.demo.planting import SCAFFOLD
from trl_speech.rewards import get_awareness_reward, get_invariance_reward, verifiable_reward

EPOCHS, ROWS_A_STEP, GROUP = 2, 4, 16
DIGIT_OPTIONS = {"num_train_epochs": EPOCHS, "train_audio_encoder": True, "warmup_steps": 10}
EXPLORING = 1.6  # a temperature: at 1 the warm-up is so sure of itself that many groups hold a single answer
SFT_CANDIDATES = [{"learning_rate": rate} for rate in (2.5e-4, 5e-4, 1e-3)]
DPO_CANDIDATES = [{"learning_rate": rate} for rate in (2e-5, 1e-4, 5e-4)]
RL_CANDIDATES = [
    {"learning_rate": 5e-4},  # with the trainer's own KL weight and temperature
    *({"learning_rate": rate, "beta": 0.0, "temperature": EXPLORING} for rate in (2.5e-4, 5e-4)),
]
WEIGHTS = [0.30, 0.25]  # VIRBA's, for the verifiable and the invariance reward
GAP_GROUP = 4
COLUMNS = {
    "clean": "Clean digits",
    "disturbed": "Disturbed digits",
    "consistency": "Consistency",
    "awareness": "Awareness",
    "false_alarms": "False alarms",
}


@dataclass(frozen=True)
class Arms:
    """Each method is a `Train`."""

    experiment: Experiment

    def multi_view_sft(self, settings: Settings, seed: int) -> Path:
        options = {"per_device_train_batch_size": ROWS_A_STEP, **DIGIT_OPTIONS}
        return self.experiment.train("sft", SpeechSFTTrainer, partial(self._digits, seed), settings, seed, **options)

    def group_dpo(self, settings: Settings, seed: int) -> Path:
        def sample(folder: Path) -> None:
            """A group for each recording in each epoch, as the other arms have, but all drawn from the warm-up."""
            rows = concatenate_datasets([self._digits(seed + 100 * epoch) for epoch in range(EPOCHS)])
            draws = {"num_generations": GROUP, "max_completion_length": MAX_DIGIT_TOKENS, "temperature": EXPLORING}
            pairs = group_preferences(self.experiment.warm_up, rows, _rewards(), WEIGHTS, seed=seed, **draws)
            pairs.save_to_disk(folder)

        pairs = partial(Dataset.load_from_disk, self.experiment.stage(f"pairs,seed={seed}", sample))
        options = {"per_device_train_batch_size": ROWS_A_STEP, **DIGIT_OPTIONS, "num_train_epochs": 1}
        return self.experiment.train("dpo", SpeechDPOTrainer, pairs, settings, seed, **options)

    def grpo(self, settings: Settings, seed: int, name: str = "ca-grpo", invariance: bool = True, **options) -> Path:
        rows, count = options.pop("rows", partial(self._digits, seed)), 2 if invariance else 1
        options |= {"reward_funcs": _rewards()[:count], "reward_weights": WEIGHTS[:count]}
        options |= {"num_generations": GROUP, "per_device_train_batch_size": ROWS_A_STEP * GROUP}
        options = {"max_completion_length": MAX_DIGIT_TOKENS, **DIGIT_OPTIONS, **options}
        return self.experiment.train(name, CrossAcousticGRPOTrainer, rows, settings, seed, **options)

    def single_view(self, settings: Settings, seed: int, name: str = "single-view", **options) -> Path:
        return self.grpo(settings, seed, name, invariance=False, num_views=1, **options)

    def clean_only(self, settings: Settings, seed: int) -> Path:
        rows = partial(Dataset.from_list, self.experiment.recordings.digits("train"))
        return self.single_view(settings, seed, "clean-only", rows=rows)

    def rft(self, settings: Settings, seed: int) -> Path:
        def kept() -> Dataset:
            draws = {"num_generations": GAP_GROUP, "max_completion_length": MAX_SENTENCE_TOKENS, "seed": seed}
            rewards = [get_awareness_reward(GAP.judge)]
            return rejection_sample(self.experiment.warm_up, self._labelled(seed), rewards, scaffold=SCAFFOLD, **draws)

        return self.experiment.train("rft", SpeechSFTTrainer, kept, settings, seed, **GAP_OPTIONS)

    def scaffolded_grpo(self, settings: Settings, seed: int) -> Path:
        options = {"scaffold": SCAFFOLD, "num_generations": GAP_GROUP, "max_completion_length": MAX_SENTENCE_TOKENS}
        options |= {"reward_funcs": [get_awareness_reward(GAP.judge)], **GAP_OPTIONS}
        rows = partial(self._labelled, seed)
        return self.experiment.train("scaffolded-grpo", CrossAcousticGRPOTrainer, rows, settings, seed, **options)

    def _digits(self, seed: int) -> Dataset:
        return self.experiment.digit_views("train", seed)

    def _labelled(self, seed: int) -> Dataset:
        rows = Dataset.from_list(self.experiment.requests(seed)).select_columns(["prompt", "audio", "cue"])
        return rows.shuffle(seed).select(range(GAP_STEPS * GAP_BATCH // GAP_GROUP))


def _rewards() -> list:
    return [verifiable_reward, get_invariance_reward()]


def plan(experiment: Experiment) -> dict[str, tuple[Train, Settings, Callable[[Path], Scores]]]:
    """Each arm's method, its chosen settings, and what it is scored on. A variant inherits its method's settings."""
    arms = Arms(experiment)
    digits, cues = partial(experiment.score_digits, split="test"), partial(experiment.score_cues, split="test")

    def both(model: Path) -> Scores:
        return digits(model) | cues(model)

    def on_digits(train: Train, candidates: list[Settings]) -> tuple:
        return train, choose(train, candidates, experiment.robustness), digits

    def on_gap(train: Train) -> tuple:
        settings = choose(train, GAP_CANDIDATES, experiment.discernment)
        return train, settings, lambda model: cues(model) | digits(model, disturbed=False)

    def in_sequence(name: str, **options) -> tuple:
        def train(settings: Settings, seed: int) -> Path:
            return experiment.parabridge(settings, seed, name, start=arms.grpo(grpo, seed), **options)

        def merit(model: Path) -> float:
            return experiment.robustness(model) + experiment.discernment(model)

        return train, choose(train, GAP_CANDIDATES, merit), both

    grpo, single = (choose(train, RL_CANDIDATES, experiment.robustness) for train in (arms.grpo, arms.single_view))
    return {
        "Multi-view SFT": on_digits(arms.multi_view_sft, SFT_CANDIDATES),
        "Group-DPO": on_digits(arms.group_dpo, DPO_CANDIDATES),
        "Single-view RL": (arms.single_view, single, digits),
        "Single-view RL, clean speech only": (arms.clean_only, single, digits),
        "CA-GRPO": (arms.grpo, grpo, digits),
        "CA-GRPO, no invariance": (partial(arms.grpo, name="no-invariance", invariance=False), grpo, digits),
        "CA-GRPO, advantages by view": (partial(arms.grpo, name="by-view", advantage_scope="view"), grpo, digits),
        "CA-GRPO, frozen encoder": (partial(arms.grpo, name="frozen-encoder", train_audio_encoder=False), grpo, digits),
        "RFT": on_gap(arms.rft),
        "GRPO under the scaffold": on_gap(arms.scaffolded_grpo),
        "ParaBridge": on_gap(experiment.parabridge),
        "CA-GRPO with the scaffold": (arms.grpo, grpo, partial(cues, scaffold=True)),
        "CA-GRPO, then ParaBridge": in_sequence("sequence"),
        "The same, taught by the warm-up": in_sequence("taught", teacher_model_name_or_path=str(experiment.warm_up)),
    }


def compare(experiment: Experiment, seeds: list[int]) -> dict[str, list[Scores]]:
    start = experiment.warm_up
    results = {
        "Warm-up": [experiment.score_digits(start, "test") | experiment.score_cues(start, "test")],
        "Warm-up with the scaffold": [experiment.score_cues(start, "test", scaffold=True)],
    }
    for name, (train, settings, score) in plan(experiment).items():
        print(f"{name}: {settings}", flush=True)
        results[name] = [score(train(settings, seed)) for seed in seeds]
    return results


def plot(results: dict[str, list[Scores]], path: Path) -> None:
    shown = ["clean", "disturbed", "awareness", "false_alarms"]
    figure, panels = plt.subplots(1, len(shown), figsize=(11, 5.4), sharey=True, layout="constrained")
    for panel, metric in zip(panels, shown, strict=True):
        for place, (name, runs) in enumerate(results.items()):
            if values := [100 * run[metric] for run in runs if metric in run]:
                ours = name in ("CA-GRPO", "ParaBridge", "CA-GRPO, then ParaBridge", "The same, taught by the warm-up")
                panel.barh(place, fmean(values), height=0.7, color="#5b9bd5" if ours else "#c4c9cf")
                panel.plot(values, [place] * len(values), "k.", markersize=4, clip_on=False)
        panel.set(title=f"{COLUMNS[metric]} (%)", xlim=(0, 100))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.supxlabel(
        "A small model with a planted gap, on unseen speakers and noises. A dot is a seed; no dot, not scored.", size=10
    )
    figure.savefig(path, dpi=120)


def main() -> None:
    experiment, args = from_command_line(__doc__)
    results = compare(experiment, args.seeds)
    print(table(results, COLUMNS))
    plot(results, experiment.folder / "comparison.png")


if __name__ == "__main__":
    main()
