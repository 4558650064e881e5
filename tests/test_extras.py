import shlex
import sys

import pytest

from trl_speech.extras import require


@pytest.mark.parametrize(
    ("module", "extra", "packages"),
    [("piper", "piper", ["piper-tts", "onnx"]), ("mistral_common", "voxtral", ["mistral-common[audio]>=1.11.7"])],
)
def test_a_missing_extra_names_its_install_command(module, extra, packages, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"`{extra}` extra") as caught:
        require(module, extra)
    assert shlex.split(str(caught.value).partition("Run: ")[2]) == ["pip", "install", *packages]
