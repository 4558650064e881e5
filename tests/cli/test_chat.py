"""A conversation hears every clip that a turn names, and remembers each as it was."""

import io
import shutil
import sys
from pathlib import Path

import pytest

from tests import stock
from tests.rewards.fake_server import chat, serving
from tests.training import count_calls, load
from trl_speech import Conversation, load_audio
from trl_speech.cli.generate import printable
from trl_speech.evaluation import Endpoint
from trl_speech.generation.chat import read_turn

pytestmark = pytest.mark.usefixtures("calls")
CHAT = "chat --model_name_or_path model --max_completion_length 4"
ONE, SPACED, QUOTE = Path("calls/1.wav"), Path("my call.WAV"), Path("it's.wav")


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("calls/1.wav", [ONE]),
        ("my call.WAV", [SPACED]),
        ("What's said in calls/1.wav?", ["What's said in", ONE, "?"]),
        ("'my call.WAV' or \"my call.WAV\", and my\\ call.WAV", [SPACED, "or", SPACED, ", and", SPACED]),
        ("Hear it's.wav 'it'\\''s.wav'", ["Hear", QUOTE, QUOTE]),
        ("@memo is for @anna", [Path("memo"), "is for @anna"]),
        ("Is `song.mp3` a .wav file? See memo <audio>", ["Is `song.mp3` a .wav file? See memo <audio>"]),
        ("Does she say 'hello' in calls/1.wav", ["Does she say 'hello' in", ONE]),
        ("What is in (calls/1.wav)?", ["What is in (", ONE, ")?"]),
        ("她说了什么？calls/1.wav。", ["她说了什么？", ONE, "。"]),
    ],
)
def test_a_line_names_its_recordings_as_people_type_and_drop_them(line, parts):
    for name in (SPACED, QUOTE, "memo"):
        shutil.copy(ONE, name)
    assert read_turn(line) == parts


def test_each_reply_is_the_stock_models_to_the_whole_conversation(tiny_model):
    model, processor = load(tiny_model)
    conversation = Conversation("model", system="Be brief.", max_completion_length=4)
    messages, clips = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}], []
    for source, text in [("calls/0.wav", "Who?"), (None, "Why <audio>?"), ("calls/2.wav", "And now?")]:
        recorded = [Path(shutil.copy(source, "turn.wav"))] if source else []
        messages, clips = messages + stock.ask(text, len(recorded)), clips + list(map(load_audio, recorded))
        ids = stock.greedy(model, processor, messages, clips, max_new_tokens=4)
        expected = processor.tokenizer.decode(ids, skip_special_tokens=True)
        assert conversation.send(*recorded, text).reply == expected
        messages.append({"role": "assistant", "content": [{"type": "text", "text": expected}]})


def test_a_clip_is_encoded_once_however_long_the_conversation(tiny_model):
    model, processor = load(tiny_model)
    conversation = Conversation(model, processor=processor, max_completion_length=1)
    conversation.send(ONE)
    calls = count_calls(model.model.audio_tower.layers[0].fc1)
    conversation.send("Why?")
    assert not calls
    conversation.send(ONE)
    assert calls


def test_a_server_gets_each_turn_as_it_was_recorded():
    with serving(lambda body: chat("Heard.")) as server:
        conversation = Conversation(Endpoint(server.url, "served"))
        for source in ("calls/0.wav", "calls/1.wav"):
            assert conversation.send(Path(shutil.copy(source, "turn.wav"))).reply == "Heard."
    (first,), (again, reply, second) = (body["messages"] for body in server.bodies)
    assert again == first != second and reply == {"role": "assistant", "content": "Heard."}


def test_at_a_terminal_a_bad_turn_is_left_out_and_in_a_script_it_ends_the_run(shell, monkeypatch):
    Path("broken.wav").write_text("not audio")
    first = printable(Conversation("model", max_completion_length=4).send(ONE).reply) + "\n"
    typed = f"lost.wav\nbroken.wav\n\n{ONE}\n/clear\n{ONE}\n/exit\nUnread\n"
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(typed))
    terminal.isatty = lambda: True
    status, printed, errors = shell(CHAT)
    assert status == 0 and printed.count(f"> {first}") == 2 and terminal.read() == "Unread\n"
    assert "There is no file lost.wav" in errors and errors.count("That turn was left out") == 2
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{ONE}\nlost.wav\n{ONE}"))
    assert shell(CHAT)[:2] == (1, first)
