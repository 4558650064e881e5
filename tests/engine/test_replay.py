"""The decoding that a GPU does, on a CPU: a cache of fixed length, and steps replayed from a recording."""

import pytest
import torch
from peft import get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import stock
from tests.tiny import TEXT, noise, qwen2_audio
from tests.tiny_families import build
from tests.training import lora, shake
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine.decoding import graphs, linears, loop
from trl_speech.engine.decoding.sampler import SamplingParams
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.models.loading import load_family

PROMPTS = [SpeechPrompt(stock.ask("What?"), (noise(seconds, seed),)) for seed, seconds in enumerate([0.5, 0.5, 1.3])]


class Graph(TorchDispatchMode):
    """Replays operators on the memory that they had when they were recorded, and runs no Python, as a CUDA graph."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value on the host"
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for function, args, kwargs, recorded in self.calls:
            for kept, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    """Turns the GPU's choices on, and lists each recording with its batch size."""

    def record(replayed):
        with Graph() as graph:
            replayed._output = replayed._step(*replayed._inputs)
        made.append((len(replayed._inputs[0]), graph))
        return graph

    made, samples_per_row = [], loop._samples_per_row
    monkeypatch.setattr(graphs.Replayed, "_record", record)
    monkeypatch.setattr(loop, "_as_tree", lambda network, sampling: False)
    monkeypatch.setattr(loop, "can_capture", lambda network: True)
    monkeypatch.setattr(loop, "_samples_per_row", lambda p, limit, _: samples_per_row(p, limit, torch.device("cuda")))
    monkeypatch.setattr(loop, "_FIRST_STEPS", 12)
    monkeypatch.setattr(linears, "_by_columns", linears._by_rows)
    return made


@pytest.mark.parametrize("window", [None, 20, 120])
@pytest.mark.parametrize("stops", [[0], list(range(0, 256, 23))])
def test_replayed_decoding_equals_stock_generate_as_the_cache_grows(recordings, stops, window):
    windows = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1} if window else {}
    model, processor = qwen2_audio(TEXT | windows)
    family, options = load_family(model, processor), {"max_new_tokens": 60, "eos_token_id": stops}
    prompts = [PROMPTS[i] for i in (0, 1, 0, 2, 0, 1)]
    params = SamplingParams(do_sample=False, **options)
    ours = loop.sample(Network(model, family), PromptReader(family).read(prompts), params)
    banned = family.media_token_ids()
    theirs = {
        p: stock.greedy(model, processor, p.messages, p.clips, suppress_tokens=banned, **options) for p in PROMPTS
    }
    assert ours == [theirs[prompt] for prompt in prompts]
    assert recordings and (stops != [0] or (len(recordings) >= 3 and all(g.replays > 1 for _, g in recordings)))


@pytest.mark.parametrize("name", ["qwen3_asr", "glmasr", "musicflamingo", "vibevoice_asr", "moss", "omniasr"])
def test_the_generic_models_that_a_gpu_records_can_be_replayed(recordings, name):
    tiny, options = build(name), {"max_new_tokens": 20, "eos_token_id": [0]}
    family = load_family(tiny.model, tiny.processor)
    params = SamplingParams(do_sample=False, **options)
    ours = loop.sample(Network(tiny.model, family), PromptReader(family).read(PROMPTS[1:]), params)
    assert ours == [tiny.greedy(p, suppress_tokens=family.media_token_ids(), **options) for p in PROMPTS[1:]]
    assert recordings


@pytest.mark.parametrize("seed", range(3))
def test_replayed_samples_see_only_themselves_while_others_retire(recordings, seed):
    model, processor = qwen2_audio()
    family = load_family(model, processor)
    model = shake(get_peft_model(model, lora(target_modules=".*language_model.*_proj")), seed)
    prompts, stops = [prompt for prompt in PROMPTS for _ in range(5)], list(range(0, 256, 19))
    torch.manual_seed(seed)
    params = SamplingParams(60, stops, top_k=2, temperature=5.0)
    replies = loop.sample(Network(model, family), PromptReader(family).read(prompts), params)
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = stock.logits(model, processor, prompt.messages, prompt.clips, reply).detach()
        logits[:, family.media_token_ids()] = -torch.inf
        assert (logits.topk(2).indices == torch.tensor(reply)[:, None]).any(1).all()
        assert not set(reply[:-1]) & set(stops) and (reply[-1] in stops or len(reply) == 60)
    sizes = [size for size, _ in recordings]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < sizes[0]


def test_the_fused_norm_is_the_models_own():
    norm = shake(qwen2_audio()[0].model.language_model.norm)
    states = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(linears._fused_norm(norm.weight, norm.variance_epsilon, states), norm(states))
