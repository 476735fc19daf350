"""First values for a model that no process holds whole, from safetensors files or an initialiser."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fpipe.checkpoint.hooks import through_hooks
from fpipe.checkpoint.manifest import refuse, unique_paths
from fpipe.checkpoint.names import Names
from fpipe.checkpoint.pretrained import index, misfits
from fpipe.checkpoint.sources import Source, Targets, copy_in_range
from fpipe.checkpoint.unused import broken_ties, stale_buffers
from fpipe.core import keys
from fpipe.core.leaves import has_data, local_of, shape_of
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

Initialiser = Callable[[str, Tensor], object]
Given = str | os.PathLike[str] | Initialiser
_WAY_OUT = "`rename` turns a name in the files into a path of the tree, and `ignore` lists names to leave out."


class Reader(Protocol):
    """Knows how the library of a module stores it."""

    def folders(self, places: Sequence[str | Path], alone: bool) -> list[Path]:
        """Where the files are. Strings may be names on a hub. An adapter that is `alone` brings its base model."""

    def convert(self, stored: Mapping[str, Source], root: str, key: int, fresh: bool) -> dict[str, Source]:
        """The tensors as the module under `root` has them. With `fresh`, new adapters too."""

    def progress(self, paths: Sequence[str]) -> Iterable[str]: ...


def template(shapes: Tree, stages: Sequence[Stage]) -> Tree:
    """`shapes`, with a meta tensor for each `torch.Size`, and the module's own values for its buffers."""
    names = Names.of(stages)

    def leaf_for(path: str, shape: Any) -> Any:
        leaf = torch.empty(shape, device="meta") if isinstance(shape, torch.Size) else shape
        own = names.saved.get(names.name(path))
        if own is None or not isinstance(leaf, Tensor) or not leaf.is_meta or own.shape != leaf.shape:
            return leaf
        if not isinstance(shape, Tensor) or shape.dtype == own.dtype:
            return own
        return leaf if own.is_meta else Source.of(own, f"The buffer {path!r}").read(path, leaf)

    leaves, structure = flatten(shapes)
    return structure.unflatten(list(map(leaf_for, _paths(shapes, stages), leaves)))


def _paths(tree: Tree, stages: Sequence[Stage]) -> list[str]:
    """Those of a module's parameters and state, given as a pair, are the module's names."""
    paths = unique_paths(flatten(tree)[1])
    is_pair = type(tree) is tuple and len(tree) == 2 and any(stage.origin for stage in stages)
    return [path.partition(".")[2] for path in paths] if is_pair else paths


def initialise(
    like: Tree,
    source: Given | Sequence[Given],
    key: int = 0,
    device: torch.device | None = None,
    rename: Callable[[str], str] | None = None,
    stages: Sequence[Stage] = (),
    ignore: str | Sequence[str] = (),
    shows_progress: bool = False,
) -> Tree:
    """New tensors for the leaves of `like` that this process holds.

    `source` is `fn(path, tensor)`, a safetensors file, a model's folder, or a list of these, in which the function
    serves the leaves that no file has. `rename` turns a name in a file into a path in the tree, and `ignore` has
    patterns for the names to leave out. For the stages of a module, `like` may be the pair of parameters and state.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    fns = [each for each in sources if callable(each)]
    places = [x if isinstance(x, str) else Path(x) for x in sources if isinstance(x, str | os.PathLike)]
    if len(fns) > 1 or len(fns) + len(places) != len(sources):
        raise Error("The source must be paths of safetensors files or folders, and at most one `fn(path, tensor)`.")
    try:
        key = operator.index(key)
    except TypeError:
        raise Error(f"`key` must be an integer, not {key!r}.") from None
    leaves, structure = flatten(like)
    paths, names = _paths(like, stages), Names.of(stages)
    tree = dict(zip(paths, leaves, strict=True))
    wanted = {path: leaf for path, leaf in tree.items() if has_data(leaf)}

    makers = dict.fromkeys(stage.origin.reader for stage in stages if stage.origin and places)
    readers: list[Reader] = [make() for make in makers if make]
    folders = readers[0].folders(places, len(sources) == 1) if readers else list(map(Path, places))
    stored = index(folders, rename or str, [ignore] if isinstance(ignore, str) else ignore)
    roots = sorted({names.prefix(path) for path in paths if names.name(path)})
    for reader, root in product(readers, roots):
        stored = reader.convert(stored, root, key, fresh=not fns)
    modules = dict.fromkeys(stage.origin.module for stage in stages if stage.origin)
    for module, root in product(modules, roots):
        stored = stored if module is None else through_hooks(module, root, stored)
    unused = {path: each for path, each in stored.items() if path not in tree}
    found = {names.first(path): each for path, each in unused.items()} | stored  # a tied tensor has several names
    heading = f"The weights in {', '.join(map(str, places))} do not fit this tree. {_WAY_OUT}"
    buffers = {name: x for name, x in names.unsaved.items() if not x.is_meta} | dict(names.saved)
    refuse([*stale_buffers(tree, unused, names, buffers), *misfits(tree, found, unused, names, bool(fns))], heading)

    def create(path: str, leaf: Any) -> Any:
        if path in found:
            return found[path].read(path, leaf, device)
        if names.name(path) in names.saved and not local_of(leaf).is_meta:
            return leaf  # the module has initialised it
        return drawn(fns[0], path, key, shape_of(leaf), local_of(leaf).dtype).read(path, leaf, device)

    order = readers[0].progress(list(wanted)) if readers and shows_progress else wanted
    tree |= {path: create(path, wanted[path]) for path in order}
    for path, other in broken_ties({path: tree[path] for path in wanted if path in found}, unused, names):
        fault = f"{path!r} is tied here, but the files have other values for {other!r}. Untie it, or leave one out."
        refuse([fault], heading)
    return structure.unflatten(list(tree.values()))


def drawn(fn: Initialiser, path: str, key: int, shape: tuple[int, ...], dtype: torch.dtype) -> Source:
    def fill(targets: Targets) -> None:
        parts = [part for _, part in targets if part.shape == shape and part.is_cpu and part.is_contiguous()]
        whole = _draw(fn, path, key, parts[0] if parts else torch.empty(shape, dtype=dtype, device="cpu"))
        if not parts:
            Source.of(whole, path).fill(targets)

    return Source(shape, dtype, path, fill)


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
        copy_in_range(result, tensor, f"The initialiser's result for {path!r}")
    elif result is not tensor and (result.shape, result.dtype) == (tensor.shape, tensor.dtype):
        tensor.copy_(result.clone())
