"""Saving: every process writes into a new data folder, and one rename of the manifest makes that the checkpoint."""

import fcntl
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from fpipe.errors import Error
from fpipe.stages.samples import alike, sample
from fpipe.stages.trees import Elsewhere, Tree, flatten
from fpipe.storage import files, manifest
from fpipe.storage.blocks import Box, blocks, has_data, held, is_blank, shape_of
from fpipe.storage.manifest import Entry, Manifest, Piece, refuse

FILE_BYTES = 64 << 20  # bounds the host memory that a save needs, and lets the disk start early

T = TypeVar("T")


def save(path: str | os.PathLike[str], tree: Tree, world: Any = None) -> None:
    """Make `tree` the checkpoint in the folder `path`. Until that is complete, the previous one stays whole."""
    folder, process = Path(path), world.process if world else 0
    leaves, structure = flatten(tree)
    own = dict(zip(manifest.unique_paths(structure), leaves, strict=True))

    def together(step: Callable[[], T]) -> list[T]:
        """Each process's result of `step`. If it fails anywhere, all raise."""
        result: Any = None
        cause = None
        try:
            result = step()
        except (Error, OSError, SafetensorError) as error:
            cause = error
        report = result, cause and str(cause)
        reports = world.exchange(report) if world else [report]
        for at, (_, fault) in enumerate(reports):
            if fault:
                raise Error(f"Cannot save to {folder}{f' (process {at})' * (len(reports) > 1)}: {fault}") from cause
        return [result for result, _ in reports]

    with ExitStack() as stack:
        offers = together(
            lambda: {path: _describe(path, leaf, bool(world and world.processes > 1)) for path, leaf in own.items()}
        )
        entries, writers = _merge(offers)
        data = folder / together(lambda: "" if process else _claim(folder, stack))[0]
        mine = [
            (Piece(box, None).name(path), writers[path, box][1], part)
            for path, leaf in own.items()
            if has_data(leaf)
            for box, part in blocks(path, leaf, held(leaf))
            if writers.get((path, box), (None,))[0] == process
        ]
        together(lambda: _write(data, mine))
        result = Manifest(data.name, entries, manifest.outline_of(structure.unflatten(list(own))))
        together(lambda: None if process else _commit(folder, result))


def _describe(path: str, leaf: Any, compare: bool) -> tuple[Any, dict[Box, Any]]:
    """What the leaf is, and for each box held here a sample, which is None for blank ones."""
    if not has_data(leaf):
        value = leaf.item() if isinstance(leaf, np.generic) else leaf
        if not isinstance(value, Elsewhere | int | float | str | None):
            raise Error(f"{path!r} is a {type(leaf).__name__}. A leaf must be a tensor, a number, a string or None.")
        return value, {}
    data = held(leaf)
    if data.is_meta or data.layout != torch.strided or data.is_quantized or data.dtype == torch.complex128:
        raise Error(f"{path!r} is a meta, sparse, quantized or complex128 tensor, which safetensors cannot hold.")
    marks = {box: None if is_blank(data) else sample(x) if compare else [] for box, x in blocks(path, leaf, data)}
    return Entry(shape_of(leaf), data.dtype), marks


def _merge(offers: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[tuple[str, Box], tuple[int, str]]]:
    """The global leaves, and each box's process and file. Of several holders, the least loaded one writes."""
    entries, writers, faults, loads = {}, {}, [], [0] * len(offers)
    for path in dict.fromkeys(path for offer in offers for path in offer):
        if absent := [at for at, offer in enumerate(offers) if path not in offer]:
            faults.append(f"{path!r} is not in the tree of process {absent[0]}.")
            continue
        found = {at: offer[path] for at, offer in enumerate(offers) if not isinstance(offer[path][0], Elsewhere)}
        if len(kinds := {str(kind): kind for kind, _ in found.values()}) != 1:
            why = f"differs between processes: {' and '.join(kinds)}" if kinds else "is on no process"
            faults.append(f"{path!r} {why}.")
            continue
        (entries[path],) = (entry,) = kinds.values()
        if not isinstance(entry, Entry):
            continue
        holders: dict[Box, dict[int, Any]] = {}
        for at, (_, marks) in found.items():
            for box, mark in marks.items():
                holders.setdefault(box, {})[at] = mark
        if sum(box.size for box in holders) != math.prod(entry.shape):
            faults.append(f"The parts of {path!r} do not make up the whole leaf.")
        for box, marks in holders.items():
            at = min(marks, key=loads.__getitem__)
            if not all(alike(marks[at], mark) for mark in marks.values()):
                faults.append(f"The copies of {path!r} differ between processes {list(marks)}.")
            if marks[at] is not None:
                writers[path, box] = at, f"{at}-{loads[at] // FILE_BYTES}.safetensors"
                loads[at] += box.size * entry.dtype.itemsize
        pieces = tuple(Piece(box, writers.get((path, box), (0, None))[1]) for box in holders)
        entries[path] = entry._replace(pieces=pieces)
    refuse(faults, "Cannot save this tree. Each process must pass its part of one tree to `pipe.save`.")
    return entries, writers


def _claim(folder: Path, stack: ExitStack) -> str:
    """Lock the folder against other saves, make a data folder in it, and arrange to sweep up afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, lock)
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(lock, fcntl.LOCK_EX)
    if (folder / manifest.NAME).exists():
        manifest.read(folder)  # a file that this version cannot read is not its to replace
    _sweep(folder)
    stack.callback(_sweep, folder)
    (folder / (name := f"fpipe-{secrets.token_hex(8)}")).mkdir()
    return name


def _sweep(folder: Path) -> None:
    """Remove the data folders that the manifest does not name, and nothing else."""
    current = manifest.read(folder).data if (folder / manifest.NAME).exists() else None
    for child in folder.iterdir():
        if manifest.DATA_FOLDER.fullmatch(child.name) and child.name != current:
            shutil.rmtree(child, ignore_errors=True)


def _write(data: Path, parts: list[tuple[str, str, Tensor]]) -> None:
    if not data.is_dir():
        raise Error("this process cannot see what process 0 wrote. All need one path on a shared file system.")
    grouped: dict[Path, dict[str, Tensor]] = {}
    for name, file, part in parts:
        grouped.setdefault(data / file, {})[name] = part

    def written() -> Iterator[Path]:
        for file, tensors in grouped.items():
            files.write(file, tensors)
            yield file

    with ThreadPoolExecutor(4) as pool:  # the disk takes one file while the next is written
        list(pool.map(files.sync, written()))


def _commit(folder: Path, result: Manifest) -> None:
    draft = folder / result.data / manifest.NAME
    draft.write_text(result.to_json())
    for path in (draft, draft.parent, folder):
        files.sync(path)
    draft.replace(folder / manifest.NAME)
    files.sync(folder)
