"""Shrunken models with the released configs, tokenizers and templates of the Qwen models."""

import functools
import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import soundfile
import torch
import transformers
from datasets import Dataset
from safetensors import safe_open

from tests import stock
from tests.tiny import AUDIO, TEXT, noise
from tests.tiny_families import checkpoint
from tests.training import QUIET, lora
from trl_speech import SpeechSFTConfig, SpeechSFTTrainer, evaluate, export_model
from trl_speech.data.rows import SpeechPrompt, parse_row
from trl_speech.engine.prompts import PromptReader
from trl_speech.models import family_of
from trl_speech.models.loading import base_of, load_model
from trl_speech.models.omni import SPEAKING_PROMPT

pytestmark = pytest.mark.slow

QWEN2_AUDIO, QWEN2_5_OMNI = "Qwen2-Audio-7B-Instruct", "Qwen2.5-Omni-7B-AWQ"
QWEN3_OMNI = ["Qwen3-Omni-30B-A3B-Instruct", "Qwen3-Omni-30B-A3B-Thinking"]
RELEASES = [QWEN2_AUDIO, QWEN2_5_OMNI, *QWEN3_OMNI]
PLAIN = "<|audio_bos|><|AUDIO|><|audio_eos|>Detect the language and recognize the speech: <|en|>"


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def shrunken_config(source, name, folder):
    if name in QWEN3_OMNI:  # only its templates are at hand. Qwen3-ASR has its tokenizer
        settings = json.loads(Path(checkpoint("qwen3_omni", folder / "tiny"), "config.json").read_text())
        thinker = settings["thinker_config"]
        thinker["text_config"]["vocab_size"] = 152064
        thinker |= {"audio_token_id": 151676, "audio_start_token_id": 151669, "audio_end_token_id": 151670}
        thinker |= {"image_token_id": 151655, "video_token_id": 151656, "vision_start_token_id": 151652}
    else:
        settings = json.loads((source / name / "config.json").read_text())
        thinker = settings.get("thinker_config", settings)
        thinker["text_config"] |= TEXT
        thinker["audio_config"] |= AUDIO
    if name == QWEN2_5_OMNI:
        del settings["quantization_config"]
        thinker["audio_config"] |= {"output_dim": TEXT["hidden_size"], "num_hidden_layers": 2}
        thinker["vision_config"] |= {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
        thinker["text_config"]["rope_scaling"]["mrope_section"] = [2, 1, 1]
    if name != QWEN2_AUDIO:
        settings["enable_audio_output"] = False
    return transformers.AutoConfig.for_model(**settings)


@pytest.fixture(scope="module")
def shrunken(real_data, tmp_path_factory):
    """A function from a release's name to its folder, in bf16 as released, and its family."""
    source = real_data / "checkpoints"

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("release")
        config = shrunken_config(source, name, folder)
        torch.manual_seed(0)
        transformers.AutoModelForMultimodalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        files = [source / QWEN2_AUDIO / "vocab.json", source / QWEN2_AUDIO / "merges.txt"]
        files += [*(source / "Qwen3-ASR").iterdir()] * (name in QWEN3_OMNI) + [*(source / name).iterdir()]
        for file in files:
            if file.name not in ("config.json", "model.safetensors.index.json"):
                shutil.copyfile(file, folder / file.name)
        if name == QWEN2_5_OMNI:
            torch.save({}, folder / "spk_dict.pt")
        family = family_of(config)
        return str(folder), family(getattr(config, "thinker_config", config), family.load_processor(folder))

    return make


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_trains_evaluates_and_exports(name, shrunken, real_data, tmp_path):
    folder, family = shrunken(name)
    soundfile.write(tmp_path / "clip.wav", noise(1), 16000)
    question = PLAIN if name == QWEN2_AUDIO else "What?"
    row = {"audio": str(tmp_path / "clip.wav"), "prompt": question, "reference": "A bird.", "solution": "bird"}
    rows = Dataset.from_list([row])
    args = SpeechSFTConfig(str(tmp_path / "run"), learning_rate=0.01, **QUIET)
    trainer = SpeechSFTTrainer(folder, args, train_dataset=rows, peft_config=lora(), processing_class=family.processor)
    trainer.train()
    trainer.save_model()
    result = evaluate(trainer.model, rows, processor=family.processor, max_completion_length=2, resamples=1)

    exported = export_model(tmp_path / "run", tmp_path / "exported")
    model = transformers.AutoModelForMultimodalLM.from_pretrained(exported)
    model = getattr(model, "thinker", model)
    text = family.chat.prompt_text(parse_row(row).prompt())
    inputs = family.processor(text=[text], audio=[soundfile.read(row["audio"])[0]], return_tensors="pt")
    with torch.no_grad():
        logits, trained = (m(**inputs).logits[0, -1] for m in (model, base_of(trainer.model).eval()))
    torch.testing.assert_close(logits, trained, atol=1e-4, rtol=1e-4)
    reply = model.generate(**inputs, max_new_tokens=2, do_sample=False, repetition_penalty=1.0)[0, -2:]
    assert result.records[0].reply == family.processor.decode(reply, skip_special_tokens=True)

    if name == QWEN2_AUDIO:
        index = json.loads((real_data / "checkpoints" / name / "model.safetensors.index.json").read_text())
        with safe_open(exported / "model.safetensors", "pt") as tensors:
            assert set(tensors.keys()) == {k for k in index["weight_map"] if not re.search(r"\.([2-9]|\d\d)\.", k)}


@pytest.mark.parametrize("name", RELEASES)
def test_every_turns_target_is_what_the_stock_template_writes(name, shrunken):
    _, family = shrunken(name)
    messages = [said("system", "Be brief."), said("user", "Hello."), said("assistant", "你好。")]
    messages += [*stock.ask("And this?"), said("assistant", "A bird."), said("user", "Sure?"), said("assistant", "Yes")]
    for turn in (2, 4, 6):
        prompt, reply = SpeechPrompt(messages[:turn]), messages[turn]["content"][0]["text"]
        target = family.chat.reply_ids(prompt, reply)
        written = family.processor.apply_chat_template(messages[: turn + 1], tokenize=False)
        assert family.chat.prompt_ids(prompt) + target == family.chat.tokenizer.encode(written)
        assert family.chat.tokenizer.decode(target) == f"{reply}<|im_end|>\n"


def test_language_tags_and_timestamps_stay_tokens_and_controls_do_not(shrunken):
    chat = shrunken(QWEN2_AUDIO)[1].chat
    text, prompt = "<|en|><|0.00|>Hello<|1.50|>", SpeechPrompt(stock.ask("<|en|>"))
    assert chat.reply_ids(prompt, text) == chat.tokenizer.encode(text + "<|im_end|>\n")
    assert chat.prompt_ids(prompt).count(chat.tokenizer.convert_tokens_to_ids("<|en|>")) == 1
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
    assert max(chat.reply_ids(prompt, "".join(controls))[:-2]) < min(chat.tokenizer.convert_tokens_to_ids(controls))


def test_the_base_models_prompt_takes_no_template(shrunken):
    _, family = shrunken(QWEN2_AUDIO)
    prompt = parse_row({"prompt": PLAIN, "audio": noise(1)}).prompt()
    expected = family.processor(text=PLAIN, audio=[noise(1)], sampling_rate=16000)["input_ids"][0]
    assert PromptReader(family).read([prompt])[0].ids == list(expected)
    assert family.chat.reply_ids(prompt, "Hello") == family.chat.tokenizer.encode("Hello<|im_end|>")
    for row in ({"prompt": PLAIN}, {"prompt": PLAIN + "<|im_start|>", "audio": noise(1)}):
        with pytest.raises(ValueError, match="audio placeholder"):
            PromptReader(family).check(parse_row(row).prompt())


def test_qwen2_5_omni_says_once_that_it_will_not_speak_under_another_system_prompt(shrunken):
    _, family = shrunken(QWEN2_5_OMNI)
    chat = type(family)(family.config, family.processor).chat
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chat.prompt_ids(SpeechPrompt([said("system", SPEAKING_PROMPT), *stock.ask()]))
        assert not caught
        for text in ("One?", "Two?"):
            chat.prompt_ids(SpeechPrompt(stock.ask(text)))
    assert [SPEAKING_PROMPT in str(warning.message) for warning in caught] == [True]


def test_auto_is_the_bf16_of_a_release_whose_config_names_no_dtype(shrunken, tmp_path):
    folder = shutil.copytree(shrunken(QWEN2_AUDIO)[0], tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    del settings["dtype"]
    (folder / "config.json").write_text(json.dumps(settings))
    assert {p.dtype for p in load_model(folder, dtype="auto").parameters()} == {torch.bfloat16}
