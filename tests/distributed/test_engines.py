"""Two CPU processes under each real engine give the update of one process."""

from functools import cache

import pytest

from tests import stock
from tests.distributed.launching import launch
from tests.distributed.worker import INTERRUPTED, RESUMED, SCENARIOS
from tests.tiny import text_checkpoint
from tests.tiny_families import checkpoint, shipping_checkpoint
from tests.training import trained_adapter
from trl_speech.models.loading import load_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_ins")]


def prepare(folder):
    for name in ("qwen2_audio", "qwen2_5_omni", "qwen3_omni", "gemma4", "qwen3_asr"):
        checkpoint(name, folder / name)
    shipping_checkpoint("granite_speech", folder / "granite_speech")
    text_checkpoint(folder / "text", special_tokens=[])
    trained_adapter(folder / "qwen2_audio", modules_to_save=["multi_modal_projector"]).save_pretrained(
        folder / "adapter"
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    prepare(folder)
    launch("worker", "single", folder, processes=None)
    return folder


@cache
def saved(folder):
    return dict(load_model(folder).requires_grad_(False).named_parameters())


def errors(folder, engine, name):
    """Against the size of the one-process run's second update, which is small beside the weights."""
    first, expected = (saved(folder / "single" / name / part) for part in ("checkpoint-1", "final"))
    for part in ["final", "resumed"] if name in RESUMED else ["final"]:
        ours = saved(folder / engine / name / part)
        assert set(ours) == set(expected)
        yield stock.relative_error(*({key: w[key] - first[key] for key in first} for w in (ours, expected)))


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp2"])
def test_two_processes_give_the_one_process_update(folder, engine):
    if engine.startswith("zero"):
        pytest.importorskip("deepspeed")
    launch("worker", engine, folder)
    assert {name: found for name in SCENARIOS if not max(found := list(errors(folder, engine, name))) < 1e-3} == {}
    assert_interrupted_run_resumed(folder / engine)


def assert_interrupted_run_resumed(runs):
    assert stock.relative_error(saved(runs / "interrupted" / "resumed"), saved(runs / INTERRUPTED / "final")) < 1e-7


def test_fsdp_on_one_process_gives_the_plain_update(folder):
    names = [INTERRUPTED, "parabridge-full", "sft-lora", "dpo-full"]
    launch("worker", "fsdp2", folder, *names, processes=1)
    assert max(error for name in names for error in errors(folder, "fsdp2-alone", name)) < 1e-3
    assert_interrupted_run_resumed(folder / "fsdp2-alone")
