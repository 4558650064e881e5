"""Rows that do not fill a batch are never lost in silence."""

import pytest

from tests.training import REPLIES, Recorder, build_trainer, clip, dataset, views_dataset


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("grpo", {"per_device_train_batch_size": 8, "steps_per_generation": 2}),
        ("parabridge", {"gradient_accumulation_steps": 2}),
        ("sft", {"per_device_train_batch_size": 4, "dataloader_drop_last": True}),
    ],
)
def test_too_few_rows_for_one_batch_are_refused(tiny_model, tmp_path, method, options, streamed):
    data = views_dataset(3, **REPLIES)
    trainer = build_trainer(method, tiny_model, tmp_path, data.to_iterable_dataset() if streamed else data, **options)
    for start in (trainer.train, trainer.dry_run):
        with pytest.raises(ValueError, match=r"has 3 row\(s\), and a batch takes 4\."):
            start()


def test_a_stream_that_ends_after_its_checked_rows_and_before_a_batch_is_refused(tiny_model, tmp_path):
    data = dataset(*[{"audio": clip(0.1, 0)}] * 65).to_iterable_dataset()
    trainer = build_trainer("parabridge", tiny_model, tmp_path, data, per_device_train_batch_size=66)
    for start in (trainer.train, trainer.dry_run):
        with pytest.raises(ValueError, match="before it filled one batch"):
            start()


def test_the_summary_counts_the_rows_that_an_epoch_leaves_out(tiny_model, tmp_path, capsys):
    recorder = Recorder()
    options = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 12, "reward": recorder}
    build_trainer("grpo", tiny_model, tmp_path, views_dataset(5), **options).train()
    assert sum(len(set(call["group_id"])) for call in recorder.calls) == 3
    assert "leaves out 2 of the rows" in capsys.readouterr().out
