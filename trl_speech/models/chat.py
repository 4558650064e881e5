"""Messages to token ids, through a model's own chat template."""

import json
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from ..answers.replies import opened_reasoning
from ..data.rows import Message, Part, SpeechPrompt, reply_text
from .chat_controls import Controls, control_tokens

# A template that printed a list of parts, in place of reading it, would escape this text's line break.
_STAND_IN = "a\nreply"
_ROLES = ("system", "user", "assistant")
_AUDIO = {"type": "audio", "audio": "clip"}  # older templates know an audio part by its `audio` key alone


class Chat:
    """Tokenises prompts and replies. Each clip stands as one placeholder token.

    A control token such as `<|im_end|>` in a user's text is tokenised as ordinary text, so it cannot end the turn.
    Other added tokens, such as a language tag or a timestamp, stay tokens. A model that does not hear has a
    `placeholder_id` of -1.
    """

    def __init__(self, processor: Any, placeholder_id: int, template_kwargs: dict[str, Any] | None = None) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.placeholder_id = placeholder_id
        self.template_kwargs = template_kwargs or {}
        self._placeholder = self.tokenizer.convert_ids_to_tokens(placeholder_id) if placeholder_id >= 0 else ""
        # A speech model's template is given parts, as stock code gives them, since it may word a string differently.
        self._roles_with_parts = {role for role in _ROLES if self._placeholder and self._reads_parts(role)}
        written = self._samples()
        self._controls = Controls(self.tokenizer, control_tokens(processor, self._placeholder, written))
        opening, closing = (getattr(processor, f"audio_{end}_token", None) for end in ("bos", "eos"))
        clip = f"{opening}{self._placeholder}{closing}"
        self._bracketed_clip = clip if clip in written else None

    @cached_property
    def _rendered_ids(self) -> Callable[[str], list[int]]:
        """Rows often share their text and differ only in their audio."""
        return lru_cache(maxsize=1024)(self._render_ids)

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker process gets this object without its cache."""
        return {name: value for name, value in vars(self).items() if name != "_rendered_ids"}

    def prompt_ids(self, prompt: SpeechPrompt) -> list[int]:
        """The prompt, up to where the reply begins."""
        if not prompt.templated:
            return self._plain_ids(reply_text(prompt.messages) or "")
        return self._rendered_ids(json.dumps(prompt.messages))

    def prompt_text(self, prompt: SpeechPrompt) -> str:
        """The prompt as the stock processor takes it, with nothing quoted."""
        return self._controls.unquote(self.quoted_text(prompt))

    def quoted_text(self, prompt: SpeechPrompt) -> str:
        """The prompt as `tokenize` takes it."""
        if not prompt.templated or self._is_plain(prompt.messages):
            return reply_text(prompt.messages) or ""
        return self._render(prompt.messages, add_generation_prompt=True)

    def tokenize(self, quoted_text: str) -> list[int]:
        return self._controls.tokenize(quoted_text)

    def through_processor(self, prompt: SpeechPrompt, process: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """The stock processor's inputs for the prompt, in which a user's control tokens are still text."""
        text = self.quoted_text(prompt)
        inputs = process(text)
        if text == self._controls.unquote(text):
            return inputs
        ids = inputs["input_ids"]
        spelled = self.tokenize(self.tokenizer.decode(ids[0], clean_up_tokenization_spaces=False))
        others = {name: value for name, value in inputs.items() if not is_per_token(name)}
        return {**others, "input_ids": ids.new_tensor([spelled])}

    def said(self, reply: str) -> str:
        """What a decoded reply says, without any framing of the model's own. Rewards and scores read this."""
        return reply

    def reply_ids(self, prompt: SpeechPrompt, reply: str) -> list[int]:
        """The tokens that follow the prompt when the model gives `reply` and ends its turn."""
        if prompt.templated and not self._is_plain(prompt.messages):
            opening = self._render(prompt.messages, add_generation_prompt=True)
            whole = self._render([*prompt.messages, _message("assistant", reply)])
            text = self._controls.quote(reply)
            if opened_reasoning(opening) and text.lstrip().startswith("<think>"):
                text = text.lstrip().removeprefix("<think>").lstrip("\n")
            # A template may word a finished turn differently from an open one. Qwen3-Omni's drops its reasoning.
            if not (whole.startswith(opening) and text.strip() in whole[len(opening) :] and self._turn_ending.strip()):
                whole = opening + text + (self._turn_ending if self._turn_ending.strip() else self.tokenizer.eos_token)
        else:
            opening, text = self.prompt_text(prompt), reply.removesuffix(self.tokenizer.eos_token)
            whole = opening + (self._controls.quote(text) if prompt.templated else text) + self.tokenizer.eos_token
        head, ids = self._controls.tokenize(opening), self._controls.tokenize(whole)
        return ids[len(head) :] if ids[: len(head)] == head else self._controls.tokenize(whole[len(opening) :])

    def end_of_turn_ids(self) -> list[int]:
        """The control token with which the template closes a reply, if it has one."""
        closing = self._controls.pattern.search(self._turn_ending)
        return [self.tokenizer.convert_tokens_to_ids(closing[0])] if closing else []

    def opened_reasoning(self, prompt_ids: list[int]) -> str:
        """`<think>` if the template opened it in the prompt, which makes it the start of the reply; else nothing."""
        return opened_reasoning(self.tokenizer.decode(prompt_ids[-6:]))

    @cached_property
    def _turn_ending(self) -> str:
        """What the template writes after a reply. Nothing, if it leaves that to the next turn or writes no replies."""
        written = self._try([self._question(), self._turn(_message("assistant", _STAND_IN))])
        return written.rpartition(_STAND_IN)[2] if _STAND_IN in written else ""

    def _is_plain(self, messages: list[Message]) -> bool:
        """Whether this is a base model's prompt: one text that writes out each clip's tokens, and takes no template."""
        if self._bracketed_clip is None or [message["role"] for message in messages] != ["user"]:
            return False
        pieces = (reply_text(messages) or "").split(self._bracketed_clip)
        clips = sum(part["type"] == "audio" for part in messages[0]["content"])
        return 0 < clips == len(pieces) - 1 and not any(map(self._controls.pattern.search, pieces))

    def _plain_ids(self, text: str) -> list[int]:
        bos = self.tokenizer.bos_token
        return self.tokenizer(text, add_special_tokens=not (bos and text.startswith(bos)))["input_ids"]

    def _render_ids(self, messages_json: str) -> list[int]:
        messages = json.loads(messages_json)
        if self._is_plain(messages):
            return self._plain_ids(reply_text(messages) or "")
        return self._controls.tokenize(self._render(messages, add_generation_prompt=True))

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        return self._apply([self._turn(self._quoted(message)) for message in messages], add_generation_prompt)

    def _apply(self, turns: list[Message], add_generation_prompt: bool) -> str:
        # By position: processors disagree on the argument's name.
        return self.processor.apply_chat_template(
            turns, add_generation_prompt=add_generation_prompt, tokenize=False, **self.template_kwargs
        )

    def _quoted(self, message: Message) -> Message:
        """Adjacent texts are joined first, so that two halves cannot make a control token."""
        parts: list[Part] = []
        for is_text, run in groupby(message["content"], lambda part: part["type"] == "text"):
            alike = list(run)
            parts += [{"type": "text", "text": "".join(part["text"] for part in alike)}] if is_text else alike
        # A placeholder in a user's text was meant as a clip. It is left for the reader to count and refuse.
        spared = self._placeholder if message["role"] == "user" else ""
        quoted = self._controls.quote({**message, "content": parts}, spared)
        texts = [part for part in quoted["content"] if part["type"] == "text"]
        for part, text in zip(texts, self._controls.keep_apart([part["text"] for part in texts]), strict=True):
            part["text"] = text
        return quoted

    def _turn(self, message: Message) -> Message:
        """The message in the form that the template reads. In a string, the placeholder stands for a clip."""
        parts = [_AUDIO if part["type"] == "audio" else part for part in message["content"]]
        if message["role"] in self._roles_with_parts:
            return {**message, "content": parts}
        return {**message, "content": "".join(part.get("text", self._placeholder) for part in parts)}

    def _reads_parts(self, role: str) -> bool:
        """Whether the template writes this role's text when it is given as parts, or a user's clip."""
        if role == "user":
            written = self._try([{"role": role, "content": [_AUDIO, *_message(role, _STAND_IN)["content"]]}])
            return _STAND_IN in written or self._placeholder in written
        for content in ([_AUDIO], "a question"):
            question = {"role": "user", "content": content}
            turns = [_message(role, _STAND_IN), question] if role == "system" else [question, _message(role, _STAND_IN)]
            if _STAND_IN in self._try(turns):
                return True
        return False

    def _samples(self) -> str:
        """Conversations with every role, since a template may build a role's token from its name."""
        system, reply, tool = (self._turn(_message(role, _STAND_IN)) for role in ("system", "assistant", "tool"))
        question = self._question()
        conversations = ([question], [system, question], [question, reply, question], [question, reply, tool])
        return "".join(self._try(turns, add_generation_prompt=True) for turns in conversations)

    def _question(self) -> Message:
        parts = [_AUDIO] * bool(self._placeholder) + [{"type": "text", "text": "a question"}]
        return self._turn({"role": "user", "content": parts})

    def _try(self, turns: list[Message], add_generation_prompt: bool = False) -> str:
        """What the template writes for turns of our own making. Nothing, if it refuses them."""
        try:
            return self._apply(turns, add_generation_prompt)
        except (TemplateError, TypeError, ValueError):
            return ""


def is_per_token(name: str) -> bool:
    """Whether a processor's output of this name has an entry for each token."""
    return name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}
