"""Replaces several files of a folder at one instant, for readers that know nothing of fpipe.

Each of those names becomes a symbolic link into `current`, which is itself a link to the old files. One rename points
`current` at the new files. Then they take their links' places. The folder itself never moves, so it may be a mount
point or a working directory.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fpipe.checkpoint import files
from fpipe.checkpoint.folders import locked
from fpipe.errors import Error

_WORK = ".fpipe-export"


@dataclass(frozen=True)
class Replacement:
    """`work` holds the drafts. `entries` are the names of the files without which no reader takes the folder."""

    folder: Path
    work: Path
    entries: Collection[str]

    @staticmethod
    def begin(folder: Path, entries: Collection[str], stack: ExitStack) -> "Replacement":
        """With an empty `draft`. It is locked until `stack` closes, which also tidies up."""
        if folder.exists() and not folder.is_dir():
            raise Error("It is a file.")
        beside = folder.parent / f".{folder.name}{_WORK}"
        work = folder / _WORK if folder.is_dir() else beside
        work.mkdir(parents=True, exist_ok=True)
        result = Replacement(folder, work, entries)
        try:
            stack.enter_context(locked(work, fcntl.LOCK_EX))
            stack.callback(result._close)
            if work != beside and beside.exists():  # It is from before the folder was made.
                with locked(beside, fcntl.LOCK_EX):
                    Replacement(folder, beside, entries)._close()
        except BlockingIOError:
            raise Error("Another job is writing a model there.") from None
        result._settle()  # after one that was killed
        result.draft.mkdir()
        return result

    @property
    def draft(self) -> Path:
        return self.work / "new"

    @property
    def _old(self) -> Path:
        return self.work / "old"

    @property
    def _current(self) -> Path:
        return self.work / "current"

    @property
    def _incoming(self) -> Path:
        """Where there are no links: the draft, once it is whole."""
        return self.work / "incoming"

    def commit(self, obsolete: Iterable[str]) -> None:
        """Give the folder the draft's files, and take the `obsolete` ones away."""
        for file in (self.draft / name for name in _names_in(self.draft)):
            file.chmod(self.draft.stat().st_mode & 0o666)  # safetensors ignores the umask
        _sync_all(self.draft)
        if not self.folder.exists():
            self.draft.rename(self.folder)
            files.sync(self.folder.parent)
            return
        names = _names_in(self.draft) | set(map(Path, obsolete))
        self._old.mkdir()
        try:
            self._current.symlink_to(self._old.name)
        except OSError:  # The file system has no links. Empty files in `old` say what must go.
            for name in names:
                _with_parents(self._old / name).touch()
            _sync_all(self._old)
            self.draft.rename(self._incoming)
        else:
            for name in (name for name in names if (self.folder / name).exists()):
                _duplicate((self.folder / name).resolve(), _with_parents(self._old / name))
            _sync_all(self._old)
            for name in names:
                self._link(_with_parents(self.folder / name), self._current / name)
            self._sync_parents(names)
            self._link(self._current, self.draft)
        files.sync(self.work)
        self._settle()

    def _link(self, path: Path, target: Path) -> None:
        (link := self.work / "link").symlink_to(os.path.relpath(target, path.parent))
        link.replace(path)

    def _settle(self) -> None:
        """Leave ordinary files in the folder, and nothing in `work`. It can go on from wherever it was stopped."""
        if self._current.is_symlink():
            self._replace_links()
            self._current.unlink()
        if self._incoming.exists():
            self._move_in()
        for each in list(self.work.iterdir()):  # In a copy of the folder, links may have become folders or files.
            shutil.rmtree(each) if each.is_dir() and not each.is_symlink() else each.unlink()

    def _replace_links(self) -> None:
        names = _names_in(self._old) | _names_in(self.draft)
        for name in names:
            path, target = self.folder / name, self._current / name
            if path.is_symlink() and os.readlink(path) == os.path.relpath(target, path.parent):
                target.replace(path) if target.exists() else path.unlink()
        self._sync_parents(names)

    def _move_in(self) -> None:
        """Without links, the entries go first and come last, so that no reader takes a mix of files."""
        for name in sorted(_names_in(self._old), key=lambda name: name.name not in self.entries):
            (self.folder / name).unlink(missing_ok=True)
            self._sync_parents([name])
            (self._old / name).unlink()
        for name in sorted(_names_in(self._incoming), key=lambda name: name.name in self.entries):
            (self._incoming / name).replace(_with_parents(self.folder / name))
            self._sync_parents([name])

    def _sync_parents(self, names: Iterable[Path]) -> None:
        for parent in filter(Path.exists, {(self.folder / name).parent for name in names}):
            files.sync(parent)

    def _close(self) -> None:
        with suppress(OSError):  # The next one tries again.
            self._settle()
            self.work.rmdir()


def _names_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _duplicate(file: Path, path: Path) -> None:
    try:
        path.hardlink_to(file)
    except OSError:
        shutil.copy2(file, path)


def _sync_all(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder, folder.parent]:
        files.sync(path)
