"""Calibrate the proof at load: how far honest and faulty engines are from the stock forward, on 30-layer models.

    python -m benchmarks.proof      # needs TRL_SPEECH_DATA

One decoder is SmolLM2-135M-Instruct and the other has its shape and random weights. Both hear through whisper-tiny.
"""

import copy
import json
import os
import time
from pathlib import Path

import pytest
import torch

import trl_speech
from tests import planted, stock
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine.network import Network
from trl_speech.engine.proof import TOLERANCES, compare, find_fault
from trl_speech.models.loading import load_family

QUESTIONS = ["", "What do you hear?", "Is the speaker a child? Give your reasons.", "Transcribe it."]
FAULTS = [planted.wrong_scale, planted.shifted_positions, planted.dropped_clip]


def prompts():
    folder = Path(os.environ["TRL_SPEECH_DATA"], "speechocean762")
    rows = map(json.loads, (folder / "test.jsonl").read_text().splitlines()[::9])
    clips = [str(folder / row["audio"]) for row in rows]
    return [SpeechPrompt(stock.ask(text), (clip,)) for text, clip in zip(QUESTIONS * 2, clips, strict=False)]


def with_random_decoder(model):
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    for weight in model.model.language_model.parameters():
        torch.nn.init.normal_(weight, std=0.04) if weight.ndim > 1 else torch.nn.init.ones_(weight)
    return model


def main():
    real, processor = trl_speech.compose_speech_model("openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = prompts()
    for name, model in {"SmolLM2": real, "random": with_random_decoder(real)}.items():
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            network = Network(copy.deepcopy(model).to(dtype), load_family(model, processor))
            start = time.process_time()
            honest = [compare(network, row) for row in rows]
            seconds, limit = (time.process_time() - start) / len(rows), TOLERANCES[dtype]
            worst = {part: max(getattr(found, part) for found in honest) for part in ("embeddings", "log_probs")}
            print(f"{name}, {dtype}: at most {worst} of {limit}, over {len(rows)} rows, in {seconds:.1f} s each")
            for plant in FAULTS if dtype == torch.bfloat16 else ():
                with pytest.MonkeyPatch.context() as patch:
                    plant(patch, type(network.family))
                    caught = sum(find_fault(network, row) is not None for row in rows)
                print(f"  {plant.__name__}: caught on {caught} of {len(rows)} rows", flush=True)


if __name__ == "__main__":
    main()
