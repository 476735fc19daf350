"""The life of a checkpoint's data folders: made by a save, kept while they are read, and removed once replaced."""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fpipe.checkpoint import files, manifest
from fpipe.checkpoint.manifest import Manifest
from fpipe.errors import Error

_POLL_SECONDS = 0.01

# The descriptors that have this process's locks. A fork copies them all, so the list is the process's too. `lockf` is
# not inherited, but it cannot lock a folder for writing, and does not keep one process's saves and loads apart.
_held: set[int] = set()


def claim(folder: Path, stack: ExitStack, patience: float) -> str:
    """Lock the folder against other saves, make a data folder in it, and sweep up when `stack` closes."""
    folder.mkdir(parents=True, exist_ok=True)
    _take_turn(folder, stack, patience)
    _sweep(folder)  # which raises for a manifest that this version cannot read, since that is not its to replace
    stack.callback(_tidy, folder)
    (folder / (name := f"fpipe-{secrets.token_hex(8)}")).mkdir()
    return name


def _take_turn(folder: Path, stack: ExitStack, patience: float) -> None:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return stack.enter_context(locked(folder, fcntl.LOCK_EX))
        time.sleep(_POLL_SECONDS)
    raise Error(f"Another job has been saving there for {patience:g} s. End it, or use another folder.")


def commit(folder: Path, result: Manifest) -> None:
    """Make `result` the checkpoint, durably and with one rename."""
    draft = folder / result.data / manifest.NAME
    draft.write_text(result.to_json())
    for path in (draft, draft.parent, folder):
        files.sync(path)
    draft.replace(folder / manifest.NAME)
    files.sync(folder)


def keep(data: Path, stack: ExitStack) -> None:
    """Keep saves from removing a data folder until `stack` closes. If it is gone already, reading it will say so."""
    with suppress(OSError):
        stack.enter_context(locked(data, fcntl.LOCK_SH))


def _tidy(folder: Path) -> None:
    with suppress(OSError):  # It must not hide how the save went. The next one tries again.
        _sweep(folder)


def _sweep(folder: Path) -> None:
    """Remove the data folders that the manifest does not name and that no load is reading, and nothing else."""
    current = manifest.data_folder(folder) if (folder / manifest.NAME).exists() else None
    for child in folder.iterdir():
        if manifest.DATA_FOLDER.fullmatch(child.name) and child.name != current:
            with suppress(OSError), locked(child, fcntl.LOCK_EX):
                shutil.rmtree(child, ignore_errors=True)


@contextmanager
def locked(folder: Path, operation: int) -> Iterator[None]:
    """Hold a `flock`. One that is taken raises BlockingIOError."""
    descriptor = os.open(folder, os.O_RDONLY)
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        with suppress(OSError):  # Closing would not do: a worker that was just forked has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        _held.discard(descriptor)
        os.close(descriptor)


def _leave_locks_to_parent() -> None:
    """A forked worker that outlives a killed job would keep its folder locked. The descriptors' numbers stay taken."""
    while _held:
        os.dup2(null := os.open(os.devnull, os.O_RDONLY), _held.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_leave_locks_to_parent)
