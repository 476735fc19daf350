"""First values for a model that no process holds whole, from safetensors files or an initialiser."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.checkpoint import files
from fpipe.checkpoint.blocks import blocks, home, whole_box
from fpipe.checkpoint.manifest import unique_paths
from fpipe.checkpoint.names import Names
from fpipe.checkpoint.pretrained import find, index
from fpipe.core import keys
from fpipe.core.leaves import has_data, local_of, replacing, shape_of
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

Initialiser = Callable[[str, Tensor], object]
Source = str | os.PathLike[str] | Initialiser


def template(shapes: Tree, stages: Sequence[Stage]) -> Tree:
    """`shapes`, with a meta tensor for each `torch.Size`, and the module's own values for its buffers."""
    names = Names.of(stages)

    def leaf_for(path: str, shape: Any) -> Any:
        leaf = torch.empty(shape, device="meta") if isinstance(shape, torch.Size) else shape
        own = names.saved.get(names.name(path))
        if own is None or not isinstance(leaf, Tensor) or not leaf.is_meta or own.shape != leaf.shape:
            return leaf
        return own.to(leaf.dtype) if isinstance(shape, Tensor) else own

    leaves, structure = flatten(shapes)
    return structure.unflatten(list(map(leaf_for, _paths(shapes, stages), leaves)))


def _paths(tree: Tree, stages: Sequence[Stage]) -> list[str]:
    """Those of a module's parameters and state, given as a pair, are the module's names."""
    paths = unique_paths(flatten(tree)[1])
    is_pair = type(tree) is tuple and len(tree) == 2 and any(stage.origin for stage in stages)
    return [path.partition(".")[2] for path in paths] if is_pair else paths


def initialise(
    like: Tree,
    source: Source | Sequence[Source],
    key: int = 0,
    device: torch.device | None = None,
    rename: Callable[[str], str] | None = None,
    stages: Sequence[Stage] = (),
    ignore: str | Sequence[str] = (),
) -> Tree:
    """New tensors for the leaves of `like` that this process holds.

    `source` is `fn(path, tensor)`, a safetensors file, a model's folder, or a list of these, in which the function
    serves the leaves that no file has. `rename` turns a name in a file into a path in the tree, and `ignore` has
    patterns for the names to leave out. For the stages of a module, `like` may be the pair of parameters and state.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    fns = [each for each in sources if callable(each)]
    places = [Path(each) for each in sources if isinstance(each, str | os.PathLike)]
    if len(fns) > 1 or len(fns) + len(places) != len(sources):
        raise Error("The source must be paths of safetensors files or folders, and at most one `fn(path, tensor)`.")
    try:
        key = operator.index(key)
    except TypeError:
        raise Error(f"`key` must be an integer, not {key!r}.") from None
    leaves, structure = flatten(like)
    paths, names = _paths(like, stages), Names.of(stages)
    wanted = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if has_data(leaf)}
    available = index(places, rename or str, [ignore] if isinstance(ignore, str) else ignore)
    stored = find(available, wanted, paths, stages, has_initialiser=bool(fns))

    def create(path: str, leaf: Any) -> Any:
        old, box = local_of(leaf), whole_box(shape_of(leaf))
        if names.name(path) in names.saved and path not in stored and not old.is_meta:
            return leaf  # the module has initialised it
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
        if isinstance(result, Tensor | np.ndarray):
            _take(torch.as_tensor(result), tensor, path)
    if checked and tensor.max().isnan():
        raise Error(f"The initialiser left elements of {path!r} unset. It must fill the tensor or return a new one.")
    return tensor


def _take(result: Tensor, tensor: Tensor, path: str) -> None:
    """Give `tensor` the values that the initialiser returned, unless that is only a part of it that was filled."""
    if result.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr():
        if result.shape != tensor.shape:
            raise Error(f"The initialiser gave {path!r} the shape {(*result.shape,)}, not {(*tensor.shape,)}.")
        tensor.copy_(result)
    elif result is not tensor and (result.shape, result.dtype) == (tensor.shape, tensor.dtype):
        tensor.copy_(result.clone())
