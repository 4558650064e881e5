"""Turn text, recordings or both into a folder of checked views."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property
from itertools import compress, islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from datasets import Dataset, IterableDataset
from tqdm.auto import tqdm

from ..acoustics import AcousticRanges
from ..data.clips import PART_KEYS, Clip, clip_seconds, describe_clip, load_audio
from ..data.datasets import load_speech_dataset, undecoded
from ..data.holdout import choose_test_rows
from ..data.splits import is_held_out
from .augment import Recordings, list_files
from .cast import Cast, Voices
from .intelligibility import compare
from .render import Renderer, View
from .settings import ViewSettings
from .source import SourceRow, read_row, without_derived
from .store import Report, Store, build_folder, to_json
from .voice import SAMPLING_RATE

if TYPE_CHECKING:
    from .whisper import Transcriber

logger = logging.getLogger(__name__)

Rows: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]
# Rows are checked and committed in fixed blocks. Whisper's batches are then the same whatever the number of workers,
# and wherever a build was stopped.
_BLOCK_ROWS = 32


def synthesize_views(dataset: Rows, output_dir: str | os.PathLike[str], **options: Any) -> Dataset:
    """Write several spoken views of each row to `output_dir`, and return them as a dataset ready for training.

    Calling it again with the same arguments resumes the build, or just loads it if it is finished.

    Args:
        dataset: A dataset, a list of rows or of texts, or anything that `load_speech_dataset` opens, such as a
            `.txt` file of one instruction a line.
        options: The keywords of `write_views`, such as `voices`, and the fields of `ViewSettings`, such as
            `num_views`, `seed` and `check_model`. With `test_share`, the training split is returned.
    """
    report = write_views(dataset, output_dir, **options)
    logger.log(
        logging.WARNING if report.views_redrawn or report.rows_dropped or report.views_dropped else logging.INFO,
        "%s",
        report,
    )
    return load_speech_dataset(report.manifest)


def write_views(
    dataset: Rows,
    output_dir: str | os.PathLike[str],
    *,
    voices: Voices | None = None,
    ranges: AcousticRanges | None = None,
    noises: Recordings | None = None,
    rooms: Recordings | None = None,
    talkers: Recordings | None = None,
    num_workers: int | None = None,
    check_device: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Report:
    """Build the views in constant memory, and report what was kept, redrawn and dropped.

    Args:
        voices: `Voice` objects or Piper names (`model`, `model:speaker` or `model:all`), or a mapping from each cue to
            such a list. The default is three English Piper voices. With `[]`, recordings get acoustic views only.
        ranges: How strong the acoustic changes may be. Its `speed` is also the range of the voices' rates.
        noises, rooms, talkers: Files or folders of noise, impulse responses and speech, in place of generated ones.
        num_workers: Threads that speak and render; by default one a core, up to 16. The result does not depend on it.
        check_device: Where Whisper runs; by default a GPU if there is one.
        settings: The fields of `ViewSettings`.
    """
    config = ViewSettings(**settings)
    build_folder(output_dir)
    pools = {"noises": noises, "rooms": rooms, "talkers": talkers}
    files = {name: () if given is None else list_files(name, given) for name, given in pools.items()}
    renderer = Renderer(config, Cast(voices, config.language), ranges or AcousticRanges(), files)
    if isinstance(dataset, str | os.PathLike):
        dataset = load_speech_dataset(dataset)
    if isinstance(dataset, Mapping):
        raise TypeError(f"Give one split or a list of rows, not a mapping of {list(dataset)}.")
    if isinstance(dataset, Dataset | IterableDataset):
        dataset = undecoded(dataset).with_format(None)
    source: Any = list(dataset) if isinstance(dataset, Iterator) else dataset

    pooled = {name: hashlib.sha256(to_json(paths).encode()).hexdigest() for name, paths in files.items()}
    recipe = {**asdict(config), "ranges": asdict(renderer.ranges), **pooled}
    recipe["require_reply"] = bool(config.require_reply)

    def read_rows(stored_columns: list[str] | None) -> Iterator[SourceRow]:
        rows = (read_row(row, index, config.text_column) for index, row in enumerate(source))
        return rows if stored_columns is None else (without_derived(row, stored_columns) for row in rows)

    total, digests = _survey(read_rows(None), renderer)
    test_rows = _test_rows(read_rows(None), config) if config.test_share else set()
    store = Store(output_dir, config.split, recipe | digests)
    # Version 0.1.0 added no columns to other tools' rows. Its builds are recognised, and go on, in that form.
    if stored_columns := store.columns_of_other_rows():
        store = Store(output_dir, config.split, recipe | _survey(read_rows(stored_columns), renderer)[1])
    with store.open():
        done = store.report.rows_read
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1) if num_workers is None else num_workers)
        builder = _Builder(renderer, store, pool, check_device, test_rows)
        remaining = islice(read_rows(stored_columns), done, None)
        try:
            with tqdm(total=total, initial=done, desc="Views", unit="row", disable=not progress) as bar:
                while block := list(islice(remaining, _BLOCK_ROWS)):
                    builder.build(block)
                    bar.set_postfix(
                        redrawn=store.report.views_redrawn, dropped=store.report.views_dropped, refresh=False
                    )
                    bar.update(len(block))
        finally:
            pool.shutdown(cancel_futures=True)
        store.finish()
    return store.report


class _Builder:
    def __init__(
        self, renderer: Renderer, store: Store, pool: ThreadPoolExecutor, device: str | None, test_rows: set[int]
    ) -> None:
        self.renderer, self.settings, self.store = renderer, renderer.settings, store
        self.pool, self.device, self.test_rows = pool, device, test_rows

    @cached_property
    def transcriber(self) -> "Transcriber":
        from .whisper import Transcriber

        return Transcriber(self.settings.check_model, device=self.device)

    def build(self, rows: list[SourceRow]) -> None:
        """Render, check and redraw the views of `rows`, then commit them."""
        wanted = [row for row in rows if _is_wanted(row, self.settings)]
        jobs: list[tuple[SourceRow, int, View | None]] = [
            (row, slot, None) for row in wanted for slot in range(len(row.recordings) + len(self.renderer.plan(row)))
        ]
        settled = []
        rejections = [
            {"row": row.index, "view": None, "outcome": "dropped", "reason": "it has no reply", "text": row.text}
            for row in rows
            if not _is_wanted(row, self.settings)
        ]
        while jobs:
            views = self._check(list(self.pool.map(lambda job: self.renderer.render(*job), jobs)))
            jobs = []
            for view in views:
                again = view.fault and view.attempt + 1 < self.settings.max_attempts
                if again:
                    jobs.append((view.row, view.slot, view))
                else:
                    settled.append(view)
                if view.fault:
                    place = {"row": view.row.index, "view": view.slot, "outcome": "redrawn" if again else "dropped"}
                    rejections.append({**place, "reason": view.fault, **view.params()})

        settled.sort(key=lambda view: (view.row.index, view.slot))
        lines: dict[int, dict[str, Any]] = {}
        for view, path in zip(settled, self.pool.map(self._write, settled), strict=True):
            if not view.fault:
                empty: dict[str, Any] = {"views": [], "view_names": [], "view_params": []}
                line = lines.setdefault(view.row.index, view.row.columns | empty)
                line["views"].append(path)
                line["view_names"].append(view.name)
                line["view_params"].append(view.params())
        if settled and not lines and not self.store.report.views_kept:
            view = settled[0]
            raise ValueError(
                f"No view of the first {len(rows)} rows could be kept. {view.row.label}: {view.fault}: said "
                f"{view.take.text[:200]!r}, heard {view.heard[:200]!r}. Check `voices`, `language` and `check_model`."
            )
        kept = [view for view in settled if not view.fault]
        added = Report(
            rows_read=len(rows),
            rows_dropped=len(rows) - len(lines),
            views_kept=len(kept),
            views_redrawn=sum(view.attempt > 0 for view in kept),
            views_dropped=len(settled) - len(kept),
            seconds=sum(len(view.samples) for view in kept) / SAMPLING_RATE,
            test_rows=len(lines.keys() & self.test_rows),
            rows_without_reply=sum(row.index in lines and not row.has_reply for row in rows),
        )
        if self.test_rows:  # the manifest's name now says which split a row is in
            lines = {index: {k: v for k, v in line.items() if k != "split"} for index, line in lines.items()}
        train, test = ([line for at, line in lines.items() if (at in self.test_rows) is held] for held in (False, True))
        self.store.commit(train, test, rejections, added)

    def _write(self, view: View) -> str:
        return self.store.write_audio(view.row.index, view.slot, None if view.fault else view.samples)

    def _check(self, views: list[View]) -> list[View]:
        """The views with what Whisper heard in them. The user's own recordings are never judged."""
        by_language: dict[str, list[int]] = {}
        for index, view in enumerate(views):
            if self.settings.check and view.row.text and not view.fault and not view.is_recording:
                by_language.setdefault(self.renderer.cast.language(view.row), []).append(index)
        for language, indices in by_language.items():
            transcripts = self.transcriber.transcribe([views[index].samples for index in indices], language)
            for index, heard in zip(indices, transcripts, strict=True):
                view = views[index]
                hearing = compare(view.row.text or "", heard, view.take.text)
                fault = ""
                if hearing.word_error_rate > self.settings.max_word_error_rate:
                    fault = f"the word error rate was {hearing.word_error_rate:.0%}"
                elif hearing.lost_key_word:
                    fault = "a number or a negation was lost"
                views[index] = replace(view, heard=heard, fault=fault)
        return views


def _is_wanted(row: SourceRow, settings: ViewSettings) -> bool:
    return row.has_reply or not settings.require_reply


def _test_rows(rows: Iterable[SourceRow], settings: ViewSettings) -> set[int]:
    """The rows that the source marks as held out, or else a share of them. An instruction is never in both splits."""
    indices, subjects, marked = [], [], set()
    for row in rows:
        if _is_wanted(row, settings):
            indices.append(row.index)
            subjects.append(row.subject)
            marked |= {row.index} if is_held_out(str(row.columns.get("split"))) else set()
    if 0 < len(marked) < len(indices):
        return marked
    return set(compress(indices, choose_test_rows(subjects, settings.test_share or 0)))


def _survey(rows: Iterable[SourceRow], renderer: Renderer) -> tuple[int, dict[str, str]]:
    """Refuse any bad row before hours go on the others. Returns the count, and digests of the rows and voices."""
    contents, voices, total = hashlib.sha256(), hashlib.sha256(), 0
    wanted = 0
    for row in rows:
        total += 1
        wanted += _is_wanted(row, renderer.settings)
        renderer.plan(row)
        voices.update(to_json([name for name, _ in renderer.cast.voices(row)]).encode())
        try:
            contents.update(to_json([row.columns, row.recording_names]).encode())
            for clip in row.recordings:
                contents.update(_identify(clip, renderer.settings.max_seconds))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{row.label}: {error}") from error
    if not total:
        raise ValueError("The dataset has no rows.")
    if not wanted:
        raise ValueError("`require_reply` would leave out every row: none has a `reference` or a `solution`.")
    return total, {"rows": contents.hexdigest(), "voices": voices.hexdigest()}


def _identify(clip: Clip, max_seconds: float) -> bytes:
    """Bytes that tell this recording from another, without decoding a file."""
    seconds = clip_seconds(clip)
    if seconds is None:
        seconds = len(load_audio(clip, SAMPLING_RATE)) / SAMPLING_RATE
    if seconds > max_seconds:
        raise ValueError(f"{describe_clip(clip)} lasts {seconds:.1f} s. Remove it, or raise `max_seconds`.")
    parts = [clip]
    if isinstance(clip, Mapping):
        parts = [value for key, value in clip.items() if key not in PART_KEYS]
        parts += [f"{key}={clip[key]}" for key in PART_KEYS if clip.get(key) is not None]
    return b"".join(
        part if isinstance(part, bytes) else np.asarray(part).tobytes() if np.ndim(part) else str(part).encode()
        for part in (*parts, seconds)
    )
