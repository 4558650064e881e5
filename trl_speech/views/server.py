"""A voice on any server with OpenAI's `/v1/audio/speech`, such as vLLM-Omni serving CosyVoice or Qwen3-TTS."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..connection import TTS_KEY, Connection
from ..data.clips import load_audio
from ..extras import require
from .voice import SAMPLING_RATE, Delivery


class ServerVoice:
    """One speaker on a speech server. There is no default server.

    Args:
        base_url: Such as `http://localhost:8091/v1`.
        model: The model's name on the server.
        voice: The speaker's name. A cloning model takes `extra_body` instead.
        styles: Texts for the request's `instructions`, from flattest to liveliest. Each view gets one.
        language: Keeps the voice to rows in this language.
        extra_body: Further fields for every request, such as `ref_audio` and `ref_text`.
        send_seed: Add each view's `seed` to the request. It is not in OpenAI's API, so not every server takes it.
        api_key_env: The name of the environment variable that holds the key.
        max_retries: Further attempts after a timeout, 429 or 5xx error.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        voice: str | None = None,
        *,
        styles: Sequence[str] = (),
        language: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        send_seed: bool = False,
        api_key_env: str = TTS_KEY,
        timeout_s: float = 120.0,
        max_retries: int = 3,
    ) -> None:
        self._connection = Connection(base_url, api_key_env)
        self._openai, self._client = require("openai", "judge"), self._connection.client(timeout_s, max_retries)
        self._model, self._voice, self._send_seed = model, voice, send_seed
        self._styles = [styles] if isinstance(styles, str) else list(styles)
        self._extra_body = dict(extra_body or {})
        self.language = language
        self.name = f"{model}:{voice}" if voice else model
        if extra_body or styles:  # two clones differ in nothing else
            settings = json.dumps([self._extra_body, self._styles], sort_keys=True)
            self.name += f":{hashlib.sha256(settings.encode()).hexdigest()[:8]}"

    def speak(self, text: str, delivery: Delivery) -> tuple[np.ndarray, int]:
        omit, styles = self._openai.omit, self._styles
        try:
            response = self._client.audio.speech.create(
                model=self._model,
                voice=self._voice or omit,
                input=text,
                speed=delivery.rate,
                instructions=styles[min(int(delivery.expressiveness * len(styles)), len(styles) - 1)]
                if styles
                else omit,
                response_format="wav",
                extra_body=self._extra_body | ({"seed": delivery.seed} if self._send_seed else {}),
            )
        except self._openai.APIError as error:
            said = self._connection.redact(f"{error} {error.body or ''}")
            raise ValueError(f"The speech server at {self._client.base_url} failed: {said[:500]}") from None
        return load_audio(response.content, SAMPLING_RATE), SAMPLING_RATE
