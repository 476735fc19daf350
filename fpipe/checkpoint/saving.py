"""Saving: every process writes into a new data folder, and one rename of the manifest makes that the checkpoint."""

import math
import os
from collections import ChainMap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.checkpoint import files, folders, manifest
from fpipe.checkpoint.blocks import Box, blocks
from fpipe.checkpoint.manifest import Entry, Manifest, Piece, outline_of, refuse
from fpipe.checkpoint.together import together
from fpipe.core.leaves import Elsewhere, alike, has_data, is_blank, local_of, sample, shape_of
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

FILE_BYTES = 64 << 20  # bounds the host memory that a save needs, and lets the disk start early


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
    folder, process = Path(path), world.process if world else 0
    leaves, structure = flatten(tree)
    own = dict(zip(manifest.unique_paths(structure), leaves, strict=True))
    compare = bool(world and world.processes > 1)
    on_all = partial(together, world, f"Cannot save to {folder}")

    with ExitStack() as stack:
        _, offers = on_all("the leaves of a save", lambda: {p: _describe(p, x, compare) for p, x in own.items()})
        entries = _merge(offers)
        _, (name, *_) = on_all("the folder of a save", lambda: "" if process else folders.claim(folder, stack))
        _, written = on_all("the data of a save", lambda: _write(folder / name, own, entries, process))

        def commit() -> None:
            checksums = dict(ChainMap(*written))
            described = {path: _with_checksums(path, entry, checksums) for path, entry in entries.items()}
            folders.commit(folder, Manifest(name, described, outline_of(structure.unflatten(list(own)))))

        on_all("the manifest of a save", lambda: None if process else commit())


def _describe(path: str, leaf: Any, compare: bool) -> tuple[Any, dict[Box, Any]]:
    """What the leaf is, and for each box held here a sample, which is None for blank ones."""
    if not has_data(leaf):
        value = leaf.item() if isinstance(leaf, np.generic) else leaf
        if not isinstance(value, Elsewhere | int | float | str | None):
            raise Error(f"{path!r} is a {type(leaf).__name__}. A leaf must be a tensor, a number, a string or None.")
        return value, {}
    data = local_of(leaf)
    if data.is_meta or data.layout != torch.strided or data.is_quantized or data.dtype == torch.complex128:
        raise Error(f"{path!r} is a meta, sparse, quantized or complex128 tensor, which safetensors cannot hold.")
    marks = {box: None if is_blank(data) else sample(x) if compare else [] for box, x in blocks(path, leaf, data)}
    return Entry(shape_of(leaf), data.dtype), marks


def _merge(offers: list[dict[str, Any]]) -> dict[str, Any]:
    """The global leaves. A file's name begins with the process that writes it: of a box's holders, the least loaded."""
    entries, faults, loads = {}, [], [0] * len(offers)
    for path in dict.fromkeys(path for offer in offers for path in offer):
        if absent := [index for index, offer in enumerate(offers) if path not in offer]:
            faults.append(f"{path!r} is not in the tree of process {absent[0]}.")
            continue
        found = {index: offer[path] for index, offer in enumerate(offers) if not isinstance(offer[path][0], Elsewhere)}
        if len(kinds := {str(kind): kind for kind, _ in found.values()}) != 1:
            why = f"differs between processes: {' and '.join(kinds)}" if kinds else "is on no process"
            faults.append(f"{path!r} {why}.")
            continue
        (entries[path],) = (entry,) = kinds.values()
        if not isinstance(entry, Entry):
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
            pieces.append(Piece(box, f"{index}-{loads[index] // FILE_BYTES}.safetensors" if is_stored else None))
            loads[index] += box.size * entry.dtype.itemsize * is_stored
        entries[path] = entry._replace(pieces=tuple(pieces))
    refuse(faults, "Cannot save this tree. Each process must pass its part of one tree to `pipe.save`.")
    return entries


def _with_checksums(path: str, entry: Any, checksums: dict[str, str]) -> Any:
    if not isinstance(entry, Entry):
        return entry
    pieces = tuple(Piece(piece.box, piece.file, checksums.get(piece.name(path))) for piece in entry.pieces)
    return Entry(entry.shape, entry.dtype, pieces)


def _write(data: Path, own: dict[str, Any], entries: dict[str, Any], process: int) -> dict[str, str]:
    """Write this process's pieces durably, and return their checksums by name."""
    if not data.is_dir():
        raise Error("this process cannot see what process 0 wrote. All need one path on a shared file system.")
    grouped: dict[Path, dict[str, Tensor]] = {}
    for path, leaf in own.items():
        parts = dict(blocks(path, leaf, local_of(leaf))) if has_data(leaf) else {}
        for piece in entries[path].pieces if parts else ():
            if piece.file and piece.file.startswith(f"{process}-"):
                grouped.setdefault(data / piece.file, {})[piece.name(path)] = parts[piece.box]
    checksums: dict[str, str] = {}

    def written() -> Iterator[Path]:
        for file, tensors in grouped.items():
            checksums.update(files.write(file, tensors))
            yield file

    with ThreadPoolExecutor(4) as pool:  # the disk takes one file while the next is written
        list(pool.map(files.sync, written()))
    return checksums
