"""The oracle: transformers' own processor, forward and `generate`, one completion a row."""

import torch
from torch.nn.functional import pad


def inputs(processor, messages, clips):
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    audio = {"audio": list(clips), "sampling_rate": 16000} if len(clips) else {}
    return dict(processor(text=[text], **audio, return_tensors="pt"))


def logits(model, processor, messages, clips, reply, inputs=inputs):
    """The (tokens, vocabulary) logits that predict each token of `reply`."""
    batch = inputs(processor, messages, clips)
    batch["input_ids"] = torch.cat([batch["input_ids"], torch.tensor([list(reply)])], dim=1)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch |= {name: pad(value, (0, len(reply))) for name, value in batch.items() if name.endswith("token_type_ids")}
    return model(**_placed(batch, model)).logits[0, -len(reply) - 1 : -1].float()


def log_probs(model, processor, messages, clips, reply, temperature=1.0, inputs=inputs):
    scores = (logits(model, processor, messages, clips, reply, inputs) / temperature).log_softmax(-1)
    return scores[torch.arange(len(reply)), list(reply)]


def greedy(model, processor, messages, clips, inputs=inputs, **kwargs):
    batch = _placed(inputs(processor, messages, clips), model)
    return model.generate(**batch, do_sample=False, **kwargs)[0, batch["input_ids"].shape[1] :].tolist()


def _placed(batch, model):
    return {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in batch.items()}


def ask(text="", clips=1):
    """One user turn: the audio, then the text."""
    return [{"role": "user", "content": [{"type": "audio"}] * clips + [{"type": "text", "text": text}]}]


def gradients(model):
    """Take the gradients off the model."""
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def relative_error(ours, theirs):
    """Over all the tensors of two dictionaries. A tensor that one lacks counts as zeros."""
    error = sum(((ours.get(name, 0) - theirs.get(name, 0)) ** 2).sum() for name in {*ours, *theirs})
    return float((error / sum((tensor**2).sum() for tensor in theirs.values())).sqrt())
