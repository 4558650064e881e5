"""The model card's quick start, for speech."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from peft import PeftModel

from ...models import Family, Generic, MiMoAudio
from ...models.loading import stop_token_ids

_EXAMPLE = """## Quick start

```python
{imports}from {package} import {processor}, {architecture}

processor = {processor}.from_pretrained({base})
{loading}

messages = [{{"role": "user", "content": [{{"type": "audio", "path": "question.wav"}}]}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs.to(model.device, model.dtype), max_new_tokens=128, eos_token_id={stop_ids})
reply = output[0, inputs["input_ids"].shape[1] :]
print(processor.decode(reply, skip_special_tokens=True))
```

"""


# A generic model's stock use has its own quirks, and stock PEFT would leave out a speech LoRA that the base ships.
_GENERIC_EXAMPLE = """## Quick start

```python
from trl_speech import generate

print(generate({source!r}, "question.wav")[0].reply)
```

To use the model with transformers alone, run `trl-speech export` on it first.

"""


def add_speech_example(path: str, model: Any, family: Family, source: str) -> None:
    """Replace the text-generation example in the card that TRL wrote, and name a base that is not on the Hub."""
    adapted = isinstance(model, PeftModel)
    package, processor, base = "transformers", "AutoProcessor", repr(model.name_or_path if adapted else source)
    if isinstance(family, MiMoAudio):
        package, processor = "trl_speech.models.mimo", "MiMoAudioProcessor"
        base += f", audio_tokenizer={family.config.audio_tokenizer!r}"
    imports, loading = "", f"model = {family.architecture}.from_pretrained({base})"
    if adapted:
        imports, loading = (
            "from peft import PeftModel\n",
            f"{loading}\nmodel = PeftModel.from_pretrained(model, {source!r})",
        )
    example = _EXAMPLE.format(
        imports=imports,
        package=package,
        processor=processor,
        loading=loading,
        architecture=family.architecture,
        base=base,
        stop_ids=stop_token_ids(model, family),  # an Omni checkpoint names none
    )
    if isinstance(family, Generic):
        example = _GENERIC_EXAMPLE.format(source=source)
    card = ModelCard.load(Path(path))
    local_base = f"`{Path(model.name_or_path).name}`" if model.name_or_path else "a model built in memory"
    card.text = card.text.replace("[None](https://huggingface.co/None)", local_base)
    card.text = re.sub(r"## Quick start.*?(?=^## )", lambda _: example, card.text, count=1, flags=re.S | re.M)
    card.data.pipeline_tag = "audio-text-to-text"
    card.save(path)


def paper(name: str, arxiv_id: str) -> dict[str, str]:
    """A trainer's `_paper`, which TRL cites in the card."""
    citation = f"@misc{{{name.lower()},\n    title  = {{{{{name}}}}},\n    eprint = {{arXiv:{arxiv_id}}},\n}}"
    return {"title": name, "id": arxiv_id, "citation": citation}
