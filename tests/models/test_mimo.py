"""MiMo-Audio against what its authors' code computed from small random weights."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from tests import stock
from tests.models.test_training import METHODS, make_trainer, trainable
from tests.tiny import noise
from tests.training import QUIET, lora, shake, views_dataset
from trl_speech import SpeechSFTConfig, SpeechSFTTrainer, evaluate, export_model
from trl_speech.cli import main
from trl_speech.data.rows import SpeechPrompt
from trl_speech.engine.network import Network
from trl_speech.engine.prompts import PromptReader
from trl_speech.engine.proof import find_fault
from trl_speech.engine.responder import Responder
from trl_speech.engine.scoring.log_probs import ForwardPass
from trl_speech.models.loading import base_of, load_family, load_model
from trl_speech.models.mimo import MiMoAudioFeatureExtractor, MiMoAudioForConditionalGeneration, MiMoAudioProcessor
from trl_speech.models.mimo.released import Release

pytestmark = pytest.mark.filterwarnings("error:The engine could not be checked")
QUESTION = "Summarize the audio."


@pytest.fixture(scope="module")
def source(real_data):
    return real_data / "checkpoints" / "MiMo-Audio-tiny"


@pytest.fixture(scope="module")
def expected(source):
    return load_file(source / "expected.safetensors")


@pytest.fixture(scope="module")
def mimo(source):
    """The model and its processor. Tests only read them."""
    return MiMoAudioForConditionalGeneration.from_pretrained(source / "model"), MiMoAudioProcessor.from_pretrained(
        source / "model"
    )


@pytest.fixture
def apart(source, tmp_path):
    """The model and its audio tokenizer, where the one does not lead to the other."""
    places = {"model": tmp_path / "mimo", "tokenizer": tmp_path / "elsewhere" / "codec"}
    return [shutil.copytree(source / name, place, copy_function=shutil.copyfile) for name, place in places.items()]


@pytest.fixture(scope="module")
def rows():
    return views_dataset(solution="a", reference="a", chosen="a", rejected="b")


def inputs(processor, messages, clips, **options):
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    return dict(processor(text, [np.asarray(clip) for clip in clips], return_tensors="pt"))


def last_logits(model, processor, waveform):
    with torch.no_grad():
        return base_of(model).eval()(**inputs(processor, stock.ask(QUESTION), [waveform])).logits[0, -1]


def spoken(messages, *waveforms):
    return SpeechPrompt(messages, tuple({"array": np.asarray(one), "sampling_rate": 24000} for one in waveforms))


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("clip", ["short", "long"])
@torch.no_grad()
def test_each_stage_gives_the_authors_tensors(clip, mimo, expected):
    model, processor = mimo
    batch = inputs(processor, stock.ask(QUESTION), [expected[f"{clip}.waveform"]])
    tower, (log_mel,) = model.model.audio_tower, batch["input_features"]
    torch.testing.assert_close(log_mel.T, expected[f"{clip}.log_mel"], atol=5e-5, rtol=0)
    torch.testing.assert_close(tower.states(log_mel), expected[f"{clip}.features"], atol=5e-5, rtol=0)

    every_codebook = type(tower)(tower.config, 10)
    release = Release.find(model.name_or_path, None, {})
    every_codebook.load_state_dict({k.split(".", 2)[2]: v for k, v in release.weights(10).items() if "tower" in k})
    assert every_codebook(log_mel).tolist() == expected[f"{clip}.codes"].tolist()

    audio = model.get_audio_features(batch["input_features"], batch["input_features_mask"])
    text, codes = expected[f"{clip}.input_ids"][0, ::4], expected[f"{clip}.input_ids"][1:].T.unflatten(0, (-1, 4))
    assert batch["input_ids"][0].tolist() == text.tolist()
    assert audio.last_hidden_state.tolist() == codes[text == model.config.audio_token_id].tolist()
    torch.testing.assert_close(audio.pooler_output, expected[f"{clip}.patch_embeddings"], atol=5e-6, rtol=0)
    torch.testing.assert_close(model(**batch).logits[0, -1], expected[f"{clip}.logits"], atol=5e-6, rtol=0)


def test_the_released_front_end_gives_the_authors_log_mel(expected):
    log_mel = MiMoAudioFeatureExtractor().log_mel(expected["short.waveform"].numpy())
    torch.testing.assert_close(log_mel.T, expected["short.log_mel_released"], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "question", "options"),
    [("", QUESTION, {}), ("_thinking", QUESTION, {"enable_thinking": True}), ("_dialogue", "", {})],
)
@torch.no_grad()
def test_the_engine_gives_the_authors_ids_and_logits(kind, question, options, mimo, expected):
    model, processor = mimo
    family, waveform = load_family(model, template_kwargs=options), expected["short.waveform"]
    (prompt,) = PromptReader(family).read([spoken(stock.ask(question), waveform)])
    assert prompt.ids == expected[f"short.input_ids{kind}"][0, ::4].tolist()
    logits = expected[f"short.logits{kind}"]
    batch = inputs(processor, stock.ask(question), [waveform], **options)
    torch.testing.assert_close(model(**batch).logits[0, -1], logits, atol=5e-6, rtol=0)
    scores = ForwardPass(Network(model, family), [prompt] * 256, [[token] for token in range(256)]).scores()
    torch.testing.assert_close(scores["log_probs"].flatten(), logits.log_softmax(0)[:256])


def test_a_clip_is_heard_the_same_in_any_batch_and_replies_are_generates(mimo, expected):
    """In the authors' batches, an odd clip beside a longer one gets other codes."""
    model, processor = mimo
    clips = [expected["short.waveform"], expected["long.waveform"][:9000], expected["long.waveform"][:49]]
    asked = [(stock.ask(QUESTION), clips[:1]), (stock.ask("Which?", clips=2), clips[1:]), (stock.ask("Hi", 0), [])]
    options = {"max_new_tokens": 6, "suppress_tokens": load_family(model).media_token_ids()}
    alone = [stock.greedy(model, processor, *one, inputs=inputs, **options) for one in asked]

    batch = inputs(processor, [messages for messages, _ in asked], clips)
    audio = model.get_audio_features(batch["input_features"], batch["input_features_mask"]).pooler_output
    torch.testing.assert_close(audio[:19], expected["short.patch_embeddings"], atol=5e-6, rtol=0)
    assert model.generate(**batch, **options)[:, -6:].tolist() == alone
    responder, prompts = Responder(model), [spoken(messages, *heard) for messages, heard in asked]
    assert [list(reply.ids) for reply in responder.reply(prompts, 6)] == alone
    responder.family.slow_path = "it is tested"
    assert [list(reply.ids) for reply in responder.reply(prompts, 6)] == alone


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_proof_at_load_passes(dtype, source):
    model = load_model(source / "model", dtype=dtype)
    assert find_fault(Network(model, load_family(model)), SpeechPrompt(stock.ask("Hi <|im_end|>"), (noise(1),))) is None


@pytest.mark.parametrize("slow_path", [None, "it is tested"])
def test_gradients_are_those_of_the_models_own_forward(slow_path, source, mimo, expected):
    model, waveform, reply = load_model(source / "model"), expected["short.waveform"], [5, 6, 7]
    family = load_family(model)
    family.slow_path = slow_path
    prompts = PromptReader(family).read([spoken(stock.ask(QUESTION), waveform)])
    ForwardPass(Network(model, family), prompts, [reply]).scores()["log_probs"].sum().backward()
    ours = stock.gradients(model)
    stock.log_probs(model, mimo[1], stock.ask(QUESTION), [waveform], reply, inputs=inputs).sum().backward()
    assert any("speech_embeddings" in name for name in ours)
    assert stock.relative_error(ours, stock.gradients(model)) < 1e-5


def test_a_chat_with_audio_files_and_a_target(mimo, expected, tmp_path):
    model, processor = mimo
    soundfile.write(tmp_path / "clip.wav", expected["short.waveform"].numpy(), 24000, subtype="FLOAT")
    parts = [{"type": "audio", "path": str(tmp_path / "clip.wav")}, {"type": "text", "text": QUESTION}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
    torch.testing.assert_close(model(**batch).logits[0, -1], expected["short.logits"], atol=5e-6, rtol=0)
    chat = load_family(model).chat
    assert chat.tokenizer.decode(chat.reply_ids(SpeechPrompt(stock.ask()), "A bird.")) == "A bird.<|im_end|>\n"


def test_a_turns_text_is_tokenised_apart_from_its_opening(source, mimo):
    processor = MiMoAudioProcessor.from_pretrained(source / "model")
    backend: Tokenizer = processor.tokenizer.backend_tokenizer
    vocabulary = backend.get_vocab() | {"ĊĊ": 270}
    backend.model = models.BPE(vocabulary, [("Ċ", "Ċ")])
    assert processor.tokenizer.encode("user\n\n").count(270) == 1
    messages = stock.ask("\n", clips=0)
    ids = load_family(mimo[0], processor).chat.prompt_ids(SpeechPrompt(messages))
    assert ids == inputs(processor, messages, [])["input_ids"][0].tolist() and 270 not in ids[:10]


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("method", METHODS)
def test_a_run_trains_resumes_and_its_folder_is_a_model(
    method, tuning, source, mimo, expected, rows, tmp_path, monkeypatch
):
    monkeypatch.setitem(METHODS[method][1], "train_audio_encoder", False)
    trainer = make_trainer(method, str(source / "model"), tuning == "lora", rows, tmp_path / "run")
    before = trainable(trainer)
    trainer.train()
    trainer.save_model()
    after = trainable(trainer)
    moved = [name for name in after if (after[name] != before[name]).any()]
    assert any("language_model" in name for name in moved) and not any("audio_tower" in name for name in after)
    assert trainer.family.slow_path is None
    assert any("speech_embeddings" in name for name in moved) == trainer.args.train_projector

    resumed = make_trainer(method, str(source / "model"), tuning == "lora", rows, tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(trainable(resumed), after)
    saved, live = (
        last_logits(m, mimo[1], expected["short.waveform"]) for m in (load_model(tmp_path / "run"), trainer.model)
    )
    torch.testing.assert_close(saved, live)
    assert len(evaluate(str(tmp_path / "run"), rows, max_completion_length=2, resamples=10).records) == 4


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_export_writes_the_released_layout_with_every_unused_weight(tuning, apart, mimo, expected, rows, tmp_path):
    folder, codec = apart
    edit(folder / "config.json", architectures=["MiMoAudioModel"])
    loading = {"audio_tokenizer": str(codec)}
    args = SpeechSFTConfig(str(tmp_path / "run"), train_projector=True, model_init_kwargs=loading, **QUIET)
    trainer = SpeechSFTTrainer(str(folder), args, train_dataset=rows, peft_config=lora() if tuning == "lora" else None)
    shake(trainer.model)
    trainer.save_model()
    exported = export_model(tmp_path / "run", tmp_path / "exported")  # the run remembers its audio tokenizer

    theirs, ours = (load_file(place / "model.safetensors") for place in (folder, exported))
    assert {name: tensor.shape for name, tensor in ours.items()} == {name: t.shape for name, t in theirs.items()}
    changed = {name.split(".")[0] for name in theirs if not theirs[name].equal(ours[name])} - {"lm_head"}
    assert changed == {"model", "speech_embeddings", "input_local_transformer", "speech_group_downcast"}
    assert json.loads((exported / "config.json").read_text()) == json.loads((folder / "config.json").read_text())
    for file in [*codec.iterdir(), folder / "tokenizer.json", folder / "tokenizer_config.json"]:
        assert (
            exported / ("audio_tokenizer" if file.parent == codec else "") / file.name
        ).read_bytes() == file.read_bytes()

    moved = codec.rename(tmp_path / "moved")
    with pytest.raises(OSError, match="`audio_tokenizer`"):
        export_model(tmp_path / "run", tmp_path / "again")
    flags = {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "again", "audio_tokenizer": moved}
    main(["export", "--dtype", "bfloat16", *(f"--{name}={value}" for name, value in flags.items())])
    assert load_model(tmp_path / "again", dtype="auto").dtype == torch.bfloat16
    trained, reopened = (
        last_logits(m, mimo[1], expected["short.waveform"]) for m in (trainer.model, load_model(exported))
    )
    torch.testing.assert_close(reopened, trained)
    assert not torch.allclose(trained, expected["short.logits"], atol=1e-3)

    weights = load_file(moved / "model.safetensors")
    save_file({name: -tensor for name, tensor in weights.items()}, tmp_path / "other")
    (tmp_path / "other").replace(moved / "model.safetensors")
    with pytest.raises(ValueError, match=r"audio.tower|another audio tokenizer"):
        export_model(tmp_path / "run", tmp_path / "wrong", audio_tokenizer=moved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"codebook_size": [64] * 10}, "do not fit"), ({"encoder_causal": True}, "encoder_causal"), (None, "is not MiMo")],
)
def test_a_wrong_audio_tokenizer_is_refused(settings, message, apart):
    folder, codec = apart
    edit(codec / "config.json", **settings or {})
    with pytest.raises(ValueError, match=message):
        load_model(folder, audio_tokenizer=codec if settings else folder)


def test_what_mimo_audio_cannot_do_is_refused(source, tiny_model, rows, tmp_path):
    args = SpeechSFTConfig(str(tmp_path), train_audio_encoder=True, **QUIET)
    with pytest.raises(ValueError, match="train_audio_encoder"):
        SpeechSFTTrainer(str(source / "model"), args, train_dataset=rows)
    with pytest.raises(ValueError, match="`audio_tokenizer` is for MiMo-Audio"):
        load_model(tiny_model, audio_tokenizer=source / "tokenizer")


@pytest.mark.slow
def test_it_distils_from_a_teacher_of_its_kind_and_its_cards_example_runs(apart, source, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows.to_parquet("rows.parquet")
    flags = "--dataset_name rows.parquet --output_dir run --use_peft --max_steps 1 --per_device_train_batch_size 2"
    models = ["--model_name_or_path", apart[0], "--audio_tokenizer", apart[1]]
    models += ["--teacher_model_name_or_path", source / "model"]
    main(["distill", *flags.split(), "--max_completion_length", "2", "--use_cpu", "--bf16=false", *map(str, models)])
    soundfile.write("question.wav", noise(0.2), 16000)
    example = {}
    exec((tmp_path / "run" / "README.md").read_text().split("```python")[1].split("```")[0], example)
    assert len(example["reply"])
