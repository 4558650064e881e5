"""Teachers that hear the clean view or read the transcript, against two stock forwards."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import stock
from tests.tiny import AUDIO, TEXT, noise, text_checkpoint, tiny_checkpoint
from tests.tiny_families import checkpoint
from tests.training import QUIET, clip, count_calls, dataset, heard, load, lora, shake, train, twin, weights
from trl_speech import (
    AcousticRanges,
    CrossAcousticDistillationConfig,
    CrossAcousticDistillationTrainer,
    ParaBridgeConfig,
    ParaBridgeTrainer,
    augment_views,
    cli,
)
from trl_speech.cli.training import parse, training_data
from trl_speech.data.clips import pack_clip
from trl_speech.data.recipes import effects_of
from trl_speech.models.loading import base_of

# The views of the first row are equally long, so their token ids are equal. The others have too few or too many.
ROWS = [
    {"views": [clip(0.5, 10 * row + view) if not row else clip(0.4 + view / 5, 10 * row + view) for view in range(n)]}
    | {"prompt": "Say.", "transcript": f"Words {'!' * row}"}
    for row, n in enumerate([4, 2, 6, 1])
]


def recording(trainer_class):
    class Recording(trainer_class):
        def _generate_single_turn(self, prompt_ids, images):
            self.replies = super()._generate_single_turn(prompt_ids, images)
            self.drawn = [(rollout.example.index, rollout.view) for rollout in images.rollouts]
            return self.replies

    return Recording


@pytest.fixture
def make(tiny_model, tmp_path):
    def make(data=None, peft=None, teacher_model=None, **options):
        trainer_class = ParaBridgeTrainer if "scaffold" in options else CrossAcousticDistillationTrainer
        batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
        sampling = {"max_completion_length": 7, "generation_kwargs": {"eos_token_id": list(range(0, 256, 5))}}
        args = trainer_class.config_class(tmp_path / "out", **{**QUIET, **batch, **sampling, **options})
        data = dataset(*ROWS) if data is None else data
        return recording(trainer_class)(tiny_model, teacher_model, args, data, peft_config=peft)

    return make


def plain_loss(trainer, student, processor, teacher_logits):
    terms, beta = [], trainer.beta
    for (row, view), reply in zip(trainer.drawn, trainer.replies, strict=True):
        ours = stock.logits(student, processor, stock.ask("Say."), heard(ROWS[row]["views"][view]), reply)
        theirs = teacher_logits(ROWS[row], view, reply).detach()
        s, t = ((logits.double() / trainer.temperature).softmax(-1) for logits in (ours, theirs))
        kl = lambda p, q: (p * (p / q).log()).sum(-1)  # noqa: E731
        m = (1 - beta) * s + beta * t
        terms.append(kl(t, s) if beta == 0 else beta * kl(t, m) + (1 - beta) * kl(s, m))
    return torch.cat(terms).mean()


def assert_equals_plain(trainer, processor, teacher_logits):
    student = twin(shake(trainer.model))
    (ours,) = train(trainer)
    loss = plain_loss(trainer, student, processor, teacher_logits)
    loss.backward()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert stock.relative_error(ours, stock.gradients(student)) < 1e-4


def listener(teacher, processor, hears="clean", scaffold=""):
    """A speech teacher's logits, with its messages written out."""

    def logits(row, view, reply):
        if hears == "transcript":
            return stock.logits(teacher, processor, written(row), [], reply)
        messages = stock.ask("Say.")
        messages[0]["content"][:0] = [{"type": "text", "text": f"{scaffold}\n"}] if scaffold else []
        return stock.logits(teacher, processor, messages, heard(row["views"][view if hears == "same" else 0]), reply)

    return logits


def written(row):
    return [{"role": "user", "content": f"{row['transcript'].strip()}\nSay."}]


@pytest.mark.parametrize(
    "options",
    [
        {"peft": lora(), "train_projector": True},
        {
            "peft": lora(),
            "train_audio_encoder": True,
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 1,
        },
        {"train_audio_encoder": True, "beta": 0.5, "num_views": 1},
        {"peft": lora(), "teacher_hears": "transcript", "num_views": 2},
        {"peft": lora(), "separate": True},
        {"peft": lora(), "scaffold": "Hark", "teacher_hears": "clean", "num_views": 3},
        {"peft": lora(), "scaffold": "Hark", "num_views": 2},
    ],
)
def test_loss_and_gradients_equal_two_stock_forwards(make, tiny_model, tmp_path, options):
    options, (teacher, processor) = dict(options), load(tiny_model)
    if options.pop("separate", False):
        folder = tiny_checkpoint(tmp_path / "teacher", text={**TEXT, "hidden_size": 48}, audio={**AUDIO, "d_model": 24})
        teacher, options["teacher_model"] = load(folder)[0], folder
    trainer = make(**options)
    hears, scaffold = trainer.args.teacher_hears, options.get("scaffold")
    assert_equals_plain(trainer, processor, listener(teacher, processor, hears, scaffold))
    assert len(trainer.drawn) == len(ROWS) * trainer.args.num_views


@pytest.mark.parametrize(
    ("options", "loaded"),
    [
        ({}, False),
        ({"special_tokens": [], "kind": "llama"}, True),
        ({"kind": "granite", "logits_scaling": 0.5}, False),
        ({"kind": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0}, False),
    ],
)
def test_a_text_teacher_reads_the_transcript_in_its_own_template(make, tiny_model, tmp_path, options, loaded):
    folder = text_checkpoint(tmp_path / "text", **options)
    teacher, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    handed, (model, processor) = copy.deepcopy(teacher), load(tiny_model)
    lacking = model.config.text_config.vocab_size - teacher.config.vocab_size

    def logits(row, view, reply):
        prompt = tokenizer.apply_chat_template(written(row), add_generation_prompt=True)["input_ids"]
        found = teacher(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
        return torch.cat([found, found.mean(-1, keepdim=True).expand(-1, lacking)], -1)

    trainer = make(peft=lora(), teacher_model=handed if loaded else folder, teacher_hears="transcript")
    assert_equals_plain(trainer, processor, logits)
    assert handed.lm_head.weight.shape == teacher.lm_head.weight.shape


def test_a_text_teacher_is_refused_where_it_cannot_teach(make, tmp_path):
    folder = text_checkpoint(tmp_path / "text")
    with pytest.raises(ValueError, match="text model, which hears nothing"):
        make(teacher_model=folder)
    with pytest.raises(ValueError, match="several clips"):
        make(dataset({**ROWS[0], "audios": [clip(0.3, 0)]}), teacher_model=folder, teacher_hears="transcript")
    scaled = AutoModelForCausalLM.from_pretrained(folder)
    scaled.register_forward_hook(lambda _, args, output: type(output)(logits=2 * output.logits))
    with pytest.raises(ValueError, match="changes its logits"):
        make(teacher_model=scaled, teacher_hears="transcript").train()
    file = Path(folder, "tokenizer.json")
    stored = json.loads(file.read_text())
    stored["model"]["vocab"]["aa"] = stored["model"]["vocab"].pop("a")
    file.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="another vocabulary"):
        make(teacher_model=folder, teacher_hears="transcript")


def test_the_clean_view_is_always_drawn_and_the_others_take_turns(make):
    trainer, seen = make(dataset(*[ROWS[2]] * 4), lora(), num_views=2, max_steps=3), set()
    trainer._record = lambda *_: seen.add(tuple(view for _, view in trainer.drawn))
    trainer.train()
    assert {views[::2] for views in seen} == {(0, 0, 0, 0)}
    assert len({view for views in seen for view in views[1::2]} - {0}) > 3


@pytest.mark.parametrize(("encoder", "clips"), [(False, 4), (True, 5)])
def test_the_teacher_hears_the_clean_view_once_for_all_the_views(make, encoder, clips):
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "activation_checkpointing": False}
    trainer = make(dataset(ROWS[0]), lora(), train_audio_encoder=encoder, **batch)
    calls = count_calls(base_of(trainer.model).model.audio_tower.conv1)
    trainer.train()
    assert sum(calls) == clips


@pytest.mark.parametrize(("hears", "peft"), [("clean", lora()), ("transcript", None)])
def test_resuming_keeps_the_teacher_and_the_draws(make, tiny_model, tmp_path, hears, peft):
    def run(**kwargs):
        options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
        trainer = make(peft=copy.deepcopy(peft), train_audio_encoder=True, teacher_hears=hears, **options)
        trainer.train(**kwargs)
        return trainer

    unbroken, resumed = run(), run(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    assert stock.relative_error(weights(resumed.model), weights(unbroken.model)) < 1e-6
    teacher, processor = load(tiny_model)
    logged = resumed.evaluate(dataset(*ROWS))["eval_loss"]
    expected = plain_loss(resumed, resumed.model, processor, listener(teacher, processor, hears))
    assert logged == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"audio": clip(0.5, 0)}], {}, "nothing to learn.*augment_views"),
        ([{"prompt": "Text."}], {"require_audio": False}, "nothing to learn"),
        ([ROWS[0], {**ROWS[1], "transcript": " "}], {"teacher_hears": "transcript"}, "Row 1.*no `transcript`"),
        (ROWS, {"teacher_hears": "same"}, "'clean' or 'transcript'"),
        (ROWS, {"num_views": 0}, "at least 1"),
    ],
)
def test_what_cannot_teach_is_refused_before_the_first_step(make, rows, options, message):
    with pytest.raises(ValueError, match=message):
        make(dataset(*rows), **options)


def test_the_transcript_replaces_only_the_clip_that_varies(make):
    rows = [{**ROWS[0], "audios": [clip(0.3, 0)]}, {"audio": clip(0.5, 1), "text": "a <audio> b"}, {"prompt": "Hi."}]
    batch = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1}
    trainer = make(dataset(*rows), lora(), teacher_hears="transcript", num_views=1, **batch)
    trainer.train()
    told = [rollout.teacher_prompt for rollout in trainer._buffered_inputs[0].rollouts]
    assert [[len(sound.samples) for sound in prompt.sounds] for prompt in told] == [[4800], [], []]
    for prompt, words in zip(told, ["Words\nSay.", "a <audio> b", "Hi."], strict=True):
        assert words in trainer.processing_class.decode(prompt.ids)


@pytest.mark.parametrize(
    ("options", "heard_views"),
    [
        ({"scaffold": "voice"}, {0, 2}),
        ({"scaffold": "background"}, {0, 1}),
        ({"scaffold": "Is it a child?", "cue_carrier": "voice"}, {0, 2}),
        ({"scaffold": ""}, {0, 1, 2, 3}),
    ],
)
def test_a_clean_teacher_never_labels_a_view_that_has_lost_its_cue(make, options, heard_views):
    data = augment_views(dataset(*({"audio": clip(0.5, i)} for i in range(4))))  # voice, room+noise, babble+telephone
    trainer = make(data, lora(), teacher_hears="clean", num_views=4, **options)
    trainer.train()
    assert {view for _, view in trainer.drawn} == heard_views


@pytest.mark.parametrize(
    ("columns", "options", "allowed"),
    [
        ({}, {"cue_carrier": "voice"}, {"room", "noise"}),
        ({"cue": None}, {"all_cued": True}, {"room"}),
        ({"scaffold": "background_zh"}, {}, {"room", "speed", "pitch"}),
        ({"teacher_prompt": "Heed."}, {}, {"room"}),
    ],
)
def test_augmentation_spares_a_cue_that_no_label_names(columns, options, allowed):
    (row,) = augment_views(dataset({"audio": clip(0.5, 0), **columns}), 8, **options)
    assert {effect for view in row["views"] for effect in effects_of(view)} == allowed


def test_a_cue_that_a_recipe_mixed_in_stays_in_the_new_views():
    silent = dataset({"audio": pack_clip(noise(0.5) / 100)})
    (mixed,) = augment_views(silent, 2, conditions=["noise"], ranges=AcousticRanges(snr_db=(-20, -20)))
    (row,) = augment_views(dataset({"audio": mixed["views"][1]}), 2, conditions=["room"])
    first, in_a_room = (view.std() for view in heard(*row["views"]))
    assert in_a_room == pytest.approx(first, rel=0.1)


@pytest.mark.parametrize(
    ("command", "effects"),
    [("distill", {"speed", "pitch", "room", "noise", "babble", "telephone"}), ("parabridge", {"room", "noise"})],
)
def test_a_bare_folder_trains_from_the_command_line(tiny_model, tmp_path, monkeypatch, command, effects):
    (tmp_path / "calls").mkdir()
    for index in range(4):
        (tmp_path / "calls" / f"{index}.wav").write_bytes(clip(0.5, index)["bytes"])
    seen, sample = set(), CrossAcousticDistillationTrainer._sample

    def listening(trainer, batch):
        seen.update(effect for prompt in batch.prompts for effect in effects_of(prompt.source.clips[0]))
        return sample(trainer, batch)

    monkeypatch.setattr(CrossAcousticDistillationTrainer, "_sample", listening)
    monkeypatch.chdir(tmp_path)
    flags = f"""--model_name_or_path {tiny_model} --dataset_name calls --augment_views 4 --output_dir out --use_cpu
        --bf16 false --use_peft --lora_target_modules all-linear --max_steps 2 --per_device_train_batch_size 2
        --max_completion_length 3 --report_to none --teacher_hears clean --num_views 4 --eval_strategy steps
        --eval_steps 1 --eval_dataset_name calls"""
    cli.main([command, *flags.split()])
    log = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert [line["eval_loss"] > 0 for line in log if "eval_loss" in line] == [True, True]
    assert seen == effects
    assert Path("out/adapter_model.safetensors").exists()


def test_the_defaults():
    ours, joint = CrossAcousticDistillationConfig("out", use_cpu=True), ParaBridgeConfig("out", use_cpu=True)
    assert (ours.teacher_hears, ours.num_views, ours.teacher, ours.beta) == ("clean", 4, "frozen", 0.0)
    assert (joint.teacher_hears, joint.num_views) == ("same", 1)


@pytest.mark.parametrize(("options", "rate"), [({"peft": lora()}, 1e-4), ({}, 2e-5), ({"learning_rate": 3e-3}, 3e-3)])
def test_an_adapter_has_a_higher_default_rate_than_full_tuning(make, options, rate):
    assert make(**options).args.learning_rate == rate


def heard_by_stock(model, processor, view, reply):
    """A stock forward's logits, and the embeddings that its decoder was given for the audio."""
    given, messages = [], stock.ask("Say.")
    decoder = base_of(model).model.language_model
    with decoder.register_forward_pre_hook(lambda _, __, named: given.append(named["inputs_embeds"]), with_kwargs=True):
        logits = stock.logits(model, processor, messages, heard(view), reply)
    ids = stock.inputs(processor, messages, heard(view))["input_ids"][0]
    return logits, given[0][0, : len(ids)][ids == processor.audio_token_id]


def stretched(embeddings, count):
    """Linear interpolation between the tokens' centres."""
    places = ((torch.arange(count) + 0.5) * len(embeddings) / count - 0.5).clamp(0, len(embeddings) - 1)
    return torch.lerp(embeddings[places.floor().long()], embeddings[places.ceil().long()], (places % 1)[:, None])


@pytest.mark.parametrize(
    "options",
    [
        {"peft": lora(), "train_audio_encoder": True},
        {"train_projector": True, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1},
        {"peft": lora(), "train_audio_encoder": True, "separate": True},
    ],
)
def test_the_feature_term_equals_its_formula_on_views_of_the_first_take(make, tiny_model, options):
    options, (teacher, processor) = dict(options), load(tiny_model)
    takes = [{"views": row["views"][:count], "prompt": "Say."} for row, count in zip(ROWS, [1, 2, 1, 1], strict=True)]
    rows = augment_views(dataset(*takes), conditions=["speed", "noise"], ranges=AcousticRanges(speed=(0.6, 1.6)))
    trainer = make(rows, teacher_model=tiny_model if options.pop("separate", 0) else None, feature_weight=3, **options)
    student = twin(shake(trainer.model))
    (ours,) = train(trainer)

    terms, matched = [], 0
    for (row, view), reply in zip(trainer.drawn, trainer.replies, strict=True):
        views = rows[row]["views"]
        logits, embeddings = heard_by_stock(student, processor, views[view], reply)
        with torch.no_grad():
            taught, clean = heard_by_stock(teacher, processor, views[0], reply)
        term = (taught.softmax(-1) * (taught.log_softmax(-1) - logits.log_softmax(-1))).sum(-1)
        if views[view]["bytes"] == views[0]["bytes"]:
            clean, matched = stretched(clean, len(embeddings)), matched + 1
            term = term + 3 * ((embeddings - clean) ** 2).sum() / (clean**2).sum()
        terms.append(term)
    loss = torch.cat(terms).mean()
    loss.backward()
    assert matched == 14  # all but the second take, and its one view
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert stock.relative_error(ours, stock.gradients(student)) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_audio_encoder": False}, "set `train_audio_encoder=True`"),
        ({"teacher": "live"}, "frozen teacher that hears"),
        ({"teacher_hears": "transcript"}, "frozen teacher that hears"),
        ({"feature_weight": -1}, "0 or more"),
        ({"teacher_model": "wider"}, "another checkpoint of the student's model"),
    ],
)
def test_a_feature_term_that_cannot_teach_is_refused(make, tmp_path, options, message):
    if "teacher_model" in options:
        options = {"teacher_model": tiny_checkpoint(tmp_path / "teacher", text={**TEXT, "hidden_size": 48})}
    with pytest.raises(ValueError, match=message):
        make(**{"feature_weight": 10, "train_audio_encoder": True, **options})


def test_the_command_line_chooses_the_views_and_their_noise(tiny_model, tmp_path):
    for name in ("calls/a.wav", "noises/hum.wav"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(clip(0.5, 0)["bytes"])
    flags = f"""--model_name_or_path {tiny_model} --dataset_name {tmp_path / "calls"} --output_dir {tmp_path / "out"}
        --augment_hard --augment_conditions room+noise --augment_noises {tmp_path / "noises"}""".split()
    data, _, args = parse("distill", [*flags, "--augment_views", "2"])
    (row,) = training_data(data, args)
    recipe = json.loads(row["views"][1]["augment"])
    assert (recipe["effects"], recipe["ranges"]["snr_db"]) == (["room", "noise"], [-5, 8])
    assert recipe["noises"] == [str(tmp_path / "noises/hum.wav")]
    with pytest.raises(ValueError, match="need --augment_views"):
        cli.main(["distill", *flags])


@pytest.mark.parametrize(
    ("trainer_class", "options", "message"),
    [
        (ParaBridgeTrainer, {}, "scaffold changes nothing"),
        (CrossAcousticDistillationTrainer, {"teacher_hears": "transcript"}, "drops the user's text"),
    ],
)
def test_a_teacher_whose_template_drops_what_it_is_told_is_refused(tmp_path, trainer_class, options, message):
    args = trainer_class.config_class(tmp_path / "out", **QUIET, max_completion_length=4, **options)
    with pytest.raises(ValueError, match=message):
        trainer_class(str(checkpoint("qwen3_asr", tmp_path / "model")), None, args, dataset(*ROWS))
