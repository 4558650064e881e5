"""Replies from a model, for evaluation and for building datasets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..data.rows import SpeechPrompt
from ..models.dtypes import default_dtype
from ..models.loading import hub_options, keep_training_layout, load_family, load_model, stop_token_ids
from ..models.onednn import use_onednn
from .decoding.loop import sample
from .decoding.sampler import SamplingParams
from .network import Network
from .prompts import Prompt, PromptReader
from .proof import find_fault, take_slow_path, unsuitability


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool
    """It reached the token limit before it ended."""
    ids: Sequence[int] = ()


class Responder:
    """Answers batches of prompts on the shared audio path.

    Args:
        model: a checkpoint's or an adapter's path or Hub id, or a loaded model.
        processor: by default, the one saved with the model.
        truncate_audio: cut clips at the model's limit, in place of refusing them.
        chat_template_kwargs: passed to the chat template.
        model_kwargs: passed to `from_pretrained`. The dtype is the checkpoint's on a GPU, and float32 on a CPU.
    """

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        truncate_audio: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        **model_kwargs: Any,
    ) -> None:
        source = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        if source is not None:
            model = load_model(source, **{"dtype": default_dtype(), **model_kwargs})
        keep_training_layout(model)  # it may be trained next
        use_onednn(model)
        self.model = model
        self.family = load_family(model, processor, source, chat_template_kwargs, **hub_options(model_kwargs))
        self._reader = partial(PromptReader, self.family, truncate_audio)
        self._stop_ids = stop_token_ids(model, self.family)
        self._proved_on_clips = -1

    def check(self, prompt: SpeechPrompt, max_new_tokens: int = 1) -> None:
        """Raise the `ValueError` that this prompt's audio would, as far as file headers reveal it."""
        self._reader(max_new_tokens).check(prompt)

    def read_turn(self, prompt: SpeechPrompt, earlier: Prompt | None, max_new_tokens: int) -> Prompt:
        """A conversation that has one more turn than `earlier`, whose clips are not decoded or encoded again."""
        sounds = earlier.sounds if earlier else ()
        turn = replace(prompt, messages=prompt.messages[-1:], clips=prompt.clips[len(sounds) :])
        (added,) = self.read([turn if sounds else prompt], max_new_tokens)
        return self._reader(max_new_tokens).with_sounds(prompt, sounds + added.sounds)

    def reply(
        self, prompts: Sequence[SpeechPrompt], max_new_tokens: int = 256, temperature: float = 0.0
    ) -> list[Reply]:
        """One reply for each prompt, greedy at temperature 0. Repeats of one prompt object share their prefill."""
        return self.sample(self.read(prompts, max_new_tokens), max_new_tokens, temperature) if prompts else []

    def read(self, prompts: Sequence[SpeechPrompt], max_new_tokens: int) -> list[Prompt]:
        """The prompts with their audio decoded, as the model will hear it."""
        if prompts and self._proved_on_clips < 1:
            self._prove(prompts, max_new_tokens)
        return self._reader(max_new_tokens).read(prompts)

    def _prove(self, prompts: Sequence[SpeechPrompt], max_new_tokens: int) -> None:
        """Once on the first prompts, and again on the first with audio if those had none."""
        prompt = min(prompts, key=unsuitability)
        if len(prompt.clips) > self._proved_on_clips:
            for each in prompts:
                self.check(each, max_new_tokens)
            take_slow_path(self.family, find_fault(Network(self.model, self.family), prompt))
            self._proved_on_clips = 1 if self.family.slow_path else len(prompt.clips)

    def sample(self, read: Sequence[Prompt], max_new_tokens: int, temperature: float) -> list[Reply]:
        """`reply`, for prompts that have been read."""
        sampling = SamplingParams(max_new_tokens, self._stop_ids, temperature=temperature)
        drawn = sample(Network(self.model, self.family), read, sampling)
        chat = self.family.chat
        texts = chat.tokenizer.batch_decode(drawn, skip_special_tokens=True)
        return [
            Reply(chat.opened_reasoning(prompt.ids) + chat.said(text), ids[-1] not in self._stop_ids, ids)
            for prompt, ids, text in zip(read, drawn, texts, strict=True)
        ]
