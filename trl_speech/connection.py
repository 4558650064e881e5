"""The address and key of an OpenAI-compatible server: a judge's, a voice's or an evaluated model's."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .extras import require

# These may be unset, since a local server needs no key. Each kind of server has its own, so none is sent another's.
JUDGE_KEY, MODEL_KEY, TTS_KEY = "JUDGE_API_KEY", "MODEL_API_KEY", "TTS_API_KEY"


@dataclass(frozen=True)
class Connection:
    """It holds the name of the key's variable and never the key, so it is safe to log and save."""

    base_url: str
    api_key_env: str

    def __post_init__(self) -> None:
        # No message repeats a setting, which may be the key.
        url = urlsplit(self.base_url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("A server's base URL must look like http://localhost:8000/v1.")
        if url.username or url.password or url.query:
            raise ValueError("Keep keys and queries out of a base URL. `api_key_env` names the key's variable.")
        if self.api_key_env not in (JUDGE_KEY, MODEL_KEY, TTS_KEY) and self.api_key_env not in os.environ:
            raise ValueError("`api_key_env` must be the name of a set environment variable, never the key.")

    def client(self, timeout_s: float, max_retries: int) -> Any:
        """The `openai` SDK's client, which retries timeouts, 429s and 5xx errors with backoff."""
        # With no key given, the SDK would send OPENAI_API_KEY to whichever server this is.
        options = {"api_key": self._key() or "none", "timeout": timeout_s, "max_retries": max_retries}
        return require("openai", "judge").OpenAI(base_url=self.base_url, **options)

    def redact(self, message: str) -> str:
        """Remove the key, which some servers repeat in their errors."""
        return message.replace(key, "***") if (key := self._key()) else message

    def _key(self) -> str:
        return os.environ.get(self.api_key_env, "").strip()
