"""Saving: every process writes into a new data folder, and one rename of the manifest makes that the checkpoint."""

import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.checkpoint import files, folders, manifest
from fpipe.checkpoint.base import Summaries, summarised
from fpipe.checkpoint.blocks import Box, blocks
from fpipe.checkpoint.manifest import Entry, Manifest, StoredBox, outline_of, refuse
from fpipe.checkpoint.together import together
from fpipe.core.leaves import Elsewhere, alike, has_data, inner_tensors, is_blank, local_of, sample, shape_of
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error

FILE_BYTES = 64 << 20  # bounds the host memory that a save needs, and lets the disk start early
Checksums = dict[str, str]  # by the pieces' names


def save(path: str | os.PathLike[str], tree: Tree, world: Any = None) -> None:
    """Make `tree` the checkpoint in the folder `path`. Until that is complete, the previous one stays whole.

    Args:
        path: A folder, which is made if need be. Other files in it stay.
        tree: Tensors, numbers, strings and None, in any containers.
        world: With one, all its processes call this together, each with its part of the tree, as in `pipe.save`.

    >>> import tempfile, fpipe as fp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fp.save(folder, {"w": torch.ones(2), "step": 7})
    ...     fp.load(folder)
    {'w': tensor([1., 1.]), 'step': 7}
    """
    with ExitStack() as claim:
        begin(path, tree, world, {}, claim).save()


class Draft(NamedTuple):
    """A save that the processes have agreed on. Its data folder is there, and empty."""

    world: Any
    process: int
    data: Path
    claim: ExitStack  # Closing it unlocks the folder, and removes the data that is not the checkpoint's.
    entries: dict[str, Any]
    structure: Structure
    parts: dict[str, dict[str, Tensor]]  # the files that this process writes, each with its tensors by name

    def save(self) -> None:
        with ThreadPoolExecutor(len(self.parts) + 1) as pool:  # so that no checksum waits behind a sync
            self.finish(partial(self.write, pool), self.commit)

    def finish(self, write: Callable[[], Checksums], commit: Callable[[list[Checksums]], None]) -> None:
        on_all = partial(together, self.world, f"Cannot save to {self.data.parent}")
        _, written = on_all("the data of a save", write)
        on_all("the manifest of a save", lambda: None if self.process else commit(written))

    def write(self, helpers: Executor) -> Checksums:
        """Write this process's pieces durably."""
        if not self.data.is_dir():
            raise Error("this process cannot see what process 0 wrote. All need one path on a shared file system.")
        checksums: Checksums = {}

        def written() -> Iterator[Path]:
            for file, tensors in self.parts.items():
                checksums.update(files.write(self.data / file, tensors, helpers))
                yield self.data / file

        list(helpers.map(files.sync, written()))
        return checksums

    def commit(self, written: list[Checksums]) -> None:
        checksums = dict(ChainMap(*written))
        described = {path: _with_checksums(path, entry, checksums) for path, entry in self.entries.items()}
        outline = outline_of(self.structure.unflatten(self.structure.paths()))
        folders.commit(self.data.parent, Manifest(self.data.name, described, outline))


def begin(
    path: str | os.PathLike[str], tree: Tree, world: Any, left_out: Mapping[int, Summaries], claim: ExitStack
) -> Draft:
    """Agree on who writes what, and claim the folder. `left_out` summarises the leaves not to store, by position."""
    folder, process = Path(path).absolute(), world.process if world else 0
    leaves, structure = flatten(tree)
    own = dict(zip(manifest.unique_paths(structure), leaves, strict=True))
    compare = bool(world and world.processes > 1)
    on_all = partial(together, world, f"Cannot save to {folder}")

    def describe() -> dict[str, Any]:
        return {path: _describe(path, x, compare, left_out.get(index)) for index, (path, x) in enumerate(own.items())}

    entries = _merge(on_all("the leaves of a save", describe)[1])
    _, (name, *_) = on_all("the folder of a save", lambda: "" if process else folders.claim(folder, claim))
    return Draft(world, process, folder / name, claim, entries, structure, _own_parts(own, entries, process))


def _describe(path: str, leaf: Any, compare: bool, summarise: Summaries | None) -> tuple[Any, dict[Any, Any]]:
    """What the leaf is, and for each box held here a sample, which is None for blank ones; or a base's summary."""
    if not has_data(leaf):
        value = leaf.item() if isinstance(leaf, np.generic) else leaf
        if not isinstance(value, Elsewhere | int | float | str | None):
            raise Error(f"{path!r} is a {type(leaf).__name__}. A leaf must be a tensor, a number, a string or None.")
        return value, {}
    data = local_of(leaf)
    if data.is_meta or data.layout != torch.strided or data.is_quantized or data.dtype == torch.complex128:
        raise Error(f"{path!r} is a meta, sparse, quantized or complex128 tensor, which safetensors cannot hold.")
    if summarise:
        return Entry(shape_of(leaf), data.dtype, samples=()), summarise(path, leaf)
    if inner_tensors(data):
        raise Error(f"{path!r} is a {type(data).__name__}, which safetensors cannot hold. Pass omit_frozen=True.")
    marks = {box: None if is_blank(data) else sample(x) if compare else [] for box, x in blocks(path, leaf, data)}
    return Entry(shape_of(leaf), data.dtype), marks


def _merge(offers: list[dict[str, Any]]) -> dict[str, Any]:
    """The global leaves. A file's name begins with the process that writes it: of a box's holders, the least loaded."""
    entries, faults, loads = {}, [], [0] * len(offers)
    for path in dict.fromkeys(path for offer in offers for path in offer):
        if absent := [index for index, offer in enumerate(offers) if path not in offer]:
            faults.append(f"{path!r} is not in the tree of process {absent[0]}. It may be fp.Elsewhere() there.")
            continue
        found = {index: offer[path] for index, offer in enumerate(offers) if not isinstance(offer[path][0], Elsewhere)}
        if len(kinds := {str(kind): kind for kind, _ in found.values()}) != 1:
            why = f"differs between processes: {' and '.join(kinds)}" if kinds else "is on no process"
            faults.append(f"{path!r} {why}.")
            continue
        (entries[path],) = (entry,) = kinds.values()
        if not isinstance(entry, Entry):
            continue
        if entry.samples is not None:
            entries[path] = summarised(entry, [summary for _, summary in found.values()])
            continue
        holders: dict[Box, dict[int, Any]] = {}
        for index, (_, marks) in found.items():
            for box, mark in marks.items():
                holders.setdefault(box, {})[index] = mark
        if sum(box.size for box in holders) != math.prod(entry.shape):
            faults.append(f"The parts of {path!r} do not make up the whole leaf.")
        pieces = []
        for box, marks in holders.items():
            index = min(marks, key=loads.__getitem__)
            if not all(alike(marks[index], mark) for mark in marks.values()):
                faults.append(f"The copies of {path!r} differ between processes {list(marks)}.")
            is_stored = marks[index] is not None
            pieces.append(StoredBox(box, f"{index}-{loads[index] // FILE_BYTES}.safetensors" if is_stored else None))
            loads[index] += box.size * entry.dtype.itemsize * is_stored
        entries[path] = entry._replace(pieces=tuple(pieces))
    refuse(faults, "Cannot save this tree. Each process must pass its part of one tree to `pipe.save`.")
    return entries


def _with_checksums(path: str, entry: Any, checksums: Checksums) -> Any:
    if not isinstance(entry, Entry):
        return entry
    pieces = tuple(StoredBox(piece.box, piece.file, checksums.get(piece.name(path))) for piece in entry.pieces)
    return entry._replace(pieces=pieces)


def _own_parts(own: dict[str, Any], entries: dict[str, Any], process: int) -> dict[str, dict[str, Tensor]]:
    grouped: dict[str, dict[str, Tensor]] = {}
    for path, leaf in own.items():
        parts = dict(blocks(path, leaf, local_of(leaf))) if has_data(leaf) else {}
        for piece in entries[path].pieces if parts else ():
            if piece.file and piece.file.startswith(f"{process}-"):
                grouped.setdefault(piece.file, {})[piece.name(path)] = parts[piece.box]
    return grouped
