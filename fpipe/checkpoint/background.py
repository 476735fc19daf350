"""A save that a thread writes while training goes on.

The threads use no process group. Each leaves a note in the data folder when it has written its part, and that of
process 0 commits once all notes are there. A wait stops the threads, and ends the save as a blocking one ends.
"""

import json
import logging
import math
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fpipe.checkpoint import files, manifest
from fpipe.checkpoint.saving import Checksums, Draft
from fpipe.checkpoint.together import together
from fpipe.errors import Error
from fpipe.worlds.distributed import RankError

POLL_SECONDS = 0.05
PATIENCE_SECONDS = 30  # how long a process that is ending waits for the notes of others, which may have died


class BackgroundSave:
    """What `pipe.save(..., background=True)` returns.

    Args:
        draft: The save, with nothing written yet.
        copies: The previous snapshot, which becomes this one. Filling new memory takes several times as long.
    """

    def __init__(self, draft: Draft, copies: dict[str, Tensor]) -> None:
        snapshot = partial(_snapshot, draft.parts, copies)
        parts, _ = together(draft.world, "Cannot save", "the snapshot of a save", snapshot, lambda _: None)
        self._draft = draft._replace(parts=parts, claim=draft.claim.pop_all())
        self._checksums: Checksums = {}
        self._failure: Exception | None = None
        self._committed = self._abandoned = self._ended = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fpipe save", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        """Return once the checkpoint is complete, or raise why it is not. All ranks call this together."""
        if not self._ended:
            with self._draft.world.guard():
                self._end()
        elif self._failure:
            raise self._failure

    def close(self, _: object, error: BaseException | None, __: object) -> None:
        """Wait, as an `ExitStack` closes. After an error the others may never come, so ask them nothing."""
        try:
            if not self._ended and (error is None or (isinstance(error, SystemExit) and not error.code)):
                self._end()
        except RankError:  # such as a timeout, while one process has long work of its own at the end
            self._abandon()
            if not self._is_current():
                raise
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._abandoned = True
        with self._draft.claim:  # which an interrupted wait has left open
            self._thread.join()

    def _is_current(self) -> bool:
        with suppress(Error):
            return manifest.data_folder(self._draft.data.parent) == self._draft.data.name
        return False

    def _end(self) -> None:
        self._draft.world.exchange(None, "the wait for a save")  # If a process never comes, the threads still commit.
        self._stop.set()
        self._thread.join()
        self._ended = True
        try:
            with self._draft.claim:
                self._draft.finish(self._result, self._commit, "The earlier save in the background could not write")
        except Exception as error:
            self._failure = error
            raise

    def _result(self) -> Checksums:
        if self._failure:
            raise self._failure
        return self._checksums

    def _commit(self, written: list[Checksums]) -> None:
        if not self._committed:
            self._draft.commit(written)
            self._committed = True
            for note in self._notes():
                note.unlink(missing_ok=True)

    def _notes(self) -> list[Path]:
        return [self._draft.data / f"{process}.written" for process in range(self._draft.world.processes)]

    def _run(self) -> None:
        note = self._notes()[self._draft.process]
        try:
            self._checksums = self._draft.write(files.Inline())
            (unfinished := note.with_suffix(".partial")).write_text(json.dumps(self._checksums))
            unfinished.replace(note)
        except Exception as error:
            self._fail(error)
            with suppress(OSError):
                note.touch()  # An empty note says that this process has failed. It fits on a full disk.
        try:
            self._conclude()
        except Exception as error:
            self._fail(error)
        if not self._stop.is_set():
            self._draft.claim.close()

    def _conclude(self) -> None:
        """Process 0 commits. The others stay until it has, since a launcher may kill all when one exits."""
        notes, process, deadline = self._notes(), self._draft.process, math.inf
        while notes[process].exists() if process else not all(map(Path.exists, notes)):
            if self._abandoned or not threading.main_thread().is_alive():
                deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
            if time.monotonic() > deadline:
                raise Error("This process is ending, and another has not written its part.")
            if self._stop.wait(POLL_SECONDS):
                return
        if not process and all(texts := [note.read_text() for note in notes]):
            self._commit(list(map(json.loads, texts)))

    def _fail(self, error: Exception) -> None:
        """Say so at once: the wait may be hours away, or never come."""
        self._failure = self._failure or error
        logging.getLogger("fpipe").error("The save to %s has failed: %s", self._draft.data.parent, error)


def _snapshot(parts: dict[str, dict[str, Tensor]], copies: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The files' tensors, copied to the host. One wait for each device follows all of its copies."""
    tensors = {name: x.detach() for named in parts.values() for name, x in named.items()}
    for name, copy in list(copies.items()):
        if (x := tensors.get(name)) is None or (x.shape, x.dtype) != (copy.shape, copy.dtype):
            del copies[name]
    with torch.inference_mode(False):
        for name, x in tensors.items():
            if name not in copies:
                copies[name] = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda)
            copies[name].copy_(x, non_blocking=x.is_cuda)
    for device in {x.device for x in tensors.values() if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return {file: {name: copies[name] for name in named} for file, named in parts.items()}
