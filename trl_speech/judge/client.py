"""Ask a judge many things at once, and stop when it keeps failing."""

import hashlib
import json
import logging
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..connection import JUDGE_KEY, Connection
from .cache import Cache
from .messages import JudgeError, Judgement, Messages
from .server import Server

logger = logging.getLogger(__name__)

JudgeFunction = Callable[[Messages], str | Judgement]
Parser = Callable[[Judgement], Any]


class Judge:
    """A judge or teacher model. There is no default endpoint: it talks only to the one you name.

    Args:
        source: The base URL of an OpenAI-compatible server, or a function from a list of messages to the reply.
        model: The model's name on the server.
        api_key_env: The name of the environment variable that holds the key. The key itself is never stored.
        max_concurrency: Requests in flight in this process. By default 8 for a server and 1 for a function.
        timeout_s: How long to wait for a server, each attempt.
        max_retries: Further attempts after a server's timeout, 429 or 5xx error.
        max_failures: Raise `JudgeError` once this many of the last `2 * max_failures` requests have failed.
        cache_dir: Keep a server's replies here, under its URL, the model's name and the request. Use a new folder
            when other weights are served under the same name.
        max_tokens: Overrides each request's token limit. Set it for a model that reasons before it answers.
        extra_body: Further fields for every request, such as `{"chat_template_kwargs": {"enable_thinking": False}}`.
    """

    def __init__(
        self,
        source: str | JudgeFunction,
        model: str | None = None,
        *,
        api_key_env: str = JUDGE_KEY,
        max_concurrency: int | None = None,
        timeout_s: float = 60.0,
        max_retries: int = 3,
        max_failures: int = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        max_tokens: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self._backend: Server | JudgeFunction
        if isinstance(source, str):
            self._backend = Server(Connection(source, api_key_env), timeout_s, max_retries)
            if not model:
                raise ValueError("Name the judge's model beside its URL: Judge(url, model), or --judge_model.")
            self.name, default_concurrency = f"{model} at {source}", 8
        elif callable(source):
            if cache_dir is not None:
                raise ValueError("`cache_dir` needs a server: a function has no name that would change when it does.")
            self._backend = source
            self.name, default_concurrency = getattr(source, "__name__", type(source).__name__), 1
        else:
            raise TypeError("A judge is a server's base URL or a function of a list of messages. There is no default.")
        self.max_concurrency = default_concurrency if max_concurrency is None else max_concurrency
        if min(self.max_concurrency, max_failures) < 1 or timeout_s <= 0 or max_retries < 0:
            raise ValueError("max_concurrency, max_failures and timeout_s must be positive; max_retries may be 0.")
        self.model = model
        self.max_failures = max_failures
        self.max_tokens = max_tokens
        self.extra_body = dict(extra_body or {})
        self._cache = None if cache_dir is None else Cache(Path(cache_dir).expanduser())
        self._recent_failures: deque[bool] = deque(maxlen=2 * max_failures)

    def __repr__(self) -> str:
        return f"Judge({self.name})"

    def ask(
        self,
        requests: Sequence[str | Messages],
        *,
        max_tokens: int = 1024,
        temperature: float = 0.0,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        logprobs: bool = False,
        parse: Parser | None = None,
    ) -> list[Judgement]:
        """One `Judgement` a request, in order. A request that fails has its `error` set, and raises nothing.

        Args:
            requests: Each is a user's text, or messages in the OpenAI format, `input_audio` parts included.
            seed: One for all, or one a request. Equal requests are sent once and cached, unless they are sampled
                with no seed.
            logprobs: Ask for token probabilities. A server without them still answers.
            parse: Makes each reply's `value`. If it raises `ValueError`, the request has failed and is not cached.

        Raises:
            JudgeError: The key, URL or model is refused, or requests keep failing.
        """
        if isinstance(requests, str):
            raise TypeError("`ask` takes a list of requests: judge.ask([text]).")
        settings = {"max_tokens": self.max_tokens or max_tokens, "temperature": temperature, "top_p": top_p}
        if logprobs:
            settings |= {"logprobs": True, "top_logprobs": 5}
        seeds = seed if isinstance(seed, Sequence) else [seed] * len(requests)
        keys: list[str | int] = []
        bodies = {}
        for index, (request, request_seed) in enumerate(zip(requests, seeds, strict=True)):
            messages = [{"role": "user", "content": request}] if isinstance(request, str) else request
            fields = {"model": self.model, "messages": messages, "seed": request_seed} | settings | self.extra_body
            body = {name: value for name, value in fields.items() if value is not None}
            repeatable = temperature == 0 or request_seed is not None
            keys.append(self._digest(body) if repeatable else index)
            bodies[keys[-1]] = body
        replies = self._ask_all(bodies, parse)
        return [replies[key] for key in keys]

    def _digest(self, body: dict[str, Any]) -> str:
        return hashlib.sha256(json.dumps([self.name, body], sort_keys=True).encode()).hexdigest()

    def _ask_all(self, bodies: dict[str | int, Any], parse: Parser | None) -> dict[str | int, Judgement]:
        pool = ThreadPoolExecutor(self.max_concurrency)
        # One at a time stays on the caller's thread, where a local model's device and grad mode are set.
        run = map if self.max_concurrency == 1 else pool.map
        replies = {}
        try:
            for key, reply in zip(bodies, run(lambda key: self._ask_one(key, bodies[key], parse), bodies), strict=True):
                replies[key] = reply
                self._record(reply)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return replies

    def _ask_one(self, key: str | int, body: dict[str, Any], parse: Parser | None) -> Judgement:
        cache = self._cache if isinstance(key, str) else None
        cached = cache.get(str(key)) if cache else None
        try:
            reply = cached or self._send(body)
        except JudgeError:
            raise
        except Exception as error:  # whatever goes wrong at the other end is this request's failure
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            return self._failure(Judgement(), f"{type(error).__name__}: {error}{cause}")
        if reply.error is not None:
            return reply
        try:
            parsed = replace(reply, value=parse(reply)) if parse else reply
        except ValueError as error:
            hint = "; it hit the token limit, so raise the judge's max_tokens if it reasons" if reply.truncated else ""
            return self._failure(reply, f"{error}, in the reply {reply.text[:200]!r}{hint}")
        if cache and not cached:
            cache.put(str(key), reply)
        return parsed

    def _send(self, body: dict[str, Any]) -> Judgement:
        reply = self._backend(body) if isinstance(self._backend, Server) else self._backend(body["messages"])
        if not isinstance(reply, str | Judgement):
            raise JudgeError(f"The judge {self.name} must return its reply as a string, not {type(reply).__name__}.")
        return Judgement(reply) if isinstance(reply, str) else reply

    def _failure(self, reply: Judgement, message: str) -> Judgement:
        if isinstance(self._backend, Server):
            message = self._backend.connection.redact(message)
        return replace(reply, error=message[:600])

    def _record(self, reply: Judgement) -> None:
        recent = self._recent_failures
        if reply.error is not None and not any(recent):  # the first of a spell, so that the log is not flooded
            logger.warning("A request to the judge %s failed: %s", self.name, reply.error)
        recent.append(reply.error is not None)
        if reply.error is not None and sum(recent) >= self.max_failures:
            raise JudgeError(
                f"The judge {self.name} failed {sum(recent)} of its last {len(recent)} requests. "
                f"The latest cause: {reply.error}"
            )


def as_judge(judge: Judge | JudgeFunction | None) -> Judge:
    """Let a plain function stand wherever a `Judge` does."""
    if judge is None or isinstance(judge, str):
        raise ValueError(
            "This needs a judge, and there is no default. Pass judge=Judge(base_url, model) or a function of a list "
            "of messages; on the command line, --judge_base_url and --judge_model."
        )
    return judge if isinstance(judge, Judge) else Judge(judge)
