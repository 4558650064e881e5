"""`generate`: answer recordings a batch at a time, and take up a file of replies where it stopped."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from tqdm.auto import tqdm

from ..data.folders import REPLY_KEY
from ..data.rows import SpeechPrompt
from ..evaluation.sources.fingerprints import hash_prompts
from ..evaluation.sources.models import Decoding, Outcome, Source, as_source
from ..files import file_hash
from .inputs import Request, Requests
from .output import REMEDY, Generation, Line, ReplyFile, open_replies


def generate(
    model: Any,
    inputs: Any,
    output_file: str | os.PathLike[str] | None = None,
    *,
    prompt: str | None = None,
    system: str | None = None,
    processor: Any = None,
    max_completion_length: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    batch_size: int = 16,
    overwrite: bool = False,
    **reading: Any,
) -> list[Generation]:
    """A reply for each recording, in the order of the inputs. One that cannot be heard has an `error` in its place.

    Args:
        model: A checkpoint's or adapter's path or Hub id, a loaded model, or a `LocalModel`, `Endpoint` or `Cascade`.
        inputs: A clip, a folder of recordings, a row, a dataset or anything that `load_speech_dataset` opens, or a
            list of those.
        output_file: A `.jsonl` file that gets each batch as it is answered. A second call answers only what the file
            lacks, and refuses one that holds the replies of another model, prompt or settings.
        prompt: What is asked about each recording. By default a row's own prompt, or else nothing.
        system: The system turn of every row that has none.
        processor: For a loaded model; by default the one saved with its checkpoint.
        temperature: 0 is greedy.
        overwrite: Discard the replies that `output_file` holds.
        reading: Further keywords of `load_speech_dataset`, such as `split` and `columns`.
    """
    requests = Requests(inputs, prompt=prompt, system=system, **reading)
    decoding = Decoding(max_completion_length, temperature, seed)
    return list(replies(partial(as_source, model, processor), requests, output_file, decoding, batch_size, overwrite))


def replies(
    load: Callable[[], Source],
    requests: Requests,
    output_file: str | os.PathLike[str] | None,
    decoding: Decoding,
    batch_size: int,
    overwrite: bool,
) -> Iterator[Generation]:
    """`generate`'s replies, each as soon as its batch is answered. `load` is called once the arguments are checked."""
    check_decoding(decoding, batch_size)
    with nullcontext() if output_file is None else open_replies(output_file, overwrite, requests.paths) as file:
        source = load()
        folder = file.path.parent if file else Path.cwd()
        run = _describe_run(source, decoding, requests) if file else {}
        done = _take_up(file, run, requests) if file else {}
        with tqdm(total=len(requests), initial=len(done), desc="Replies", unit="reply", disable=None) as bar:
            for block in _blocks(requests, done, batch_size):
                if batch := {place: request for place, request in block if place not in done}:
                    seed = (decoding.seed * 1_000_003 + min(batch)) % 2**31
                    prompts = [request.prompt for request in batch.values()]
                    outcomes = _answer(source, prompts, replace(decoding, seed=seed))
                    for (place, request), outcome in zip(batch.items(), outcomes, strict=True):
                        about: Line = {"prompt": request.text, "id": request.id, "view": request.view}
                        done[place] = Generation(request.name(folder), **vars(outcome), **about)
                    if file:
                        file.append(done[at].to_line() | run | {REPLY_KEY: _hash(each)} for at, each in batch.items())
                    bar.update(len(batch))
                yield from (done.pop(place) for place, _ in block)


def check_decoding(decoding: Decoding, batch_size: int = 1) -> None:
    if min(decoding.max_completion_length, batch_size) < 1 or min(decoding.temperature, decoding.seed) < 0:
        raise ValueError("max_completion_length and batch_size must be 1 or more, and temperature and seed 0 or more.")


def _blocks(requests: Requests, done: Mapping[int, Generation], size: int) -> Iterator[list[tuple[int, Request]]]:
    """Runs of requests, each with `size` that are still to be answered, so that batches stay full among old replies."""
    block, missing = [], 0
    for place, request in enumerate(requests):
        block.append((place, request))
        missing += place not in done
        if missing in (0, size):
            yield block
            block, missing = [], 0
    yield block


def _answer(source: Source, prompts: Sequence[SpeechPrompt], decoding: Decoding) -> list[Outcome]:
    """A clip that cannot be heard fails alone. Its batch is halved until it is found, before any pass of the model."""
    try:
        return source.answer(prompts, decoding)
    except ValueError as error:
        if len(prompts) == 1:
            return [Outcome(error=str(error).removeprefix(f"{prompts[0].label}: "))]
    half = len(prompts) // 2
    later = replace(decoding, seed=decoding.seed + half)
    return _answer(source, prompts[:half], decoding) + _answer(source, prompts[half:], later)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _hash(request: Request) -> str | None:
    """Of the request's text and sound. None if its audio cannot be read."""
    clips = request.prompt.clips
    try:
        if all(isinstance(clip, str) and os.path.isfile(clip) for clip in clips):  # whole files need no decoding
            return _digest([request.prompt.messages, *map(file_hash, clips)])
        return _digest(hash_prompts([request.prompt]))
    except (ValueError, OSError):
        return None


def _describe_run(source: Source, decoding: Decoding, requests: Requests) -> Line:
    """The fields that all of a run's lines share. A model is known by its weights, as a folder can be retrained."""
    settings = vars(decoding) | {"seed": decoding.seed if decoding.temperature else 0, **requests.asked}
    return {"model": source.name, "model_hash": _digest(source.identity()), "settings_hash": _digest(settings)}


def _take_up(file: ReplyFile, run: Line, requests: Requests) -> dict[int, Generation]:
    """The replies that the file has, by their request's place. It keeps them all, and drops errors to be retried."""
    stored: dict[str, dict[str, deque[Line]]] = defaultdict(lambda: defaultdict(deque))
    for line in filter(lambda line: line.get("reply") is not None, file.lines):
        if line.get("model_hash") != run["model_hash"]:
            raise FileExistsError(f"{file.path} holds replies from another model ({line.get('model')}). {REMEDY}")
        if line.get("settings_hash") != run["settings_hash"]:
            raise FileExistsError(
                f"{file.path} holds replies to another prompt or system turn, or with another max_completion_length, "
                f"temperature or seed. {REMEDY}"
            )
        stored[line["audio"]][line[REPLY_KEY]].append(line)
    done, names, changed = {}, set(), []
    checking = tqdm(requests if file.lines else (), "Finding old replies", leave=False, disable=None, delay=2)
    for place, request in enumerate(checking):
        names.add(name := request.name(file.path.parent))
        if name in stored and (digest := _hash(request)):
            if stored[name][digest]:
                done[place] = Generation.from_line(stored[name][digest].popleft())
            else:
                changed.append(name)
    # A new question about a recording is added. It is a change only if an old reply is left with no request.
    if stale := next((name for name in changed if any(stored[name].values())), None):
        raise FileExistsError(
            f"{file.path} holds a reply to {stale} from when it had another sound or prompt. Remove that line to have "
            "it answered again, or choose another output_file."
        )
    file.keep(line for line in file.lines if line.get("reply") is not None or line["audio"] not in names)
    return done
