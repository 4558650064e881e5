import gc
import os
import signal
import sys
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
_FROZEN_AT = set()  # counts of imported modules


def pytest_collection_modifyitems(items):
    for item in items:
        if "sentence_model" in item.fixturenames:
            item.add_marker(pytest.mark.downloads)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with Ctrl-C ignored, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each run starts with a garbage collection, which over all the imported modules takes longer than the run."""
    if len(sys.modules) not in _FROZEN_AT:
        _FROZEN_AT.add(len(sys.modules))
        gc.collect()
        gc.freeze()


@pytest.fixture
def stand_ins():
    """Lets Granite Speech and Gemma 3n load from a folder."""
    from tests import tiny_generic

    with tiny_generic.stand_ins():
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings and replies, which the project does not ship."""
    folder = os.environ.get("TRL_SPEECH_DATA")
    if not folder:
        pytest.skip("TRL_SPEECH_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a Qwen2-Audio with random weights."""
    from tests.tiny import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
