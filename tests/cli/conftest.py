import shlex
import shutil
import sys
from pathlib import Path

import pytest
import soundfile

from tests.tiny import noise
from trl_speech import cli


@pytest.fixture
def calls(tmp_path, monkeypatch, tiny_model):
    """Moves to a folder with `model` and with six recordings in `calls`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model, "model")
    Path("calls").mkdir()
    for seed in range(6):
        soundfile.write(f"calls/{seed}.wav", noise(0.3, seed), 16000)


@pytest.fixture
def shell(monkeypatch, capsys):
    """Runs a command line as the installed program would, and gives its status, its output and its errors."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["trl-speech", *shlex.split(line)])
        capsys.readouterr()
        code = 0
        try:
            cli.main()
        except SystemExit as exit:
            code = exit.code or 0
        out, err = capsys.readouterr()
        return (1, out, f"{err}{code}\n") if isinstance(code, str) else (code, out, err)

    return run
