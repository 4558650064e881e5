"""The tokens that structure a chat or stand for media, and how to keep a user's text from writing them."""

import re
from collections.abc import Iterable
from typing import Any

# Noncharacters, which Unicode reserves for a program's internal use, bracket the index of a quoted control token.
# With no index, they only keep two texts apart.
_QUOTED = re.compile("\ufdd0(\\d*)\ufdd1")
_IN_REPLIES = {"<think>", "</think>"}  # templates write these too, but a reply must be able to
_IN_TEXT = ("unk_token", "mask_token")


def control_tokens(processor: Any, placeholder: str, written: str) -> list[str]:
    """The added tokens that have a role in the tokenizer or the processor, or that the chat template writes.

    `written` is what the template made of some sample conversations. Special tokens count wherever they stand in the
    template's source. Others, such as `<tool_call>`, are words of a reply unless they frame those samples.
    """
    tokenizer = processor.tokenizer
    roles = {**vars(processor), **tokenizer.special_tokens_map}.items()
    named = {placeholder, *(str(token) for role, token in roles if role.endswith("_token") and role not in _IN_TEXT)}
    source = str(getattr(processor, "chat_template", None) or tokenizer.chat_template)
    return [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content in named
        or (token.special and token.content in source and token.content not in _IN_REPLIES)
        or (token.content in written and token.content not in _IN_REPLIES and not _is_ordinary(token.content))
    ]


def _is_ordinary(token: str) -> bool:
    """Gemma adds runs of whitespace to its vocabulary, and users add words."""
    return token.isspace() or token.strip().isalnum()


class Controls:
    """Quotes control tokens in text, so that they pass through a template and are then tokenised as characters."""

    def __init__(self, tokenizer: Any, tokens: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        self.tokens = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or "(?!)")

    def quote(self, value: Any, spared: str = "") -> Any:
        """A string, or every string within a message, with each control token but `spared` quoted."""
        if isinstance(value, dict):
            return {key: self.quote(item, spared) for key, item in value.items()}
        if isinstance(value, list):
            return [self.quote(item, spared) for item in value]
        if not isinstance(value, str):
            return value
        return self.pattern.sub(
            lambda found: spared if found[0] == spared else f"\ufdd0{self.tokens.index(found[0])}\ufdd1",
            value.replace("\ufdd0", "\ufffd"),
        )

    def keep_apart(self, texts: list[str]) -> list[str]:
        """Quoted texts that make no control token if they are joined, as a template that moves the clips joins them."""
        joins = len(self.pattern.findall("".join(texts))) > sum(len(self.pattern.findall(text)) for text in texts)
        return [f"{text}\ufdd0\ufdd1" for text in texts] if joins else texts

    def unquote(self, text: str) -> str:
        return _QUOTED.sub(lambda found: found[1] and self.tokens[int(found[1])], text)

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(_QUOTED.split(text)):
            if piece:
                ids += self._spelled(self.tokens[int(piece)]) if index % 2 else self._ids(piece, split=False)
        return ids

    def _spelled(self, token: str) -> list[int]:
        """The tokenizer splits only special tokens, so any other goes in two pieces."""
        ids = self._ids(token, split=True)
        return ids if len(ids) > 1 else self._ids(token[:1], split=True) + self._ids(token[1:], split=True)

    def _ids(self, text: str, split: bool) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=split)["input_ids"]
