"""The life of a checkpoint's data folders: made by a save, kept while they are read, and removed once replaced."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fpipe.checkpoint import files, manifest
from fpipe.checkpoint.manifest import Manifest


def claim(folder: Path, stack: ExitStack) -> str:
    """Lock the folder against other saves, make a data folder in it, and sweep up when `stack` closes."""
    folder.mkdir(parents=True, exist_ok=True)
    stack.enter_context(locked(folder, fcntl.LOCK_EX))
    _sweep(folder)  # which raises for a manifest that this version cannot read, since that is not its to replace
    stack.callback(_sweep, folder)
    (folder / (name := f"fpipe-{secrets.token_hex(8)}")).mkdir()
    return name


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
        stack.enter_context(locked(data, fcntl.LOCK_SH | fcntl.LOCK_NB))


def _sweep(folder: Path) -> None:
    """Remove the data folders that the manifest does not name and that no load is reading, and nothing else."""
    current = manifest.data_folder(folder) if (folder / manifest.NAME).exists() else None
    for child in folder.iterdir():
        if manifest.DATA_FOLDER.fullmatch(child.name) and child.name != current:
            with suppress(OSError), locked(child, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(child, ignore_errors=True)


@contextmanager
def locked(folder: Path, operation: int) -> Iterator[None]:
    """Hold a `flock`. With LOCK_NB, one that is taken raises BlockingIOError."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        with suppress(OSError):  # Closing would not do: a worker that was forked meanwhile has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
