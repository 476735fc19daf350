"""First values for a model that no process holds whole, from safetensors files or an initialiser."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fpipe.errors import Error, nearest
from fpipe.stages import keys
from fpipe.stages.stage import Stage
from fpipe.stages.trees import Tree, flatten
from fpipe.storage import files
from fpipe.storage.blocks import blocks, has_data, held, home, replacing, shape_of, whole_box
from fpipe.storage.manifest import refuse, unique_paths

Initialiser = Callable[[str, Tensor], object]
Source = str | os.PathLike[str] | Initialiser


def initialise(
    like: Tree,
    source: Source | Sequence[Source],
    key: int = 0,
    device: torch.device | None = None,
    rename: Callable[[str], str] | None = None,
    stages: Sequence[Stage] = (),
) -> Tree:
    """New tensors for the leaves of `like` that this process holds.

    `source` is `fn(path, tensor)`, a safetensors file, a model's folder, or a list of these, in which the function
    serves the leaves that no file has. `rename` turns a name in a file into a path in the tree.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    fns = [each for each in sources if callable(each)]
    places = [Path(each) for each in sources if isinstance(each, str | os.PathLike)]
    if len(fns) > 1 or len(fns) + len(places) != len(sources):
        raise Error("The source must be paths of safetensors files or folders, and at most one `fn(path, tensor)`.")
    stored = _index(places, rename or str)
    leaves, structure = flatten(like)
    paths = unique_paths(structure)
    wanted = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if has_data(leaf)}
    missing = [path for path in wanted if path not in stored]
    faults = []
    if missing and (not fns or (places and stored.keys().isdisjoint(paths))):
        faults = [f"{path!r} is missing." for path in missing]
        faults[0] += f"{nearest(missing[0], stored)} `rename` can turn the files' names into the tree's paths."
    for path, leaf in wanted.items():
        if found := stored.get(path):
            shape, dtype = shape_of(leaf), held(leaf).dtype
            if found.shape != shape or found.dtype.is_floating_point != dtype.is_floating_point:
                faults.append(f"{path!r} is {found.dtype} {found.shape} in {found.file}, and {dtype} {shape} here.")
    refuse(faults, f"The weights in {', '.join(map(str, places))} do not fit this tree.")

    def create(path: str, leaf: Any) -> Any:
        old, box = held(leaf), whole_box(shape_of(leaf))
        data = torch.empty_like(old, device=home(old, device))
        if path in stored:
            for target, part in blocks(path, leaf, data):
                files.read(stored[path], box, target, part)
        elif data.is_cpu and data.shape == box.shape and data.is_contiguous():
            _draw(fns[0], path, key, data)
        else:
            whole = _draw(fns[0], path, key, torch.empty(box.shape, dtype=old.dtype, device="cpu"))
            for target, part in blocks(path, leaf, data):
                part.copy_(whole[target.within(box)])
        return replacing(leaf, data)

    return structure.unflatten([create(path, x) if has_data(x) else x for path, x in zip(paths, leaves, strict=True)])


def _draw(fn: Initialiser, path: str, key: int, tensor: Tensor) -> Tensor:
    """Fill a whole leaf on the CPU from a stream of its own, so that no layout or device changes its values."""
    checked = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
    tensor.fill_(torch.nan if checked else 0)
    with keys.borrowed(tensor.device) as (generator,), torch.no_grad():
        generator.manual_seed(keys.derive("initialise", key, path))
        result = fn(path, tensor)
        if isinstance(result, Tensor) and not _same_memory(result, tensor):
            if result.shape != tensor.shape:
                raise Error(f"The initialiser gave {path!r} the shape {(*result.shape,)}, not {(*tensor.shape,)}.")
            tensor.copy_(result)
    if checked and tensor.max().isnan():
        raise Error(f"The initialiser left elements of {path!r} unset. It must fill the tensor or return a new one.")
    return tensor


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _index(places: Sequence[Path], rename: Callable[[str], str]) -> dict[str, files.Stored]:
    index: dict[str, files.Stored] = {}
    for file in dict.fromkeys(file for place in places for file in _files_at(place)):
        for name, stored in files.contents(file).items():
            if index.setdefault(path := rename(name), stored) is not stored:
                raise Error(f"Both {index[path].file} and {file} give {path!r}. Pass only the files that you mean.")
    return index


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
