"""Before a model is used, compare the engine with the stock processor and forward on one short prompt."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.clips import load_audio
from ..data.rows import SpeechPrompt, reply_text
from ..models import Family
from ..models.modes import evaluating
from .network import Network
from .prompts import Prompt, Sound, stock_prompt
from .scoring.log_probs import ForwardPass
from .stock import stock_forward

_LONGEST_S = 4
_REPLY = "Yes, I heard it: the speaker asks about a journey home."
_REPLY_TOKENS = 12
# The relative errors that rounding may explain. docs/models.md says how they were calibrated.
TOLERANCES = {torch.float32: 0.001, torch.float16: 0.015, torch.bfloat16: 0.1}
_MARGIN = 2


@dataclass(frozen=True)
class Comparison:
    """How far the engine is from the stock forward. The errors are relative, and the median over the tokens.

    Attributes:
        embeddings: the error in the decoder's input at the audio's tokens.
        log_probs: the error over the whole vocabulary, against the spread of the log-probabilities.
        spread: the error in that spread, which rounding hardly moves and a wrong scale does.
    """

    same_ids: bool
    same_positions: bool = True
    embeddings: float = 0.0
    log_probs: float = 0.0
    spread: float = 0.0

    def fault(self, tolerance: float, sensitivity: float = 0.0) -> str | None:
        """`sensitivity` is how far the stock log-probabilities move when the decoder's input is rounded otherwise."""
        if not self.same_ids:
            return "the engine's prompt has other tokens than the stock processor's"
        if not self.same_positions:
            return "the engine gives its tokens other positions than the stock forward does"
        for name, error, allowed in (
            ("audio embeddings", self.embeddings, tolerance),
            ("log-probabilities", self.log_probs, max(tolerance, _MARGIN * sensitivity)),
            ("log-probabilities", self.spread, tolerance),
        ):
            if not error <= allowed:
                return f"the engine's {name} are {error:.1%} off the stock forward's, and {allowed:.1%} is allowed"
        return None


def unsuitability(prompt: SpeechPrompt) -> tuple[bool, bool, int]:
    """The prompt for which this is least makes the best proof: it has one clip and little text."""
    return not prompt.clips, len(prompt.clips) > 1, len(reply_text(prompt.messages) or "")


def find_fault(network: Network, prompt: SpeechPrompt) -> str | None:
    """Why the engine must not run this model, if there is a reason. It draws no random numbers and changes nothing."""
    if network.family.slow_path:
        return network.family.slow_path
    with evaluating(network.model):
        try:
            theirs = _stock_prompt(prompt, network.family)
            expected = _stock_pass(network, theirs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a user's family may be there because the stock code does not serve
            warnings.warn(f"The engine could not be checked, since the stock forward fails: {error!r}", stacklevel=2)
            return None
        if not expected.logits.isfinite().any():
            return None  # the model is broken on any path, and sampling says so
        try:
            found, dtype = _compare(network, theirs, expected), _coarsest(network)
            if not found.fault(TOLERANCES[dtype]):
                return None
            # Some models amplify rounding far more than those on which the tolerances were set.
            nudged = _stock_pass(network, theirs, nudge=torch.finfo(dtype).eps)
            return found.fault(TOLERANCES[dtype], _log_prob_error(nudged, expected))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"the engine cannot run it ({error!r})"


def compare(network: Network, prompt: SpeechPrompt) -> Comparison:
    """The figures behind `find_fault`, for a model that both sides can run."""
    with evaluating(network.model):
        theirs = _stock_prompt(prompt, network.family)
        return _compare(network, theirs, _stock_pass(network, theirs))


def take_slow_path(family: Family, reason: str | None, say: bool = True) -> None:
    """Act on `find_fault`'s result."""
    family.slow_path = reason
    if reason and say:
        warnings.warn(
            f"This {family.config.model_type} model takes the slow path, because {reason}. It runs on the stock "
            "forward and `generate`, which is exact, but several times slower and needs more memory.",
            stacklevel=2,
        )


def _coarsest(network: Network) -> torch.dtype:
    """The type in use that rounds the most. Quantised layers may round by their batch."""
    kind = network.device.type
    dtypes = {weight.dtype for weight in network.model.parameters()}
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    if getattr(network.model, "is_quantized", False):
        dtypes.add(torch.bfloat16)
    if kind == "cuda":  # convolutions, and perhaps products, run in TF32, which has the digits of float16
        dtypes.add(torch.float16)
    return max(dtypes & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default=torch.float32)


@dataclass(frozen=True)
class _Pass:
    """The reply's (tokens, vocabulary) logits, and what the first layer was given for the prompt and the reply."""

    logits: Tensor
    states: Tensor
    positions: Tensor | None


def _stock_prompt(prompt: SpeechPrompt, family: Family) -> Prompt:
    """The start of the row's first clip. A row with several loses its text, since many processors take only one."""
    if len(prompt.clips) > 1:
        prompt = replace(prompt, messages=[{"role": "user", "content": [{"type": "audio"}]}], clips=prompt.clips[:1])
    rate, sounds = family.sampling_rate, []
    for clip in prompt.clips:
        try:
            samples = load_audio(clip, rate)[: _LONGEST_S * rate]
        except ValueError:  # its own step will say so
            samples = np.random.default_rng(0).uniform(-0.1, 0.1, rate).astype(np.float32)
        samples = np.resize(samples, max(len(samples), rate))  # stock code may misread a clip of one token
        sounds.append(Sound.unread(samples[: family.heard_samples(len(samples))]))
    return stock_prompt(prompt, tuple(sounds), family)


def _reply(network: Network) -> list[int]:
    return network.family.chat.tokenizer(_REPLY, add_special_tokens=False)["input_ids"][:_REPLY_TOKENS]


def _stock_pass(network: Network, prompt: Prompt, nudge: float = 0.0) -> _Pass:
    reply = _reply(network)
    with _first_layer(network, nudge) as given:
        logits = stock_forward(network, prompt, torch.tensor([reply[:-1]])).logits[0, -len(reply) :]
    return _Pass(logits, *given)


def _compare(network: Network, stock: Prompt, theirs: _Pass) -> Comparison:
    family, reply = network.family, _reply(network)
    sounds = tuple(Sound.of(sound.samples, family) for sound in stock.sounds)
    ids = family.expand(stock.source, family.chat.prompt_ids(stock.source), [len(sound.samples) for sound in sounds])
    if ids != stock.ids:
        return Comparison(same_ids=False)
    prompt = Prompt(ids, sounds, stock.source)
    # Other tokens stand before the reply in the engine's row, so that a layer which mixes neighbours shows.
    with _first_layer(network) as given:
        forward = ForwardPass(network, [prompt, prompt], [reply[::-1], reply])
    ours, layout = _Pass(forward.logits()[-len(reply) :], *given), forward.layout
    path = np.concatenate([layout.paths[prompt], layout.sources[layout.spans[1][1:]]])
    audio = np.flatnonzero(np.array(prompt.ids) == network.family.chat.placeholder_id)
    same = True
    if theirs.positions is not None and ours.positions is not None:
        same = bool(ours.positions[..., path].to(theirs.positions).eq(theirs.positions).all())
    heard = _error(ours.states[..., path[audio], :], theirs.states[..., audio, :]) if len(audio) else 0.0
    spread = _error(*(one.logits.float().std(-1, keepdim=True) for one in (ours, theirs)))
    return Comparison(True, same, heard, _log_prob_error(ours, theirs), spread)


def _log_prob_error(ours: _Pass, theirs: _Pass) -> float:
    return _error(*(one.logits.float() - one.logits.float().mean(-1, keepdim=True) for one in (ours, theirs)))


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The median, since rounding can switch an expert at a token or two."""
    ours, theirs = ours.float().cpu(), theirs.float().cpu()
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)
    return float(errors.median())


@contextmanager
def _first_layer(network: Network, nudge: float = 0.0) -> Iterator[list[Any]]:
    """Gets the states and the positions that the decoder's first layer is given, and moves each state by `nudge`."""
    given: list[Any] = []

    def keep(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        states = args[0] if args else kwargs["hidden_states"]
        given[:] = states, kwargs.get("position_ids")
        if not nudge:
            return None
        signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], states.shape)).to(states)
        nudged = states * (1 + nudge * signs)
        return ((nudged, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": nudged})

    with network.decoder.layers[0].register_forward_pre_hook(keep, with_kwargs=True):
        yield given
