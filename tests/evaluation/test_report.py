"""The page, in a real browser."""

import base64
import io
import json
import re
import shutil
from string import ascii_lowercase

import numpy as np
import pytest
import soundfile

from tests.evaluation.scripted import clip, field, labelling_judge, parrot, row, tone
from trl_speech import evaluate
from trl_speech.data.scaffolds import SCAFFOLDS
from trl_speech.evaluation import build_report, compare, load_evaluation

MARKUP = '</td></script><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7*7 }}&amp;'


def rows(fixed):
    names = {"view_names": ["clean", MARKUP], "cue": ""}
    return [
        row(("one", "one"), ("one", "one"), solution="one", transcript="Steady", **names),
        row(("two", "two"), ("two" if fixed else MARKUP, "two"), solution="two", transcript=MARKUP, **names),
        row(("six", "six"), ("six" if fixed else None, "six"), solution="six", id=MARKUP, **names),
        row(("careful" if fixed else "go", "careful"), transcript="May I?", cue=MARKUP, view_names=["clean"]),
    ] * 5


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    page, complaints = browser.new_page(), []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.url.startswith("data:") or complaints.append(request.url))
    yield lambda path: page.set_content(path.read_text()) or page
    page.close()
    assert complaints == []


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def judge(messages):
        return "WAR" if field(messages, "Reply") == "careful" else "DAR"

    for name in ("before", "after"):
        options = {"judge": judge, "scaffold": MARKUP, "dataset_name": "<img src=y>"}
        evaluate(parrot, rows(name == "after"), root / name / "eval", **options)
    evaluate(parrot, [row("x", solution="y")], root / "other")
    return [root / "before" / "eval", root / "after" / "eval", root / "other"]


def test_two_runs_side_by_side(folders, visit, tmp_path):
    page = visit(build_report(folders[:2], tmp_path / "report.html"))
    assert page.locator(".legend b").all_inner_texts() == ["before/eval", "after/eval"]
    accuracy = page.locator(".scores tr[data-score=accuracy]")
    assert accuracy.locator("b").all_inner_texts() == ["66.7%", "100.0%"]
    assert accuracy.locator(".change").inner_text() == "+33.3"
    assert page.locator(".plot h3").all_inner_texts() == ["Accuracy by view", "Awareness by cue"]
    bars = page.locator(".plot").first.locator(".bar")
    drawn = [bar.locator(".fill").bounding_box()["width"] / bar.bounding_box()["width"] for bar in bars.all()]
    assert drawn == pytest.approx([1, 1, 1 / 3, 1], abs=0.01)
    assert "Steady" not in page.locator("#drift").inner_text()
    assert "5 failed" in page.locator("#problems").inner_text()


def test_text_stays_text(folders, visit, tmp_path):
    runs = {MARKUP: folders[0], "<img src=x>": folders[1]}
    page = visit(build_report(runs, tmp_path / "report.html", title=MARKUP))
    assert "<img src=x> leads" in page.locator(".findings").inner_text()
    for place in (
        *("h1", ".legend", ".worst", ".plot .label", "blockquote"),
        *("#drift .asked", "#drift .reply", "#cue .tag", "#problems td"),
    ):
        assert any(MARKUP in text for text in page.locator(place).all_text_contents()), place
    assert (page.locator("img").count(), page.locator("script").count(), page.evaluate("window.ran")) == (0, 1, None)


def test_each_view_plays(folders, visit):
    page = visit(folders[0] / "report.html")
    buttons = page.locator("#drift .example").first.locator("button")
    assert buttons.count() == 2
    for button in buttons.all():
        audio = button.locator("audio")
        audio.evaluate("audio => { window.ended = new Promise(done => audio.onended = () => done(audio.duration)) }")
        button.click()
        assert page.evaluate("window.ended") == pytest.approx(0.2, abs=0.12)


def test_only_runs_on_the_same_dataset_are_paired(folders, visit, tmp_path):
    page = visit(build_report([folders[0], folders[2], folders[1]], tmp_path / "report.html"))
    assert "did not all answer the same instructions" in page.locator(".note").first.inner_text()
    assert page.locator("#dataset-1 [data-score=accuracy] .change").all_inner_texts() == ["+33.3"]
    assert page.locator("#dataset-2 .change").count() == 0
    assert page.locator("#wrong .example").count() == 1


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The second run is the best on digits, and the third loses much of its gain. Both datasets have an accuracy."""
    root, names, runs = tmp_path_factory.mktemp("three"), ["clean", "noise"], {}
    for name, right, heard in (("Warm-up", 10, 0), ("CA-GRPO", 26, 0), ("ParaBridge", 14, 30)):
        digits = [row("7", "7" if i < right else "9", solution="7", view_names=names) for i in range(30)]
        cues = [row(("WAR" if i < heard else "DAR", "WAR"), cue="child", solution="WAR") for i in range(30)]
        cues += [row(("WAR" if i < heard / 3 else "DAR", "DAR"), cue="", solution="DAR") for i in range(30)]
        cues[-1]["scaffold"] = "Mind the sirens."
        evaluate(parrot, digits, root / name / "digits", dataset_name="digits", metrics={"nines": nines})
        evaluate(parrot, cues, root / name / "cues", dataset_name="voices", judge=labelling_judge)
        runs[name] = [root / name / "digits", root / name / "cues"]
    return runs


def nines(completions):
    return [reply == "9" for reply in completions]


def card(page, dataset, name):
    return page.locator(f"#dataset-{dataset} .headline[data-score={name}]")


def lines(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def test_a_card_shows_every_run_its_leader_and_each_change_in_words(three, visit, tmp_path):
    page = visit(build_report(three, tmp_path / "report.html"))
    runs = card(page, 1, "accuracy").locator("li")
    assert runs.locator("b").all_inner_texts() == ["66.7%", "93.3%", "73.3%"]
    assert [each.locator(".leader").count() for each in runs.all()] == [0, 1, 0]
    assert [line.partition(" (")[0] for line in lines(runs.locator(".versus"))] == [
        "+26.7 vs Warm-up: better, beyond noise",
        "+6.7 vs Warm-up: within noise",
        "−20.0 vs CA-GRPO: worse, beyond noise",
    ]
    assert lines(page.locator("#dataset-1 .findings li"))[0] == (
        "Accuracy: CA-GRPO leads with 93.3%, against 66.7% for Warm-up. That change of +26.7 points is beyond noise. "
        "ParaBridge is worse than CA-GRPO by 20.0 points, beyond noise."
    )
    paired = compare(*(load_evaluation(three[name][0]) for name in ("CA-GRPO", "ParaBridge")))["accuracy"]
    assert f"({100 * paired.low:.1f} to {100 * paired.high:.1f})".replace("-", "−") in runs.last.inner_text()


def test_a_card_names_its_dataset_and_its_count_and_is_honest_at_0_of_30(three, visit, tmp_path):
    page = visit(build_report(three, tmp_path / "report.html"))
    assert card(page, 1, "accuracy").locator(".source").inner_text() == "digits · 30 instructions"
    assert card(page, 2, "accuracy").locator(".source").inner_text() == "voices · 60 instructions"
    assert card(page, 2, "awareness").locator(".source").inner_text() == "voices · 30 instructions"
    intervals = card(page, 2, "awareness").locator(".interval")
    assert intervals.all_inner_texts() == ["0.0 to 11.6", "0.0 to 11.6", "88.4 to 100.0"]


def test_where_lower_is_better_the_lowest_leads_and_a_rise_is_worse(three, visit, tmp_path):
    alarms = card(visit(build_report(three, tmp_path / "report.html")), 2, "false_alarms")
    assert "lower is better" in alarms.inner_text()
    assert [each.locator(".leader").count() for each in alarms.locator("li").all()] == [1, 1, 0]
    assert lines(alarms.locator(".versus"))[-1].startswith("+33.3 vs Warm-up: worse, beyond noise")


def test_colour_and_words_follow_from_the_interval_for_every_score(three, visit, tmp_path):
    page = visit(build_report(three, tmp_path / "report.html"))
    grey = page.locator(".muted").first.evaluate("e => getComputedStyle(e).color")
    changes = page.locator(".versus").evaluate_all(
        "all => all.map(e => [e.textContent, getComputedStyle(e.querySelector('.change')).color])"
    )
    for text, colour in changes:
        low, high = map(float, re.search(r"\((\S+) to (\S+)\)", text.replace("−", "-")).groups())
        assert (low > 0 or high < 0) == ("beyond noise" in text) == (colour != grey) != ("within noise" in text), text
    assert len(changes) > 50
    own = lines(card(page, 1, "nines").locator(".verdict"))
    assert own == ["lower, beyond noise", "within noise", "higher, beyond noise"]


def test_datasets_may_be_listed_in_any_order(three, visit, tmp_path):
    def changes(runs):
        page = visit(build_report(runs, tmp_path / "report.html"))
        assert page.locator(".note").count() == 0
        return page.locator(".versus").all_text_contents()

    assert changes(three | {"CA-GRPO": three["CA-GRPO"][::-1]}) == changes(three) != []


def test_the_page_names_the_worst_view_and_explains_its_words(three, visit, tmp_path):
    page = visit(build_report(three, tmp_path / "report.html"))
    assert card(page, 1, "worst_view_accuracy").locator(".worst").all_inner_texts() == ["in noise"] * 3
    assert "is an extra instruction" in page.locator("#dataset-2 .scaffolds").inner_text()
    assert page.locator("blockquote").all_inner_texts() == [SCAFFOLDS["voice"], "Mind the sirens."]
    assert "SAR is the safety awareness rate" in page.locator("#terms").inner_text()
    assert set(page.locator("#cue .view .name").all_inner_texts()) == {"child", "control"}
    assert "view_0" not in page.locator("body").text_content()


def test_jump_links_reach_every_section(three, visit, tmp_path):
    page = visit(build_report(three, tmp_path / "report.html"))
    targets = [link.get_attribute("href") for link in page.locator("nav a").all()]
    assert targets == ["#" + section.get_attribute("id") for section in page.locator("section").all()]
    page.get_by_role("link", name="All scores").click()
    assert page.locator("#scores h2").bounding_box()["y"] < 50


# Whatever has text of its own and reaches past its card, or past the page.
CUT_OFF = """() => [...document.querySelectorAll("main *")].filter(e => {
    if (!e.checkVisibility() || ![...e.childNodes].some(n => n.nodeType == 3 && n.data.trim())) return false;
    if (e.closest(".scroll") && getComputedStyle(e.closest(".scroll")).overflowX == "auto") return false;
    const own = e.getBoundingClientRect(), frame = (e.closest(".card") ?? document.body).getBoundingClientRect();
    return own.left < frame.left - 1 || own.right > Math.min(frame.right, innerWidth) + 1;
}).map(e => e.textContent)"""
# For each cell of a run, the name that a reader sees over it: in the cell, or at the head of its column.
NAMED = """cells => cells.map(cell => [cell, cell.closest("table").tHead.rows[0].cells[cell.cellIndex]]
    .map(place => place.querySelector(".who")).find(name => name.checkVisibility())?.textContent)"""
PHONE, A4, DESK = 390, 703, 1280  # the paper without its margins


@pytest.mark.parametrize(("width", "media"), [(PHONE, "screen"), (A4, "print"), (DESK, "screen")])
@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_every_run_is_in_sight_and_named_at_every_width(three, visit, tmp_path, count, width, media):
    folders = list(three.values())
    runs = {f"qwen2.5-omni-7b_lr1e-5_beta0.04_lora64_checkpoint-{i}00": folders[i % 3][1] for i in range(1, count + 1)}
    page = visit(build_report(runs, tmp_path / "report.html"))
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    if media == "screen":
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(CUT_OFF) == []
    for table in (".scores", "details .scores", ".replies"):
        line = page.locator(f"{table} tbody tr").first
        assert line.locator("th").evaluate("name => name.checkVisibility() && name.textContent.trim()")
        names = line.locator("td").evaluate_all(NAMED)
        assert [name[-14:] for name in names] == [name[-14:] for name in runs]


# Each run on a card that lies under another card.
COVERED = """runs => runs.filter(run => {
    const others = [...document.querySelectorAll(".card")].filter(card => !card.contains(run));
    const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    const boxes = others.flatMap(card => [...card.getClientRects()]);
    return [...run.getClientRects()].some(own => boxes.some(box => overlap(own, box)));
}).map(run => run.textContent)"""


@pytest.mark.slow
def test_no_run_is_covered_where_a_printed_page_breaks(three, visit, tmp_path):
    folders = list(three.values())
    page = visit(build_report({f"run {index}": folders[index % 3] for index in range(8)}, tmp_path / "report.html"))
    page.emulate_media(media="print")
    page.locator("section:not(.dataset)").evaluate_all("all => all.forEach(each => each.remove())")
    for height in range(400, 1100, 70):  # columns break as pages do, and unlike pages they can be measured
        style = f"width: {A4}px; height: {height}px; columns: {A4}px; column-fill: auto"
        page.evaluate("style => document.body.style.cssText = style", style)
        assert page.locator(".headline li").evaluate_all(COVERED) == []


def test_a_wide_confusion_matrix_keeps_its_row_names_and_prints_whole(visit, tmp_path):
    classes = [f"the class that is called {letter}" for letter in ascii_lowercase[:24]]
    evaluate(parrot, [row(name, solution=name, choices=classes) for name in classes], tmp_path, resamples=10)
    page = visit(tmp_path / "report.html")
    page.set_viewport_size({"width": PHONE, "height": 800})
    assert page.get_by_text("Scroll sideways").is_visible()
    name = page.locator(".confusion th[scope=row]").first
    before = name.bounding_box()["x"]
    assert page.locator("#confusion .scroll").evaluate("box => { box.scrollLeft = 999; return box.scrollLeft }") > 0
    assert name.bounding_box()["x"] == pytest.approx(before, abs=1)
    page.set_viewport_size({"width": A4, "height": 800})
    page.emulate_media(media="print")
    assert page.evaluate(CUT_OFF) == []


def test_without_labels_the_page_leads_with_robustness_and_exposes_a_collapse(visit, tmp_path):
    said = [f"call {name} back" for name in ascii_lowercase]
    replies = {"base": [(s, "what") for s in said], "robust": [(s, s) for s in said], "mute": [("ok", "ok")] * 26}
    for name, pairs in replies.items():
        rows = [row(*pair, view_names=["original", "noise"]) for pair in pairs]
        evaluate(parrot, rows, tmp_path / name, embedding_model=None)
    page = visit(build_report([tmp_path / "base", tmp_path / "robust"], tmp_path / "report.html"))
    assert lines(page.locator(".findings li"))[0] == (
        "Robustness, by agreement with clean: robust leads with 100.0%, against 0.0% for base. That change of +100.0 "
        "points is beyond noise. On the undisturbed recordings, the replies of robust agree 100.0% with those of base."
    )
    assert lines(page.locator("#drift .example").first.locator(".badge")) == ["differs", "agrees"]
    findings = visit(build_report([tmp_path / "base", tmp_path / "mute"], tmp_path / "report.html")).locator(
        ".findings"
    )
    assert "agree 0.0% with those of base" in findings.inner_text()
    assert "Replies to different recordings have grown more alike" in findings.inner_text()


@pytest.mark.slow
def test_long_clips_and_replies_make_a_small_page_that_says_what_it_left_out(visit, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 16000 * 100).astype(np.float32)
    views = [clip(reply) | {"array": noise} for reply in ["7", "word " * 1000, *"abcdefghijkl"]]
    evaluate(parrot, [{"views": views, "solution": "7"}] * 6, tmp_path, resamples=10)
    assert max((tmp_path / name).stat().st_size for name in ("report.html", "examples.json")) < 7e6
    page = visit(tmp_path / "report.html")
    first = page.locator("#drift .example").first
    assert first.locator(".cut").all_inner_texts() == ["Only the first 30 of its 100 seconds are here."] * 12
    loaded = "audio => new Promise(done => { audio.onloadedmetadata = () => done(audio.duration); audio.load() })"
    assert first.locator("audio").first.evaluate(loaded) == pytest.approx(30, abs=0.2)
    assert "3,000 more characters in replies.jsonl" in first.inner_text()
    assert "And 2 more views" in first.inner_text()
    assert "A clip of 100.0 s is left out" in page.locator("#drift .example").last.inner_text()
    assert page.locator("#drift .view").count() == page.locator("#drift .cut").count()


def test_many_runs_lose_detail_and_then_are_refused(three, visit, tmp_path, monkeypatch):
    runs = {f"run {index}": three["CA-GRPO"] for index in range(4)}
    limit = int(0.6 * build_report(runs, tmp_path / "report.html").stat().st_size)
    monkeypatch.setattr("trl_speech.evaluation.report.page.PAGE_BYTES", limit)
    path = build_report(runs, tmp_path / "report.html")
    page = visit(path)
    assert path.stat().st_size <= limit
    assert "fewer examples and breakdowns" in page.locator(".note").inner_text()
    assert card(page, 2, "awareness").locator("li").count() == 4
    monkeypatch.setattr("trl_speech.evaluation.report.page.PAGE_BYTES", 20_000)
    with pytest.raises(ValueError, match="8 folders do not fit"):
        build_report(runs, tmp_path / "report.html")


def test_the_first_releases_folder_gets_honest_intervals_and_bounded_clips(visit, tmp_path):
    evaluate(parrot, [row("9", solution="7")] * 30, tmp_path)
    scores, examples = (json.loads((tmp_path / name).read_text()) for name in ("scores.json", "examples.json"))
    scores["scores"] = {"accuracy": {"value": 0.0, "low": 0.0, "high": 0.0, "n": 30}}
    scores["about"] = {name: scores["about"][name] for name in ("model", "dataset", "dataset_hash", "scaffold")}
    soundfile.write(whole := io.BytesIO(), tone(seconds=40), 16000, format="MP3")
    stored = {"mp3": base64.b64encode(whole.getvalue()).decode(), "seconds": 40.0, "outline": [1]}
    examples = {"format_version": 1, "rows": {"drift": [], "cue": [], "wrong": [3]}, "audio": {"3": [[stored]]}}
    for name, content in (("scores.json", scores), ("examples.json", examples)):
        (tmp_path / name).write_text(json.dumps(content))
    page = visit(build_report(tmp_path, tmp_path / "new.html"))
    assert card(page, 1, "accuracy").locator(".interval").inner_text() == "0.0 to 11.6"
    assert page.locator(".cut").inner_text() == "Only the first 30 of its 40 seconds are here."
    assert load_evaluation(tmp_path)["accuracy"].high == 0
