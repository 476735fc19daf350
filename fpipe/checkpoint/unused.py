"""Accounts for the stored tensors that no leaf takes. Some of them show that values would be lost."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fpipe.checkpoint.names import Names
from fpipe.checkpoint.sources import Source
from fpipe.core.leaves import has_data, local_of, shape_of


def broken_ties(
    loaded: Mapping[str, Any],
    unused: Mapping[str, Source],
    names: Names,
    left_out: Callable[[str, str], bool] = lambda root, path: False,
) -> Iterator[tuple[str, str]]:
    """Each tied leaf, with an unused tensor that it stands for but that has other values.

    A module knows the other names of its tensors. If stages written by hand name a leaf twice, it stands for every
    unused tensor of its shape and kind in its tree, unless `left_out` says that this is unused on purpose.
    """
    pairs = [(names.first(other), other) for other in unused]
    for path, leaf in loaded.items() if unused else ():
        if has_data(leaf) and (root := names.root_if_tied(path)) is not None:
            form = shape_of(leaf), local_of(leaf).is_floating_point()
            alike = (
                other for other, source in unused.items() if (source.shape, source.dtype.is_floating_point) == form
            )
            pairs += [(path, other) for other in alike if other.startswith(root) and not left_out(root, other)]
    for path, other in pairs:
        if has_data(loaded.get(path)):
            leaf, source = loaded[path], unused[other]
            if source.shape != shape_of(leaf) or not torch.equal(_bytes(source.read(path, leaf)), _bytes(leaf)):
                yield path, other


def stale_buffers(
    wanted: Mapping[str, Any], unused: Mapping[str, Source], names: Names, buffers: Mapping[str, Tensor]
) -> Iterator[str]:
    """A message for each of `buffers` that is stored beside all of a module's parameters, with other values."""
    counts = Counter(names.prefix(path) for path in wanted if names.name(path) in names.parameters)
    for path, source in unused.items():
        name = names.name(names.first(path))
        beside = counts[names.prefix(path)] == len(names.parameters) and names.first(path) not in wanted
        if name not in buffers or not beside or _holds(buffers[name], source):
            continue
        if name in names.unsaved:
            way_out = "It is not persistent: make it so, or set it before from_module, or leave it out."
        elif name in names.constant:
            way_out = "Make the tree from split.params."
        else:
            way_out = "Load the buffers too: params, state = pipe.init((split.params, split.state), source)."
        yield f"The buffer {path!r} would keep the value that the module was built with, not the stored one. {way_out}"


def _holds(buffer: Tensor, source: Source) -> bool:
    """Whether they are equal but for rounding, as a table is that was computed elsewhere, or stored in 16 bits."""
    if buffer.is_meta or source.shape != buffer.shape:
        return False
    floats = [torch.finfo(dtype) for dtype in (buffer.dtype, source.dtype) if dtype.is_floating_point]
    rtol = max((max(limits.eps, 1e-6) for limits in floats), default=0)
    atol = max((limits.tiny * limits.eps for limits in floats), default=0)
    wide = torch.complex128 if buffer.is_complex() else torch.float64
    return torch.allclose(buffer.to_dense().cpu().to(wide), source.whole().to(wide), rtol, atol, equal_nan=True)


def _bytes(leaf: Any) -> Tensor:
    return local_of(leaf).detach().flatten().contiguous().view(torch.uint8)
