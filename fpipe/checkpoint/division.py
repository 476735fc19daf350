"""Divides a save among the processes: each says what it holds, and all work out who writes what."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from fpipe.checkpoint.base import Summaries, summarised
from fpipe.checkpoint.blocks import Box, blocks
from fpipe.checkpoint.manifest import Entry, StoredBox, refuse
from fpipe.checkpoint.values import VALUES, plain
from fpipe.core.leaves import Elsewhere, alike, has_data, inner_tensors, is_blank, local_of, sample, shape_of
from fpipe.errors import Error

FILE_BYTES = 64 << 20  # bounds the host memory that a save needs, and lets the disk start early
_HEADING = "Cannot save this tree. Each process must pass its part of one tree to `pipe.save`."

Copies = dict[tuple[str, Box], tuple[int, ...]]  # by path and box: the processes that hold it, if they are several
Samples = dict[tuple[str, Box], list[Any]]


class _Fault(Exception):
    """Its arguments are what a message has before a leaf's path, and after it."""


class _Held(NamedTuple):
    """What a process holds of a tensor."""

    entry: Entry
    boxes: tuple[Box, ...]
    is_blank: bool


class Offer(NamedTuple):
    leaves: dict[str, Any]  # by path: a `_Held`, a Python value or `Elsewhere()`
    summaries: dict[str, Any]  # of the leaves that are left out


class _Holders(NamedTuple):
    box: Box
    processes: tuple[int, ...]
    nbytes: int  # 0 if it is blank


def offer(own: Mapping[str, Any], left_out: Mapping[int, Summaries]) -> Offer:
    """Leaves that are alike share one description, which travels once."""
    leaves: dict[str, Any] = {}
    summaries, distinct, elsewhere = {}, dict[_Held, _Held](), Elsewhere()
    for index, (path, leaf) in enumerate(own.items()):
        if has_data(leaf):
            held = _held(path, leaf, is_left_out=index in left_out)
            leaves[path] = distinct.setdefault(held, held)
            if index in left_out:
                summaries[path] = left_out[index](path, leaf)
        elif isinstance(value := plain(leaf), VALUES):
            leaves[path] = elsewhere if type(value) is Elsewhere else value
        else:
            raise Error(f"{path!r} is a {type(leaf).__name__}. A leaf must be a tensor, a number, a string or None.")
    return Offer(leaves, summaries)


def _held(path: str, leaf: Any, *, is_left_out: bool) -> _Held:
    data = local_of(leaf)
    if data.is_meta or data.layout != torch.strided or data.is_quantized or data.dtype == torch.complex128:
        raise Error(f"{path!r} is a meta, sparse, quantized or complex128 tensor, which safetensors cannot hold.")
    if is_left_out:
        return _Held(Entry(shape_of(leaf), data.dtype, samples=()), (), False)
    if inner_tensors(data):
        raise Error(f"{path!r} is a {type(data).__name__}, which safetensors cannot hold. Pass omit_frozen=True.")
    return _Held(Entry(shape_of(leaf), data.dtype), tuple(box for box, _ in blocks(path, leaf, data)), is_blank(data))


def divide(offers: Sequence[Offer]) -> tuple[dict[str, Any], Copies]:
    """The global leaves. A file's name begins with the process that writes it: of a box's holders, the least loaded."""
    entries: dict[str, Any] = {}
    copies, faults, loads, holders_of = {}, [], [0] * len(offers), cache(_holders)
    for path in dict.fromkeys(path for each in offers for path in each.leaves):
        row = tuple([each.leaves.get(path, ...) for each in offers])
        try:
            entry, boxes = holders_of(row) if _Held in map(type, row) else (_common(row), [])
        except _Fault as fault:
            faults.append(f"{fault.args[0]}{path!r} {fault.args[1]}")
            continue
        pieces = []
        for box, processes, nbytes in boxes:
            writer = min(processes, key=loads.__getitem__)
            pieces.append(StoredBox(box, f"{writer}-{loads[writer] // FILE_BYTES}.safetensors" if nbytes else None))
            loads[writer] += nbytes
            if nbytes and len(processes) > 1:
                copies[path, box] = processes
        if pieces:
            entry = Entry(entry.shape, entry.dtype, tuple(pieces))
        elif summaries := [each.summaries[path] for each in offers if path in each.summaries]:
            entry = summarised(entry, summaries)
        entries[path] = entry
    refuse(faults, _HEADING)
    return entries, copies


def _common(row: Sequence[Any]) -> Any:
    """The value or the entry that all of a leaf's holders have. `row` has each process's offer, or `...` for none."""
    if ... in row:
        raise _Fault("", f"is not in the tree of process {row.index(...)}. It may be fp.Elsewhere() there.")
    found = [x.entry if type(x) is _Held else x for x in row if type(x) is not Elsewhere]
    if len(kinds := dict.fromkeys(repr(x) if type(x) is str else str(x) for x in found)) != 1:
        raise _Fault("", f"differs between processes: {' and '.join(kinds)}." if kinds else "is on no process.")
    return found[0]


def _holders(row: Sequence[Any]) -> tuple[Entry, list[_Holders]]:
    entry, blank = _common(row), dict[Box, dict[int, bool]]()
    for process, held in enumerate(row):
        for box in held.boxes if type(held) is _Held else ():
            blank.setdefault(box, {})[process] = held.is_blank
    if entry.samples is None and sum(box.size for box in blank) != math.prod(entry.shape):
        raise _Fault("The parts of ", "do not make up the whole leaf.")
    boxes = []
    for box, flags in blank.items():
        if len(set(flags.values())) > 1:
            raise _Fault("The copies of ", f"differ between processes {list(flags)}.")
        boxes.append(_Holders(box, tuple(flags), 0 if any(flags.values()) else box.size * entry.dtype.itemsize))
    return entry, boxes


def sample_copies(own: Mapping[str, Any], copies: Copies, process: int) -> Samples:
    paths = dict.fromkeys(path for (path, _), processes in copies.items() if process in processes)
    parts = {(path, box): x for path in paths for box, x in blocks(path, own[path], local_of(own[path]))}
    return {place: sample(x) for place, x in parts.items() if place in copies}


def check_copies(copies: Copies, samples: Sequence[Samples]) -> None:
    faults = [
        f"The copies of {place[0]!r} differ between processes {[first, *others]}."
        for place, (first, *others) in copies.items()
        if not all(alike(samples[first][place], samples[other][place]) for other in others)
    ]
    refuse(faults, _HEADING)
