"""A text model's predictions along some replies, through its own forward, so that any architecture can teach."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.rows import SpeechPrompt
from ...models.chat import Chat
from ...models.head import Head, LogitScaling
from ...models.modes import overriding
from ..prompts import Prompt
from .divergence import Predictions

_PROBE = 64.0  # a logit, exact in every dtype, that any scaling or soft cap would change


class TextReader:
    """Reads prompts that have no audio, for a chat model whose context holds `context_tokens`."""

    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any] | None, context_tokens: int | None, reply_tokens: int
    ) -> None:
        self.chat = Chat(_TextProcessor(tokenizer), -1, template_kwargs)
        self.context_tokens, self.reply_tokens = context_tokens, reply_tokens

    def check(self, prompt: SpeechPrompt) -> int:
        """Raise if the model cannot read the prompt, and return its length in tokens."""
        if prompt.clips:
            raise ValueError(
                f"{prompt.label} has several clips, and its `transcript` stands only for the last. A text teacher "
                "cannot hear the others, so use a speech model as the teacher."
            )
        length = len(self.chat.prompt_ids(prompt))
        if self.context_tokens and length + self.reply_tokens > self.context_tokens:
            raise ValueError(
                f"{prompt.label}: the teacher's prompt takes {length} tokens and the reply up to {self.reply_tokens}, "
                f"and its context holds {self.context_tokens}. Shorten the text, or lower `max_completion_length`."
            )
        return length

    def read(self, prompts: Sequence[SpeechPrompt]) -> list[Prompt]:
        return [Prompt(self.chat.prompt_ids(prompt), (), prompt) for prompt in prompts]


@dataclass(frozen=True)
class _TextProcessor:
    """What `Chat` needs of a processor."""

    tokenizer: Any

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> str:
        return self.tokenizer.apply_chat_template(*args, **kwargs)


def text_predictions(
    model: Any, bare: Any, prompts: Sequence[Prompt], replies: Sequence[Sequence[int]], copy_head: bool = False
) -> Predictions:
    """`model` may be wrapped for distributed training, and `bare` is it unwrapped. Call it with gradients off."""
    head, scaling = bare.get_output_embeddings(), LogitScaling.of(bare.config)
    texts = [(*prompt.ids, *reply[:-1]) for prompt, reply in zip(prompts, replies, strict=True)]
    row_of = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    ids = pad_sequence([torch.tensor(text) for text in row_of], batch_first=True)
    places = [
        row_of[text] * ids.shape[1] + len(prompt.ids) - 1 + token
        for text, prompt, reply in zip(texts, prompts, replies, strict=True)
        for token in range(len(reply))
    ]
    found = []

    def keep(hidden: Tensor) -> Tensor:
        whole = Head(head.weight, head.bias, scaling)
        found.append(Predictions(hidden.flatten(0, 1)[places], whole.copy() if copy_head else whole))
        return hidden.new_full((1, 1, 1), _PROBE)

    # The padding comes last, where a causal model never looks, so it needs no mask.
    with overriding(head, forward=keep):
        logits = model(input_ids=ids.to(model.device), use_cache=False).logits
    if not math.isclose(logits.item(), scaling(torch.tensor(_PROBE)).item(), rel_tol=0.01):
        raise ValueError("`teacher_model` changes its logits in a way that its config does not tell. Use another.")
    return found[0]
