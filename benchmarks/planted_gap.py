"""ParaBridge on real voices: plant a perception-behaviour gap, then close it with no labels.

TRL_SPEECH_DATA=data OMP_NUM_THREADS=1 python benchmarks/planted_gap.py
"""

from pathlib import Path

from experiment import GAP_CANDIDATES, Scores, choose, from_command_line, table

COLUMNS = {
    "awareness": "Awareness",
    "child": "Child",
    "baby": "Baby",
    "false_alarms": "False alarms",
    "clean": "Digits",
}


def main() -> None:
    experiment, args = from_command_line(__doc__)

    def score(model: Path) -> Scores:
        return experiment.score_cues(model, "test") | experiment.score_digits(model, "test", disturbed=False)

    settings = choose(experiment.parabridge, GAP_CANDIDATES, experiment.discernment)
    arms = {
        "Starting model": [score(experiment.warm_up)],
        "With the scaffold (the teacher)": [experiment.score_cues(experiment.warm_up, "test", scaffold=True)],
    }
    for teacher, name in {"frozen": "parabridge", "live": "live-teacher"}.items():
        models = [experiment.parabridge(settings, seed, name, teacher=teacher) for seed in args.seeds]
        arms[f"ParaBridge, {teacher} teacher"] = list(map(score, models))
    print(f"{settings}\n\n{table(arms, COLUMNS)}")


if __name__ == "__main__":
    main()
