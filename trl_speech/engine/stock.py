"""The slow path: the model's own forward and `generate`, with one sequence a row."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig

from ..models.chat import is_per_token
from ..models.family import on_device
from ..models.modes import overriding, without_dropout
from .decoding.sampler import SamplingParams
from .network import Network
from .prompts import Prompt

Pair = tuple[Prompt, tuple[int, ...]]


def stock_logits(
    network: Network, prompts: Sequence[Prompt], replies: Sequence[Sequence[int]], router: bool = False
) -> tuple[dict[Pair, Tensor], Tensor | None]:
    """The (tokens, vocabulary) logits that predict each distinct reply, and with `router` the load-balancing loss.

    The result may hold further pairs. They must join the graph, so that every weight gets a gradient on every process.
    """
    groups: dict[Prompt, list[tuple[int, ...]]] = defaultdict(list)
    for prompt, reply in dict.fromkeys(zip(prompts, map(tuple, replies), strict=True)):
        if reply:
            groups[prompt].append(reply)
    logits, losses = dict[Pair, Tensor](), []
    options = {"output_router_logits": True} if router else {}
    for prompt in _in_step(network, [*groups], audible=any(prompt.sounds for prompt in prompts)):
        own = groups.get(prompt, [(0,)])
        width = max(map(len, own))
        # The padding comes last, where a causal model never looks.
        continued = torch.tensor([reply[:-1] + (0,) * (width - len(reply)) for reply in own], dtype=torch.long)
        output = stock_forward(network, prompt, continued, **options)
        rows = output.logits[:, -width:].to(network.device)
        logits |= {(prompt, reply): row[: len(reply)] for reply, row in zip(own, rows, strict=True)}
        if router and getattr(output, "aux_loss", None) is not None:
            losses.append(output.aux_loss * (len(own) / len(prompts) if prompt in groups else 0))
    return logits, sum(losses, torch.zeros((), device=network.device)) if router else None


def stock_forward(network: Network, prompt: Prompt, continued: Tensor, **options: Any) -> Any:
    """The model's output for the prompt, followed by each row of (rows, tokens) `continued`."""
    inputs = _repeated(network, prompt, len(continued))
    ids = torch.cat([inputs["input_ids"], continued.to(network.device)], dim=1)
    inputs |= {name: pad(value, (0, continued.shape[1])) for name, value in inputs.items() if is_per_token(name)}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if "logits_to_keep" in inspect.signature(type(network.model).forward).parameters:
        options["logits_to_keep"] = continued.shape[1] + 1
    with _as_stock(network):
        return network.model.forward(**inputs, use_cache=False, **options)  # we are already within its `__call__`


def stock_sample(network: Network, prompts: Sequence[Prompt], sampling: SamplingParams) -> list[list[int]]:
    """One reply for each entry of `prompts`, with the token that ended it."""
    stops = torch.tensor(sampling.eos_token_id).reshape(-1).tolist()
    greedy = not sampling.do_sample or sampling.temperature == 0
    settings = {name: value for name, value in asdict(sampling).items() if value is not None}
    for unused in ("prompt_lookup_num_tokens", *(("temperature", "top_k", "top_p", "min_p", "typical_p") * greedy)):
        settings.pop(unused, None)
    settings = ({} if greedy else {"top_k": 0}) | settings | {"do_sample": not greedy, "eos_token_id": stops or None}
    settings["suppress_tokens"] = [*network.banned_ids(), *(sampling.suppress_tokens or [])]
    config = GenerationConfig(**settings, use_cache=True, pad_token_id=next(iter(stops), 0))

    counts, drawn = Counter(prompts), {}
    # `generate` would fill every setting that ours leaves open from the checkpoint's.
    with overriding(network.model, generation_config=GenerationConfig()), _as_stock(network):
        for prompt in _in_step(network, [*counts], audible=False):
            inputs = _repeated(network, prompt, 1 if greedy else counts[prompt] or 1)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            ids = network.model.generate(**inputs, generation_config=config, synced_gpus=network.lockstep)
            drawn[prompt] = ids[:, len(prompt.ids) :].tolist()
    replies = [drawn[prompt][0] if greedy else drawn[prompt].pop() for prompt in prompts]
    return [ids[: next((i + 1 for i, token in enumerate(ids) if token in stops), None)] for ids in replies]


def _in_step(network: Network, prompts: list[Prompt], audible: bool) -> list[Prompt]:
    """The prompts, and stand-ins, such that every process passes as many with audio and as many without."""
    ordered = []
    for with_audio in (True, False):
        own = [prompt for prompt in prompts if bool(prompt.sounds) == with_audio]
        least = (audible or network.lockstep) if with_audio else not (prompts or audible)
        lacking = network.all_reduce_max(max(len(own), int(least))) - len(own)
        ordered += own + [network.shortest_prompt(with_audio) for _ in range(lacking)]
    return ordered


def _repeated(network: Network, prompt: Prompt, rows: int) -> dict[str, Any]:
    """Whole copies in turn, since a processor may give a clip several rows."""
    inputs = on_device(dict(prompt.stock_inputs), network.family, network.backbone)
    return {name: torch.cat([value] * rows) if isinstance(value, Tensor) else value for name, value in inputs.items()}


@contextmanager
def _as_stock(network: Network) -> Iterator[None]:
    model = network.model
    with ExitStack() as stack:
        # The class's own forward. A frozen copy's wrappers still call the original, and entering Accelerate's
        # autocast wrapper a second time would leave it on for good.
        stack.enter_context(overriding(model, forward=MethodType(type(model).forward, model)))
        for encoder in network.family.encoder_modules(network.backbone) if network.reuse_encoder else ():
            stack.enter_context(without_dropout(encoder))
        if hasattr(network.backbone, "rope_deltas"):  # an Omni backbone would keep this call's batch size
            stack.enter_context(overriding(network.backbone, rope_deltas=None))
        yield
