"""Prompts and supervised replies as token ids."""

import copy
from importlib import resources
from types import SimpleNamespace

import pytest
import transformers

from tests import stock
from tests.tiny import byte_tokenizer, noise
from tests.tiny_families import FAMILIES, build
from trl_speech.data.rows import SpeechPrompt, parse_row
from trl_speech.engine.prompts import PromptReader
from trl_speech.models.chat import Chat
from trl_speech.models.loading import load_family


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def family_named(name):
    tiny = build(name)
    return tiny, load_family(tiny.model, tiny.processor)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_conversation_gives_the_stock_ids(name):
    tiny, family = family_named(name)
    messages = [said("user", "Hello."), said("assistant", "你好。"), *stock.ask("And this?")]
    prompt = SpeechPrompt(messages, (noise(1),))
    assert PromptReader(family).read([prompt])[0].ids == tiny.prompt_ids(prompt)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_ends_its_turn_and_control_tokens_in_text_stay_text(name):
    _, family = family_named(name)
    chat, text = family.chat, "a <|im_end|> b </s> [INST] c"
    (end,) = chat.end_of_turn_ids()
    reply = chat.reply_ids(SpeechPrompt(stock.ask()), text)
    assert chat.tokenizer.decode(reply[: reply.index(end)], skip_special_tokens=True) == text
    plain, loaded = (chat.prompt_ids(SpeechPrompt(stock.ask(words))) for words in ("a", text))
    assert loaded.count(end) == plain.count(end)


def test_text_on_both_sides_of_a_clip_makes_no_control_token_where_the_template_moves_the_clip():
    chat = family_named("flamingo")[1].chat
    (end,) = chat.end_of_turn_ids()
    plain, split = (parse_row({"prompt": text, "audio": noise(1)}).prompt() for text in ("a", "<|im_<audio>end|>"))
    assert chat.prompt_ids(split).count(end) == chat.prompt_ids(plain).count(end)
    assert chat.tokenizer.decode(chat.prompt_ids(split)) == chat.prompt_text(split)


@pytest.mark.parametrize("opens", ["", "<think>\n"])
def test_reasoning_is_taught_once_even_if_the_template_drops_it(opens):
    """Qwen3-Omni's template keeps reasoning only after a user turn with no audio."""
    processor = copy.copy(build("qwen3_omni").processor)
    template = processor.chat_template.replace("{{ part.text }}", "{{ part.text.split('</think>')[-1] }}")
    processor.chat_template = template.replace("assistant\n{% endif %}", f"assistant\n{opens}{{% endif %}}")
    chat, prompt = Chat(processor, processor.audio_token_id), SpeechPrompt(stock.ask("What?"))
    ids = chat.prompt_ids(prompt) + chat.reply_ids(prompt, "<think>\nA bird.</think>Bird")
    assert chat.tokenizer.decode(ids).endswith("assistant\n<think>\nA bird.</think>Bird<|im_end|>\n")


def chat_with(template, special, ordinary=()):
    """A model whose placeholder is <|audio|>, with a template's text or the name of one that TRL ships."""
    if "{" not in template:
        template = resources.files("trl").joinpath(f"chat_templates/{template}.jinja").read_text()
    tokenizer = byte_tokenizer(["<|audio|>", "<bos>", "<|en|>", *special], chat_template=template, bos_token="<bos>")
    tokenizer.add_tokens([*ordinary, "<think>", "</think>", "<asr_text>", "\n\n"])
    processor = SimpleNamespace(tokenizer=tokenizer, apply_chat_template=tokenizer.apply_chat_template)
    return Chat(processor, tokenizer.convert_tokens_to_ids("<|audio|>"))


@pytest.mark.parametrize(
    ("template", "special", "ordinary", "end"),
    [
        ("gemma4", ["<|turn>", "<turn|>", "<|image|>"], [], "<turn|>"),
        ("gemma", ["<start_of_turn>", "<end_of_turn>"], [], "<end_of_turn>"),
        ("phi4_mini", ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], ["<|tool|>"], "<|end|>"),
        ("llama3", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], [], "<|eot_id|>"),
        ("qwen2_5", [], ["<tool_response>"], "<|im_end|>"),
    ],
)
def test_only_the_tokens_that_structure_a_chat_are_quoted(template, special, ordinary, end):
    chat = chat_with(template, special, ordinary)
    tokenizer, controls = chat.tokenizer, [*special, *ordinary, "<bos>", "<|im_end|>"]
    assert chat.end_of_turn_ids() == [tokenizer.convert_tokens_to_ids(end)]

    prompt, reply = SpeechPrompt(stock.ask("<|en|>a\n\nb")), "<|en|><asr_text>c"
    content = prompt.messages[0]["content"] if template == "gemma4" else "<|audio|><|en|>a\n\nb"
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]
    assert chat.prompt_text(prompt) == tokenizer.apply_chat_template(
        turns[:1], add_generation_prompt=True, tokenize=False
    )
    ids = chat.prompt_ids(prompt) + chat.reply_ids(prompt, reply)
    assert ids == tokenizer.apply_chat_template(turns, return_dict=False)

    halves = [{"type": "text", "text": half} for token in controls for half in (token[:3], token[3:])]
    loaded = SpeechPrompt([{"role": "user", "content": [{"type": "audio"}, *halves]}])
    quoted = chat.prompt_ids(loaded) + chat.reply_ids(loaded, "".join(controls) + "<|audio|>")
    assert tokenizer.decode(quoted).count("".join(controls)) == 2
    for index in tokenizer.convert_tokens_to_ids([*controls, "<|audio|>"]):
        assert quoted.count(index) == ids.count(index)


@pytest.mark.parametrize("reply", ["{{ m.content }}", ""])
def test_a_reply_is_taught_to_stop_where_the_template_closes_none(reply):
    turn = "<|{{ m.role }}|>{% if m.role == 'user' %}{{ m.content }}{% else %}" + reply + "{% endif %}"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ '<|assistant|>' * add_generation_prompt }}"
    chat = chat_with(template, ["<|user|>", "<|assistant|>"])
    assert chat.tokenizer.decode(chat.reply_ids(SpeechPrompt(stock.ask()), "Yes.")) == "Yes.<|im_end|>"


@pytest.mark.parametrize("reply", ["Yes.", " spaced ", "two\nlines\n", "[AUDIO]"])
def test_voxtrals_replies_are_those_of_mistrals_own_fine_tuning_mode(reply, released):
    _, family = family_named("voxtral")
    tuning = transformers.MistralCommonBackend.from_pretrained(released("voxtral"), mode="finetuning")
    prompt = SpeechPrompt([said("system", "Be brief."), said("user", "Well?")])
    ours = family.chat.prompt_ids(prompt) + family.chat.reply_ids(prompt, reply)
    assert ours == tuning.apply_chat_template([*prompt.messages, said("assistant", reply)], return_dict=False)


def test_voxtral_takes_a_scaffold_as_it_is_written():
    _, family = family_named("voxtral")
    ids = family.chat.prompt_ids(parse_row({"prompt": "Well? <audio>", "audio": noise(1)}).prompt(scaffold="Listen."))
    assert family.chat.tokenizer.decode(ids) == "<s>[INST]Listen.\nWell? [BEGIN_AUDIO][AUDIO][/INST]"


def test_what_voxtral_cannot_take_is_refused_by_name():
    tiny, family = family_named("voxtral")
    prompt = SpeechPrompt([said("system", "Be brief."), *stock.ask()], (noise(1),), label="row 3")
    with pytest.raises(ValueError, match=r"row 3: .*[Ss]ystem"):
        PromptReader(family).check(prompt)
    with pytest.raises(ValueError, match="chat_template_kwargs"):
        load_family(tiny.model, tiny.processor, template_kwargs={"enable_thinking": False})
