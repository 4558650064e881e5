"""The audio path against the stock processor, forward and `generate`, for every family."""

import random

import pytest
import torch

from tests import stock
from tests.tiny import noise
from tests.tiny_families import FAMILIES, OMNI, build
from tests.tiny_generic import GENERIC, SLOW
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine.decoding.loop import sample
from trl_speech.engine.decoding.sampler import SamplingParams
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.engine.scoring.log_probs import ForwardPass, score
from trl_speech.models.loading import load_family

EVERY = FAMILIES + GENERIC + SLOW
# For what no family's adapter has a part in.
one_family = pytest.mark.parametrize("tiny", ["qwen2_audio"], indirect=True)


@pytest.fixture(params=EVERY)
def tiny(request, stand_ins):
    return build(request.param)


@pytest.fixture
def family(tiny):
    return load_family(tiny.model, tiny.processor)


def mixed_prompts(tiny):
    # Stock Qwen3-Omni pads one of these two to the other. At 31 frames that padding does not reach its tokens.
    two = (noise(0.31, 4), noise(2.011, 5))[: tiny.clips_per_turn]
    return [
        SpeechPrompt(stock.ask("What?"), (noise(1, 1),)),
        SpeechPrompt(stock.ask("What?"), (noise(1, 2),)),
        SpeechPrompt(stock.ask("And this one?"), (noise(6.03, 3),)),
        SpeechPrompt(stock.ask("Compare.", clips=len(two)), two),
        SpeechPrompt(stock.ask("No audio here.", clips=0)),
    ]


def random_reply(rng, length):
    """Ids that are plain bytes in every family's vocabulary."""
    return [rng.randrange(40, 256) for _ in range(length)]


@pytest.mark.parametrize(
    ("tiny", "checkpointing", "backend"),
    [(name, True, None) for name in EVERY] + [(name, False, "eager") for name in ("qwen2_audio", *OMNI)],
    indirect=["tiny"],
)
def test_log_probs_and_gradients_equal_the_stock_forward(tiny, family, checkpointing, backend):
    model = tiny.model
    if backend:
        model.set_attn_implementation(backend)
    model.train()
    if checkpointing:
        model.supports_gradient_checkpointing = True
        model.activation_checkpointing_enable()
    rng = random.Random(0)
    pairs = [(prompt, random_reply(rng, length)) for prompt in mixed_prompts(tiny) for length in (1, 7, 180)]
    # Replies that leave one another at any point, end within one another, or are the same.
    pairs += [(p, r[: rng.randrange(len(r))] + random_reply(rng, rng.choice([1, 2]))) for p, r in pairs[:6] * 2]
    pairs += [(p, r[:3] + random_reply(rng, 170)) for p, r in pairs[1:3]] + [(p, r[:5]) for p, r in pairs[:3]]
    rng.shuffle(pairs)
    weights = torch.randn(len(pairs), max(len(reply) for _, reply in pairs), generator=torch.Generator().manual_seed(0))

    prompts = PromptReader(family).read([prompt for prompt, _ in pairs])
    ours = score(Network(model, family, reuse_encoder=False), prompts, [reply for _, reply in pairs]).log_probs
    (ours * weights).sum().backward()
    our_gradients = stock.gradients(model)

    for row, weight, (prompt, reply) in zip(ours, weights, pairs, strict=True):
        theirs = tiny.log_probs(prompt, reply)
        torch.testing.assert_close(row[: len(reply)], theirs, rtol=1e-4, atol=1e-5)
        assert not row[len(reply) :].any()
        (theirs * weight[: len(reply)]).sum().backward()
    their_gradients = stock.gradients(model)
    head = ["lm_head"] * ("lm_head.weight" in their_gradients)
    for part in (*family.encoders * family.encoder_trains, *family.projector, *family.decoder_parts, *head):
        mine, expected = ({k: v for k, v in g.items() if part in k} for g in (our_gradients, their_gradients))
        assert stock.relative_error(mine, expected) < 1e-4, part


@one_family
def test_what_replies_begin_with_passes_through_the_model_once(tiny, family):
    first, second = PromptReader(family).read(mixed_prompts(tiny)[:2])
    replies = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7], [1, 2], [1, 2, 3, 6, 8, 9], []]
    layout = ForwardPass(Network(tiny.model, family), [first] * 4 + [second], replies).layout
    assert layout.ids.tolist() == [*first.ids, 1, 2, 3, 4, 6, 8]


def test_every_clip_length_gives_the_stock_tokens_and_scores(tiny, family):
    lengths = [family.min_samples, 1000, 15999, 16000, 16001, 16160, 32000, 32160, 32320, 32480, 479700, 480000]
    lengths += [480001, 480321, 500000] if family.heard_samples(500000) == 500000 else []
    lengths = [lengths[0], *lengths[3::2]] if family.projects_each_clip else lengths
    prompts = [SpeechPrompt(stock.ask(), (noise(length / 16000),)) for length in lengths]
    read = PromptReader(family).read(prompts)
    with torch.no_grad():
        ours = score(Network(tiny.model, family), read, [[55, 56]] * len(read)).log_probs
        for length, prompt, row in zip(lengths, read, ours, strict=True):
            assert prompt.ids == tiny.prompt_ids(prompt.source), length
            if length > family.min_samples:  # stock Qwen2-Audio takes a lone placeholder for an unexpanded one
                torch.testing.assert_close(row, tiny.log_probs(prompt.source, [55, 56]), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("seed", range(2))
def test_a_reply_scores_the_same_in_any_batch(tiny, family, seed):
    rng = random.Random(seed)
    distinct = [
        SpeechPrompt(
            stock.ask("abc"[: rng.randrange(1, 4)], clips=count),
            tuple(noise(rng.uniform(0.03, 4), rng.randrange(99)) for _ in range(count)),
        )
        for count in rng.choices(range(tiny.clips_per_turn + 1), k=5)
    ]
    prompts = PromptReader(family).read(rng.choices(distinct, k=12))
    replies = [random_reply(rng, rng.choice([1, 2, 9, 150])) for _ in prompts]
    with torch.no_grad():
        network = Network(tiny.model, family, reuse_encoder=False)
        together = score(network, prompts, replies).log_probs
        for row, prompt, reply in zip(together, prompts, replies, strict=True):
            alone = score(network, [prompt], [reply]).log_probs[0]
            torch.testing.assert_close(row[: len(reply)], alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("tiny", "options"),
    [(name, {}) for name in EVERY]
    + [("qwen2_audio", o) for o in ({"repetition_penalty": 1.3}, {"min_new_tokens": 150}, {"no_repeat_ngram_size": 2})],
    indirect=["tiny"],
)
def test_greedy_decoding_equals_stock_generate(tiny, family, options):
    stops = list(range(0, 256, 23))  # replies end at different steps
    options = {"max_new_tokens": 150, "eos_token_id": stops, **options}
    distinct = mixed_prompts(tiny)
    prompts = [distinct[i] for i in (0, 1, 0, 2, 3, 0, 4, 1, 2, 0, 0)]
    ours = sample(
        Network(tiny.model, family), PromptReader(family).read(prompts), SamplingParams(do_sample=False, **options)
    )
    theirs = {prompt: tiny.greedy(prompt, suppress_tokens=family.media_token_ids(), **options) for prompt in distinct}
    assert ours == [theirs[prompt] for prompt in prompts]
    assert "min_new_tokens" in options or len({len(reply) for reply in ours}) > 1


def test_samples_that_share_a_cache_row_see_only_themselves(tiny, family):
    prompts = [prompt for prompt in mixed_prompts(tiny)[1:4] for _ in range(5)]
    torch.manual_seed(0)
    sampling = SamplingParams(80, list(range(0, 256, 31)), top_k=2, temperature=5.0)
    replies = sample(Network(tiny.model, family), PromptReader(family).read(prompts), sampling)
    assert len({tuple(reply) for reply in replies}) > 10
    with torch.no_grad():
        for prompt, reply in zip(prompts, replies, strict=True):
            logits = tiny.logits(prompt, reply)
            logits[:, [index for index in family.media_token_ids() if index < logits.shape[1]]] = -torch.inf
            assert (logits.topk(2).indices == torch.tensor(reply)[:, None]).any(1).all()


@one_family
def test_samples_follow_the_tempered_distribution(tiny, family):
    prompt = mixed_prompts(tiny)[0]
    torch.manual_seed(0)
    prompts = PromptReader(family).read([prompt] * 6000)
    drawn = sample(Network(tiny.model, family), prompts, SamplingParams(1, [], temperature=0.4))
    with torch.no_grad():
        logits = tiny.logits(prompt, [0])[0]
    logits[family.media_token_ids()] = -torch.inf
    seen = torch.bincount(torch.tensor(drawn)[:, 0], minlength=len(logits)) / len(drawn)
    assert (seen - (logits / 0.4).softmax(-1)).abs().max() < 0.02


@one_family
def test_logits_that_are_not_finite_stop_the_run(tiny, family):
    tiny.model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(Network(tiny.model, family), PromptReader(family).read(mixed_prompts(tiny)), SamplingParams(4, [0]))
