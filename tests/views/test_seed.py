import itertools
import json

import pytest

from trl_speech.judge import Judgement
from trl_speech.views.seed import fill_references, write_instructions


def test_instructions_are_distinct_and_as_many_as_asked():
    counter = itertools.count()

    def teacher(messages):
        topic = "tea" if '"tea"' in messages[0]["content"] else "maps"
        fresh = [f"Question {next(counter)} on {topic}?" for _ in range(4)]
        return f"<think>[hm]</think>Here:\n```json\n{json.dumps(['Same thing?', 'same thing', ' ', *fresh])}\n```"

    rows = write_instructions(["tea", "maps"], teacher, per_topic=12)
    assert list(rows["topic"]) == ["tea"] * 12 + ["maps"] * 12
    assert len({text.lower().strip("?") for text in rows["transcript"]}) == 24
    assert all(row["topic"] in row["transcript"] for row in rows if row["transcript"] != "Same thing?")


@pytest.mark.parametrize(("reply", "cause"), [('["Only this."]', "repeating itself"), ("No.", "in the reply 'No.'")])
def test_a_teacher_that_falls_short_stops_the_run(reply, cause):
    with pytest.raises(ValueError, match=f"of 3 instructions on 'tea'.*{cause}"):
        write_instructions(["tea"], lambda messages: reply, per_topic=3)


def test_only_missing_references_are_filled_from_the_whole_prompt(caplog):
    def teacher(messages):
        text = "|".join(message["content"] for message in messages)
        return Judgement("half a", truncated=True) if text == "long" else f"<think>x</think> re: {text}"

    system = {"role": "system", "content": "Be kind."}
    rows = [
        {"transcript": "a"},
        {"transcript": "b", "reference": "mine"},
        {"transcript": "c", "prompt": "Translate <audio> now."},
        {"messages": [system, {"role": "user", "content": "d"}]},
        {"transcript": "e", "choices": ["x", "y"]},
        {"transcript": "f", "cue": "child"},
        {"transcript": "long"},
    ]
    expected = ["re: a", "mine", "re: Translate \nc\n now.", "re: Be kind.|d", "re: e\nA. x\nB. y", None, None]
    assert list(fill_references(rows, teacher)["reference"]) == expected
    assert "Row 6" in caplog.text


def test_a_recording_without_a_transcript_cannot_be_answered():
    with pytest.raises(ValueError, match="Row 0 has no `transcript`"):
        fill_references([{"audio": "a.wav", "prompt": "Answer."}], lambda messages: "made up")


def test_the_command_builds_from_topics_and_a_rerun_asks_the_teacher_nothing(server, tmp_path):
    from trl_speech import load_speech_dataset
    from trl_speech.cli.views import main

    flags = f"--topics tea --per_topic 2 --judge_base_url {server.url} --judge_model teacher --no_check --num_views 2"
    argv = [*flags.split(), "--tts_base_url", server.url, "--tts_model", "tts", "--voices", "a", "b"]
    for _ in range(2):
        main([*argv, "--output_dir", str(tmp_path)])
        assert [body.get("voice") for *_, body in server.requests].count(None) == 3
    assert sorted(body["voice"] for *_, body in server.requests[3:]) == ["a", "a", "b", "b"]
    rows = load_speech_dataset(tmp_path)
    assert list(rows["reference"]) == ["re: Why tea?", "re: Which tea?"]
