"""What a person sees when a command fails: one line."""

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TRACEBACK = "--traceback"
_PACKAGE = Path(__file__).parents[1]
_REFUSALS = (ValueError, TypeError, OSError, ImportError)


@contextmanager
def reporting(program: str) -> Iterator[None]:
    """End the program with one line in place of a traceback. The statuses are those that a shell expects."""
    try:
        yield
    except KeyboardInterrupt:
        print(f"\n{program}: stopped.", file=sys.stderr)
        raise SystemExit(130) from None
    except BrokenPipeError as error:
        if not _reader_has_left():
            raise SystemExit(f"{program}: error: {describe(error)}") from None
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more on its way out
        raise SystemExit(141) from None
    except Exception as error:
        raise SystemExit(f"{program}: error: {describe(error)}") from None


def describe(error: Exception) -> str:
    """The error in one line. A refusal is its message, and anything else is a failure that may be a bug."""
    message = " ".join(str(error).split())
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}."
    is_ours = _was_meant(error) and Path(frame.filename).is_relative_to(_PACKAGE)
    if is_ours and isinstance(error, _REFUSALS) and (error.__cause__ is None or _was_meant(error.__cause__)):
        return message
    is_refusal = _was_meant(error) and (isinstance(error, ValueError) or "pip install" in message)
    if is_ours or is_refusal or isinstance(error, OSError | ImportError):
        return f"{message} ({TRACEBACK} shows where.)"
    # The run may have taken hours to get here, so nobody should have to repeat it to learn where it failed.
    with tempfile.NamedTemporaryFile("w", prefix="trl-speech-", suffix=".log", delete=False, errors="replace") as log:
        traceback.print_exception(error, file=log)
    return (
        f"unexpected {type(error).__name__} in {frame.filename}, line {frame.lineno}: {message} "
        f"(The traceback is in {log.name}, and {TRACEBACK} prints it.)"
    )


def _was_meant(error: BaseException) -> bool:
    """Whether a `raise` statement made the error, or a module was missing, and not an operation that went wrong."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
    return isinstance(error, ImportError) or not lines or lines[-1].startswith("raise ")


def _reader_has_left() -> bool:
    """Whether the broken pipe is our own output, as it is after `| head`."""
    try:
        print(flush=True)
    except BrokenPipeError:
        return True
    return False
