"""A teacher that is another model: one that hears, or a text model."""

import copy
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl.trainer.utils import create_model_from_path

from ...engine.prompts import PromptReader
from ...engine.scoring.text import TextReader
from ...engine.tasks import accept_tasks
from ...models import Family
from ...models.loading import hub_options, is_adapter, load_family, load_model
from ...models.registry import find_family
from .base import reply_limit
from .policy import ModelLike, loading_options, path_of


@dataclass(frozen=True)
class Teacher:
    """The model, what reads its prompts, and whether it was `loaded` by us rather than handed over."""

    model: Any
    reader: PromptReader | TextReader
    loaded: bool

    @classmethod
    def load(cls, model: ModelLike, args: Any, processor: Any) -> "Teacher":
        if isinstance(model, dict):
            raise ValueError("`teacher_model` cannot be a mapping. Give one teacher.")
        if args.teacher == "live":
            raise ValueError("`teacher='live'` makes the student its own teacher, so leave out `teacher_model`.")
        given = {"revision": args.teacher_model_revision, **(args.teacher_model_init_kwargs or {})}
        options, path = loading_options(args, given), path_of(model)
        hub = hub_options(options)
        config = model.config if path is None else _stored_config(path, hub)
        if not is_text_model(config):
            model = model if path is None else load_model(path, **options)
            processor = None if path or model.name_or_path else processor
            family = load_family(model, processor, path, args.chat_template_kwargs, **hub)
            accept_tasks(model)
            return cls(model, PromptReader(family, args.truncate_audio, reply_limit(args)), path is not None)

        if args.teacher_hears != "transcript":
            raise ValueError("`teacher_model` is a text model, which hears nothing. Set `teacher_hears='transcript'`.")
        if not config.name_or_path:
            raise ValueError("A text teacher needs its tokenizer, so save both and pass the folder as `teacher_model`.")
        tokenizer = AutoTokenizer.from_pretrained(config.name_or_path, **hub)
        if tokenizer.chat_template is None:
            raise ValueError("`teacher_model` has no chat template. Use a model that is tuned for chat.")
        model = model if path is None else create_model_from_path(path, AutoModelForCausalLM, **options)
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        return cls(
            model, TextReader(tokenizer, args.chat_template_kwargs, context, reply_limit(args)), path is not None
        )

    def fitted_to(self, student: Family) -> Any:
        """The model, once its vocabulary is known to be the student's. The two may have added different tokens."""
        ours = student.chat.tokenizer
        theirs = (self.reader if isinstance(self.reader, TextReader) else self.reader.family).chat.tokenizer.get_vocab()
        added = ours.get_added_vocab()
        for token, index in ours.get_vocab().items():
            if theirs.get(token, index if token in added else None) != index:
                raise ValueError(
                    f"`teacher_model` has another vocabulary than the student: its token {index} is not {token!r}. "
                    "They must share one, so use a model of the family that the student's decoder comes from."
                )
        size = student.config.get_text_config().vocab_size
        if isinstance(self.reader, PromptReader) or self.model.config.get_text_config().vocab_size == size:
            return self.model
        # A speech model has a few tokens more than its decoder had. Each gets the mean row, and so the mean logit.
        model = self.model if self.loaded else copy.deepcopy(self.model)
        model.resize_token_embeddings(size, mean_resizing=True)
        return model


def is_text_model(config: Any) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not find_family(config)


def _stored_config(path: str, hub: dict[str, Any]) -> Any:
    """A checkpoint's config, or that of an adapter's base. None if the base is lost, which loading will explain."""
    if not is_adapter(path, **hub):
        return AutoConfig.from_pretrained(path, **hub)
    adapter = PeftConfig.from_pretrained(path, **hub)
    try:
        return AutoConfig.from_pretrained(adapter.base_model_name_or_path, **{**hub, "revision": adapter.revision})
    except (OSError, ValueError):
        return None
