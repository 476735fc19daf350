"""Finds the stored tensor for each leaf, and accounts for the tensors that are left over."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fpipe.checkpoint import files
from fpipe.checkpoint.blocks import Box, whole_box
from fpipe.checkpoint.files import Stored
from fpipe.checkpoint.manifest import refuse
from fpipe.checkpoint.names import Names, readers_of
from fpipe.core.leaves import local_of, shape_of
from fpipe.core.stage import Stage
from fpipe.errors import Error, nearest

_WAY_OUT = "`rename` turns a name in the files into a path of the tree, and `ignore` lists names to leave out."


def index(places: Sequence[Path], rename: Callable[[str], str], ignore: Sequence[str]) -> dict[str, Stored]:
    """The tensors in the files, by path. One that `rename` gives None for keeps its name, and must be accounted for."""
    found: dict[str, Stored] = {}
    for file in dict.fromkeys(file for place in places for file in _files_at(place)):
        for name, stored in files.contents(file).items():
            if any(fnmatchcase(name, pattern) for pattern in ignore):
                continue
            if (first := found.setdefault(path := rename(name) or name, stored)) is not stored:
                raise Error(
                    f"Both {first.name!r} in {first.file} and {name!r} in {file} give {path!r}. Pass only the files "
                    "that you mean, or list one name in `ignore`."
                )
    return found


def find(
    stored: Mapping[str, Stored],
    leaves: Mapping[str, Any],
    paths: Sequence[str],
    stages: Sequence[Stage],
    has_initialiser: bool,
) -> dict[str, Stored]:
    """The stored tensor for each of `leaves` that the files have. Raises if using them would lose or invent values.

    `leaves` are those that this process holds, and `paths` those of the whole tree.
    """
    names = Names.of(stages)
    copies: dict[str, list[str]] = {}  # for each path, the names under which the files have it
    for name in stored:
        copies.setdefault(names.first(name), []).append(name)
    found = {path: stored[copies[path][0]] for path in leaves if path in copies}
    missing = [path for path in leaves if path not in found]
    in_tree, roots = set(paths), set(map(names.prefix, paths))
    unused, state = {}, []
    for path in (path for path in copies if path not in in_tree):
        tensor, name = stored[copies[path][0]], names.name(path) if names.prefix(path) in roots else ""
        if name not in names.unsaved and not (name in names.saved and _holds(tensor, names.saved[name])):
            unused[path] = tensor
            state += [path] * (name in names.saved)

    faults = [*_unloaded_state(state, unused), *_misfits(found, leaves)]
    if missing and not has_initialiser:
        if all(names.name(path) in names.saved for path in missing):
            faults += ["To keep the module's own values of buffers, pass the source [files, initialiser]."]
        faults += [f"{missing[0]!r} is missing.{nearest(missing[0], stored)}"]
        faults += [f"{path!r} is missing." for path in missing[1:]]
    elif missing and unused:
        faults += [f"{missing[0]!r} is missing, and would be made up although the files have unused tensors."]
        faults += [f"{each.name!r} is unused." for each in unused.values()]
    faults += _lost_scales(found, leaves, unused)
    if not faults:  # comparing values reads the files, and needs the shapes to fit
        for path, others in _tied(found, copies, unused, stages).items():
            faults += [
                f"{path!r} is tied here, but the files have other values for {name!r}. Untie it, or leave one out."
                for name in others
                if not _same_values(found[path], stored[name], local_of(leaves[path]).dtype)
            ]
    folders = ", ".join(dict.fromkeys(str(each.file.parent) for each in stored.values()))
    refuse(faults, f"The weights{folders and f' in {folders}'} do not fit this tree. {_WAY_OUT}")
    return found


def _misfits(found: Mapping[str, Stored], leaves: Mapping[str, Any]) -> Iterator[str]:
    for path, stored in found.items():
        shape, dtype = shape_of(leaves[path]), local_of(leaves[path]).dtype
        same_kind = (stored.dtype.is_floating_point, stored.dtype.is_complex) == (
            dtype.is_floating_point,
            dtype.is_complex,
        )
        if stored.shape != shape or not same_kind:
            yield f"{path!r} is {stored.dtype} {stored.shape} in {stored.file}, and {dtype} {shape} here."


def _unloaded_state(state: Sequence[str], unused: Iterable[str]) -> Iterator[str]:
    """What `load_state_dict` would give a module, apart from the leaves of its parameter tree."""
    if state:
        yield (
            f"{state[0]!r} would keep the value that the module was built with. Load the buffers too: "
            "params, state = pipe.init((split.params, split.state), source)."
        )
    for name in unused:
        if name.rpartition(".")[2] == "_extra_state":
            yield f"{name!r} is not a leaf. Pass it to set_extra_state before from_module, and leave it out here."


def _lost_scales(found: Mapping[str, Stored], leaves: Mapping[str, Any], unused: Mapping[str, Stored]) -> Iterator[str]:
    """A quantized weight means nothing without its scale.

    Beside 8-bit floats, any unused tensor may be the scale. Beside others, one whose name extends theirs may, as
    "weight_scale" extends "weight", if it says so or if they are narrow or converted.
    """
    extensions = {name[:position]: name for name in unused for position, char in enumerate(name) if char in "._"}
    for path, stored in found.items():
        dtype = local_of(leaves[path]).dtype
        named = extensions.get(path, "")
        suspect = named if dtype != stored.dtype or dtype.itemsize == 1 or "scale" in named[len(path) :] else None
        if any(each.is_floating_point and each.itemsize == 1 for each in (stored.dtype, dtype)):
            suspect = suspect or next(iter(unused), None)
        if suspect:
            yield (
                f"{path!r} is stored as {stored.dtype}, and {suspect!r}, which may be its scale, is unused. "
                "Dequantize the files first."
            )


def _tied(
    found: Mapping[str, Stored], copies: Mapping[str, list[str]], unused: Mapping[str, Stored], stages: Sequence[Stage]
) -> dict[str, list[str]]:
    """For each leaf, the other stored tensors that it stands for.

    A module knows its other names. For stages written by hand, these are the unused tensors that have the shape of a
    leaf which several stages name.
    """
    tied, readers = {}, readers_of(stages)
    for path, stored in found.items():
        tied[path] = copies[path][1:]
        if readers(path) > 1:
            tied[path] += [copies[name][0] for name, other in unused.items() if other.shape == stored.shape]
    return tied


def _same_values(first: Stored, second: Stored, dtype: torch.dtype) -> bool:
    """Whether both would give a leaf of `dtype` the same bytes. They are read a few rows at a time."""
    if first.shape != second.shape:
        return False
    boxes = [whole := whole_box(first.shape)]
    if first.shape and whole.size:
        rows, *row = first.shape
        step = max(files.STAGING_BYTES // (math.prod(row) * dtype.itemsize), 1)
        boxes = [
            Box((position, *whole.offset[1:]), (min(step, rows - position), *row)) for position in range(0, rows, step)
        ]
    return all(torch.equal(_bytes(first, box, dtype), _bytes(second, box, dtype)) for box in boxes)


def _holds(stored: Stored, buffer: Tensor) -> bool:
    """Whether the buffer has the stored values already."""
    if buffer.is_meta or stored.shape != buffer.shape:
        return False
    found = _bytes(stored, whole_box(stored.shape), buffer.dtype)
    return torch.equal(found, buffer.cpu().flatten().contiguous().view(torch.uint8))


def _bytes(stored: Stored, box: Box, dtype: torch.dtype) -> Tensor:
    data = torch.empty(box.shape, dtype=dtype, device="cpu")
    if box.size:
        files.read(stored, whole_box(stored.shape), box, data)
    return data.view(-1).view(torch.uint8)


def _files_at(place: Path) -> list[Path]:
    """A folder's weights, in the order of preference that transformers has."""
    if place.is_dir():
        for pattern in (
            "model.safetensors",
            "model.safetensors.index.json",
            "*.safetensors.index.json",
            "*.safetensors",
        ):
            if found := sorted(place.glob(pattern)):
                return [file for each in found for file in _files_at(each)]
        raise Error(f"{place} has no safetensors files. A checkpoint from `save` is read with `load`.")
    if place.suffix != ".json":
        return [place]
    try:
        return [place.parent / name for name in json.loads(place.read_bytes())["weight_map"].values()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"Cannot read {place} as an index of safetensors files: {error!r}.") from error
