"""Run a speech model over a layout: encoder, projector, decoder."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate.utils import align_module_device
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from ..data.rows import SpeechPrompt
from ..models import Family, Features
from ..models.attention import Plan, accept_plans
from ..models.family import backbone_of
from ..models.head import Head
from ..models.loading import base_of
from ..models.modes import evaluating, overriding
from .attention.layout import Layout
from .prompts import Prompt, Sound, stock_prompt


class Network:
    """A model's parts, called in our order.

    Args:
        model: the model, with or without a PEFT wrapper.
        family: its adapter.
        reuse_encoder: keep the encoder's output with each sound. Only for an encoder that is frozen, and the same
            in every model that will be given that sound.
        lockstep: make the same module calls as every other process, whatever the data. Sharded weights need this,
            and so do gradients that are averaged across processes.

    Attributes:
        heard: each sound's (tokens, hidden) embeddings in the last `forward`.
    """

    def __init__(self, model: Any, family: Family, reuse_encoder: bool = True, lockstep: bool = False) -> None:
        self.model = base_of(model)
        self.family = family
        self.reuse_encoder = reuse_encoder
        self.lockstep = lockstep
        self.heard: dict[Sound, Tensor] = {}
        self.backbone = backbone_of(self.model)
        self.decoder = family.decoder(self.backbone)
        self.device: torch.device = next(self.decoder.get_input_embeddings().parameters()).device
        if not family.slow_path:
            accept_plans(self.decoder.layers)

    def all_reduce_max(self, count: int) -> int:
        """The largest `count` among the processes in lockstep."""
        if not (self.lockstep and dist.is_initialized()):
            return count
        counts = torch.tensor(count, device=self.device)
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        return int(counts)

    def forward(self, layout: Layout, plan: Plan | None = None, **kwargs: Any) -> Any:
        """The decoder's output for the layout's flat row."""
        ids, positions = self.tensor(layout.ids), self.tensor(layout.positions)
        inputs = self.family.embed(self.backbone, ids[None])
        sounds = [sound for prompt in layout.prompts for sound in prompt.sounds]
        audio, self.heard = self._embed_audio(sounds), {}
        if audio is not None:
            self.heard.update(zip(sounds, audio.split([sound.num_tokens for sound in sounds]), strict=False))
            text = inputs["inputs_embeds"]
            inputs["inputs_embeds"] = text.index_copy(1, self.tensor(layout.audio_slots), audio.to(text)[None])
        return self._decode(inputs, positions, plan or layout.plan(self.device), **kwargs)

    def decode(self, ids: Tensor, positions: Tensor, plan: Plan) -> Any:
        """The decoder's output for tokens of text."""
        return self._decode(self.family.embed(self.backbone, ids[None]), positions, plan)

    def _decode(self, inputs: dict[str, Tensor], positions: Tensor, plan: Plan, **kwargs: Any) -> Any:
        # The decoder is called directly, with explicit positions: an Omni backbone keeps position state between calls.
        # Given any mask of four dimensions, transformers builds none. The plan does the masking.
        no_mask = inputs["inputs_embeds"].new_empty(0, 0, 0, 0)
        return self.decoder(
            **inputs, position_ids=positions[None], attention_mask=no_mask, use_cache=False, plan=plan, **kwargs
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.family.logit_scaling(self.model.get_output_embeddings()(hidden)).to(self.device)

    def banned_ids(self) -> list[int]:
        """The tokens that a reply never has. A head may be too narrow to give them anyway."""
        width = getattr(self.model.get_output_embeddings(), "out_features", math.inf)
        return [index for index in self.family.media_token_ids() if index < width]

    def at_head(self, work: Callable[[Tensor, Head], Any], hidden: Tensor) -> Any:
        """`work(hidden, head)`, with the LM head's whole weights and on its device."""
        if self.family.slow_path:
            return work(hidden, Head())
        head = self.model.get_output_embeddings()
        if isinstance(head, AuxiliaryTrainingWrapper):  # PEFT holds a copy of the head for each adapter
            head = next(part for part in head.modules() if isinstance(part, nn.Linear) and part.weight is head.weight)
        if type(head).__name__.endswith(("4bit", "8bitLt")):
            raise ValueError("The LM head is quantised. Add `lm_head` to `llm_int8_skip_modules`.")

        def forward(hidden: Tensor) -> Any:
            return work(hidden.to(head.weight.device), Head(head.weight, head.bias, self.family.logit_scaling))

        if not self.lockstep:
            with align_module_device(head):
                return forward(hidden)
        # A sharded weight is gathered for its own module's forward, and again for that forward's backward.
        with overriding(head, forward=forward):
            return head(hidden)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def shortest_prompt(self, with_audio: bool) -> Prompt:
        """A prompt that costs next to nothing, and passes through the same weights as any other."""
        if self.family.slow_path:
            parts = [{"type": "audio"}] * with_audio + [{"type": "text", "text": "Listen."}]
            sounds = (self._silence(),) if with_audio else ()
            return stock_prompt(SpeechPrompt([{"role": "user", "content": parts}]), sounds, self.family)
        if not with_audio:
            return Prompt([self.family.chat.tokenizer.eos_token_id], (), SpeechPrompt([]))
        sound = self._silence()
        return Prompt([self.family.chat.placeholder_id] * sound.num_tokens, (sound,), SpeechPrompt([]))

    def _embed_audio(self, sounds: Sequence[Sound]) -> Tensor | None:
        distinct = list(dict.fromkeys(sounds))
        if not distinct and not self.lockstep:
            return None
        fresh = [sound for sound in distinct if not self.reuse_encoder or sound.encoded is None]
        batches = [[fresh[i] for i in batch] for batch in self.family.batches([sound.features for sound in fresh])]
        # A process with less to encode than the others encodes silence, which joins the graph but fills no slot.
        calls = self.all_reduce_max(len(batches) if distinct else 1)
        states: dict[Sound, Any] = {}
        spare = []
        for batch in batches + [[]] * (calls - len(batches)):
            encoded = self._encode([sound.features for sound in batch or [self._silence()]])
            states.update(zip(batch, encoded, strict=False))
            spare += [] if batch else [encoded[0]]
        for sound, state in states.items():
            if len(state) != sound.num_tokens:
                raise RuntimeError(f"The encoder gave {len(state)} tokens for {sound.num_tokens} placeholders.")
            sound.encoded = state if self.reuse_encoder else sound.encoded
        heard = [states.get(sound, sound.encoded) for sound in sounds]
        if self.family.projects_each_clip:
            # A sharded projector must be called as often on every process.
            projected = len(distinct) + len(spare)
            spare += [copy.copy((heard + spare)[0]) for _ in range(self.all_reduce_max(projected) - projected)]
        return self.family.embed_audio(self.backbone, heard + spare)[: sum(sound.num_tokens for sound in sounds)]

    def _encode(self, clips: list[Features]) -> Sequence[Any]:
        with ExitStack() as frozen:
            for encoder in self.family.encoder_modules(self.backbone) if self.reuse_encoder else ():
                frozen.enter_context(evaluating(encoder))
            return self.family.encode(self.backbone, clips)

    def _silence(self) -> Sound:
        return Sound.of(np.zeros(self.family.sampling_rate // 10, dtype=np.float32), self.family)
