"""Loading: the processes agree on one checkpoint, and each reads its boxes from whichever pieces have them."""

import functools
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fpipe.checkpoint import files, folders, manifest
from fpipe.checkpoint.blocks import Box, blocks, home
from fpipe.checkpoint.manifest import Manifest, Piece
from fpipe.checkpoint.matching import Match, match
from fpipe.checkpoint.together import exchange, together
from fpipe.core.leaves import Elsewhere, blank, has_data, is_blank, local_of, replacing
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error

ATTEMPTS = 100


def load(path: str | os.PathLike[str], like: Tree = None, world: Any = None, stages: Sequence[Stage] = ()) -> Tree:
    """The checkpoint's values in the form of `like`, which is not changed; without `like`, the whole tree.

    `like` may leave out some of the checkpoint, and an empty container in it gets what was saved there. Its meta
    tensors come back on the world's device. `stages` tell which leaves are a module's buffers.
    """
    folder = Path(path)
    for _ in range(ATTEMPTS):
        before = _manifest_bytes(folder)
        try:
            return _attempt(folder, like, world, stages)
        except Error as error:  # which all processes raise
            if not any(exchange(world, _manifest_bytes(folder) != before, "the end of a failed load")):
                raise
            fault = str(error)  # A save has replaced the checkpoint meanwhile, and may be the cause.
    raise Error(f"{fault}\nSaves replaced it during all {ATTEMPTS} attempts. Load a copy, or save less often.")


def _manifest_bytes(folder: Path) -> bytes | None:
    with suppress(OSError):
        return (folder / manifest.NAME).read_bytes()
    return None


def _attempt(folder: Path, like: Tree, world: Any, stages: Sequence[Stage]) -> Tree:
    saved: Manifest
    result: Tree = None

    def begin() -> tuple[str, Path]:
        nonlocal saved
        saved = manifest.read(folder)
        folders.keep(folder / saved.data, stack)
        return saved.identity, folder / saved.data

    def read() -> None:
        nonlocal result
        result = _read(folder, match(like, saved, stages), saved, world and world.device)

    with ExitStack() as stack:
        identities, places = zip(*together(world, "Cannot load", "the manifest of a load", begin), strict=True)
        for process, identity in enumerate(identities):
            if identity != identities[0]:
                raise Error(
                    f"The processes see different checkpoints: process 0 has {places[0]}, and process {process} has "
                    f"{places[process]}. All need one path on a shared file system, or copies of one checkpoint."
                )
        together(world, f"Cannot load {folder}", "the data of a load", read)
    return result


def _read(folder: Path, matched: Match, saved: Manifest, device: torch.device | None) -> Tree:
    structure, wanted, found, tied, kept = matched
    contents = functools.cache(lambda file: files.contents(folder / saved.data / file))

    def restore(path: str, leaf: Any) -> Any:
        if path not in found:  # a buffer that was not saved; without values here, its stage has them
            return None if has_data(leaf) and local_of(leaf).is_meta else leaf
        if not has_data(leaf):
            return leaf if isinstance(leaf, Elsewhere) else found[path]
        entry, old = found[path], local_of(leaf)
        if is_blank(old) and entry.pieces and not any(piece.file for piece in entry.pieces):
            return replacing(leaf, blank(old.shape, old.dtype, home(old, device)))
        data = torch.empty_like(old, device=home(old, device))
        targets: dict[Piece, list[tuple[Box, Tensor]]] = {}
        for box, part in blocks(path, leaf, data):
            pieces = [(piece, common) for piece in entry.pieces if (common := piece.box.overlap(box)).size]
            if sum(common.size for _, common in pieces) != box.size:
                raise Error(f"The manifest is damaged: the pieces of {path!r} do not make up the leaf.")
            for piece, common in pieces:
                if piece.file is None:
                    part[common.within(box)] = 0
                else:
                    targets.setdefault(piece, []).append((box, part))
        for piece, parts in targets.items():
            stored = contents(piece.file).get(piece.name(path))
            if stored is None or (stored.shape, stored.dtype) != (piece.box.shape, saved.leaves[path].dtype):
                raise Error(f"{folder / saved.data / str(piece.file)} lacks its part of {path!r}.")
            files.read_checked(stored, piece.box, parts, piece.checksums)
        return replacing(leaf, data)

    leaves = {path: restore(path, leaf) for path, leaf in wanted.items()}
    for other, path in tied.items():
        if found[other][:2] != found[path][:2] or not _same_bytes(restore(other, wanted[path]), leaves[path]):
            raise Error(
                f"{path!r} is tied here, but the checkpoint has other values for {other!r}. Untie it. To drop those "
                "values on purpose, use pipe.shard(fp.load(folder, like)) with a whole tree as `like`."
            )
    for path, own in kept.items():
        stored = restore(path, torch.empty(found[path].shape, dtype=found[path].dtype, device="cpu"))
        if not own.is_meta and not _same_bytes(stored.to(own), own):
            raise Error(
                f"The checkpoint has the buffer {path!r}, and `like` does not, so the stages would keep the module's "
                "values, which differ. Make `like` from split.params."
            )
    return structure.unflatten(list(leaves.values()))


def _same_bytes(a: Any, b: Any) -> bool:
    first, second = (local_of(leaf).detach().flatten().contiguous().view(torch.uint8) for leaf in (a, b))
    return torch.equal(first, second)
