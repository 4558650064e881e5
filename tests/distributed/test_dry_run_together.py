"""Two processes take a dry run together, and log one table. This is also their script."""

import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate.utils import gather_object

from tests.distributed.launching import launch, settle
from tests.distributed.worker import GROUPS, allow_fsdp_on_cpu, engine_options
from tests.training import build_trainer, lora, weights


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2"])
def test_two_processes_agree_on_a_dry_run(tiny_model, tmp_path, engine):
    if engine == "zero3":
        pytest.importorskip("deepspeed")
    assert launch("test_dry_run_together", engine, tiny_model, tmp_path).count("Time for the run") == 1


def work(engine, model, folder):
    def make(name):
        options = {"max_steps": 3, "per_device_train_batch_size": 6, "log_completions": True, **engine_options(engine)}
        options |= {"eval_data": GROUPS, "eval_strategy": "epoch", "per_device_eval_batch_size": 4}
        return build_trainer("grpo", model, folder / name, GROUPS, lora(), **options)

    trainer = make("dry")
    result = trainer.dry_run(steps=2)
    trainer.accelerator.wait_for_everyone()
    assert result.steps == 3 and len(result.replies) == 2 * 12 and not (folder / "dry").exists()
    assert len(set(gather_object([(result.run_seconds, result.peak_bytes)]))) == 1
    trainer.accelerator.wait_for_everyone()
    if engine != "ddp":
        for name, weight in trainer.model.named_parameters():
            shard = weight.to_local() if engine == "fsdp2" else weight.ds_tensor
            assert "lora_B" not in name or not shard.any()
        with pytest.raises(RuntimeError, match="new trainer"):
            trainer.train()
        return
    trainer.train()
    plain = make("plain")
    plain.train()
    torch.testing.assert_close(weights(trainer.model), weights(plain.model), rtol=0, atol=0)
    trainer.accelerator.wait_for_everyone()
    table = pd.read_parquet(folder / "dry" / "completions" / "completions_00001.parquet")
    assert list(table["row"].value_counts()) == [4, 4, 4]


if __name__ == "__main__":
    if sys.argv[1] == "fsdp2":
        allow_fsdp_on_cpu()
    work(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    settle()
