"""One chat completion from an OpenAI-compatible server."""

import threading
from typing import Any

from ..connection import Connection
from ..extras import require
from .messages import JudgeError, Judgement

_LOCK = threading.Lock()


class Server:
    """Sends requests, less the fields that this server has refused and that we can do without."""

    def __init__(self, connection: Connection, timeout_s: float, max_retries: int) -> None:
        require("openai", "judge")
        self.connection = connection
        self._limits = timeout_s, max_retries
        self._client: Any = None
        self._refused: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_client": None}  # the client holds the key

    def __call__(self, body: dict[str, Any]) -> Judgement:
        openai = require("openai", "judge")
        with _LOCK:
            if self._client is None:
                self._client = self.connection.client(*self._limits)
        refused = self._refused
        sent = {name: value for name, value in body.items() if name not in refused}
        if "max_tokens" in refused:
            sent["max_completion_tokens"] = body["max_tokens"]
        try:
            response = self._client.chat.completions.create(
                model=sent.pop("model"), messages=sent.pop("messages"), extra_body=sent
            )
        except (openai.AuthenticationError, openai.NotFoundError) as error:
            raise JudgeError(
                f"The judge at {self.connection.base_url} refused the request. Check the URL, the model's name and "
                f"the key in {self.connection.api_key_env}. It said: {self.connection.redact(str(error))}"
            ) from None
        except (openai.BadRequestError, openai.PermissionDeniedError, openai.UnprocessableEntityError) as error:
            if not (newly_refused := _unsupported(str(error)) & body.keys() - refused):
                raise
            self._refused |= newly_refused
            return self(body)
        return _read(response)


def _unsupported(message: str) -> frozenset[str]:
    """The fields that an error rejects, among those we can do without or spell otherwise."""
    if "logprobs" in message:
        return frozenset({"logprobs", "top_logprobs"})
    if "max_completion_tokens" in message and "unsupported" in message.lower():
        return frozenset({"max_tokens"})
    return frozenset()


def _read(response: Any) -> Judgement:
    # The SDK does not validate: a proxy's HTML page arrives as a string.
    choices = getattr(response, "choices", None)
    if not choices or choices[0].message is None or not isinstance(choices[0].message.content, str | None):
        raise ValueError(f"the server's answer is not a chat completion: {str(response)[:200]!r}")
    choice = choices[0]
    tokens = [
        (token.token, {rival.token: float(rival.logprob) for rival in token.top_logprobs or ()})
        for token in (choice.logprobs and choice.logprobs.content) or ()
    ]
    return Judgement(choice.message.content or "", choice.finish_reason == "length", tokens)
