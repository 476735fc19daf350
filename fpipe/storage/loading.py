"""Loading: each process reads the boxes that it needs from whichever pieces have them."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from fpipe.errors import Error, nearest
from fpipe.stages.trees import Elsewhere, Tree, flatten, tree_map
from fpipe.storage import files, manifest
from fpipe.storage.blocks import blank, blocks, has_data, held, home, is_blank, replacing, shape_of
from fpipe.storage.manifest import Entry, refuse


def load(path: str | os.PathLike[str], like: Tree = None, world: Any = None) -> Tree:
    """The checkpoint's values in the form of `like`, which is not changed; without `like`, the whole tree.

    `like` may leave out some of the checkpoint. Its meta tensors come back on the world's device.
    """
    device = world and world.device
    saved = manifest.read(Path(path))
    if like is None:
        like = tree_map(lambda name: _template(saved.leaves[name]), manifest.paths_of(saved.outline))
    leaves, structure = flatten(like)
    wanted = dict(zip(manifest.unique_paths(structure), leaves, strict=True))
    faults = [f"{name!r} is missing." for name in wanted if name not in saved.leaves]
    if faults:
        faults[0] += nearest(next(name for name in wanted if name not in saved.leaves), saved.leaves)
    for name, leaf in wanted.items():
        if name in saved.leaves and not isinstance(leaf, Elsewhere):
            asked = Entry(shape_of(leaf), held(leaf).dtype) if has_data(leaf) else leaf
            found = saved.leaves[name]
            if Entry in (type(asked), type(found)) and str(asked) != str(found):
                faults.append(f"{name!r} is {found} there, and {asked} here.")
    refuse(faults, f"The checkpoint at {path} does not fit this tree.")
    contents = functools.cache(lambda file: files.contents(Path(path, saved.data, file)))

    def restore(name: str, leaf: Any) -> Any:
        if not has_data(leaf):
            return leaf if isinstance(leaf, Elsewhere) else saved.leaves[name]
        entry, old = saved.leaves[name], held(leaf)
        if is_blank(old) and entry.pieces and not any(piece.file for piece in entry.pieces):
            return replacing(leaf, blank(old, home(old, device)))
        data = torch.empty_like(old, device=home(old, device))
        for box, part in blocks(name, leaf, data):
            pieces = [(piece, common) for piece in entry.pieces if (common := piece.box.overlap(box)).size]
            if sum(common.size for _, common in pieces) != box.size:
                raise Error(f"The manifest at {path} is damaged: the pieces of {name!r} do not make up the leaf.")
            for piece, common in pieces:
                if piece.file is None:
                    part[common.within(box)] = 0
                    continue
                stored = contents(piece.file).get(piece.name(name))
                if stored is None or (stored.shape, stored.dtype) != (piece.box.shape, entry.dtype):
                    raise Error(f"{Path(path, saved.data, piece.file)} lacks its part of {name!r}.")
                files.read(stored, piece.box, box, part)
        return replacing(leaf, data)

    return structure.unflatten([restore(name, leaf) for name, leaf in wanted.items()])


def _template(leaf: Any) -> Any:
    return torch.empty((), dtype=leaf.dtype, device="meta").expand(leaf.shape) if isinstance(leaf, Entry) else leaf
