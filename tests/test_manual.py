"""The trainers' pages and the README run as written, on a small model. Links, flags and imports are right."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import soundfile

from tests.tiny import noise
from trl_speech.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    if page.stem in ("README", "grpo", "distillation", "parabridge", "baselines")
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]
COMMANDS = [
    pytest.param(command, id=f"{page.stem}-{command.split()[0]}")
    for page in PAGES
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)
    for command in re.findall(r"(?:^trl-speech|-m trl_speech) (.+)", block.replace("\\\n", ""), re.M)
    if "$" not in command  # only a shell could fill in its variables
]


@pytest.mark.parametrize("code", EXAMPLES)
@pytest.mark.slow
def test_an_example_trains(code, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", noise(0.3), 16000)
    for folder, clips in {"recordings": {"audio": "../a.wav"}, "views": {"views": ["../a.wav"] * 4}}.items():
        Path(folder).mkdir()
        Path(folder, "train.jsonl").write_text((json.dumps({**clips, "solution": "a", "reference": "a"}) + "\n") * 8)
    code = code.replace("Qwen/Qwen2-Audio-7B-Instruct", tiny_model)
    code = code.replace('Config("out"', 'Config("out", use_cpu=True, max_steps=1')
    code = re.sub(r'((GRPO|Bridge|Distillation)Config\("out")', r"\1, max_completion_length=4", code)
    code = code.replace(
        "[verifiable_reward])", "[sum_reward], max_completion_length=60)"
    )  # a random model is never right
    names = {}
    exec("from tests.training import sum_reward\n" + code, names)
    assert names["trainer"].state.global_step == 1


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def links(page):
    return re.findall(r"\]\((?!http)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def leads_somewhere(page, link):
    """Whether the file is there, with a heading that GitHub would give the link's anchor."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.+)", prose(target), re.M)
    return anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_its_heading(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_pages_that_code_and_examples_name_exist():
    folders = [ROOT / name for name in ("trl_speech", "examples", "benchmarks")]
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".yaml", ".jinja")]
    named = {link for file in files for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", file.read_text("utf-8"))}
    assert named and [link for link in named if not leads_somewhere(ROOT / "README.md", link)] == []


def test_the_opening_page_leads_to_every_other():
    linked = {link.partition("#")[0] for link in links(ROOT / "docs" / "index.md")}
    assert {page.name for page in (ROOT / "docs").glob("*.md")} - linked == {"index.md"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_only_known_flags(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("your_run.yaml").write_text("output_dir: out")
    with pytest.raises(SystemExit) as ended:
        main([*shlex.split(command, comments=True), "--check_flags"])
    assert ended.value.code == 0


def test_imports_point_one_way():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Packages")[1].split("##")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    rank = {package: index for index, row in enumerate(rows) for package in row}
    wrong = []
    for file in (ROOT / "trl_speech").glob("*/**/*.py"):
        package, *rest = file.relative_to(ROOT / "trl_speech").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(rest) + 1 and node.module:
                imported = node.module.split(".")[0]
                if rank[imported] >= rank[package]:
                    wrong.append(f"{file.name} imports {imported}")
    assert wrong == []
