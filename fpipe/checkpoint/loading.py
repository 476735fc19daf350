"""Loading: the processes agree on one checkpoint, and each reads its boxes from whichever pieces have them."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fpipe.checkpoint import files, folders, manifest, values
from fpipe.checkpoint.base import Summary, check_bases, summarise
from fpipe.checkpoint.blocks import Box, home
from fpipe.checkpoint.manifest import Entry, Manifest, StoredBox, refuse
from fpipe.checkpoint.matching import match
from fpipe.checkpoint.names import Names
from fpipe.checkpoint.sources import Source, Targets
from fpipe.checkpoint.together import exchange, together
from fpipe.checkpoint.unused import broken_ties, stale_buffers
from fpipe.core.internals import never_compiled
from fpipe.core.leaves import Elsewhere, blank, has_data, is_blank, local_of, replacing
from fpipe.core.stage import Stage, prefixes, suffixes
from fpipe.core.trees import Tree
from fpipe.errors import Error

ATTEMPTS = 100


@never_compiled
def load(path: str | os.PathLike[str], like: Tree = None, world: Any = None, stages: Sequence[Stage] = ()) -> Tree:
    """The checkpoint's values in the form of `like`, which is not changed; without `like`, the whole tree.

    Args:
        path: A folder that `save` or `pipe.save` wrote, under any layout.
        like: A tree whose leaves give shapes, dtypes, shards and devices. Meta tensors come back on the world's device,
            or the CPU. It may leave out some of the checkpoint, and an empty container in it gets what was saved there.
        world: With one, all its processes call this together, and get the same checkpoint, as in `pipe.load`.
        stages: They tell which leaves are tied, and which are a module's buffers.

    >>> import tempfile, fpipe as fp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fp.save(folder, {"w": torch.ones(2), "losses": [2.5, 1.5], "step": 7})
    ...     fp.load(folder, {"losses": [], "w": torch.empty(2, device="meta")})
    {'losses': [2.5, 1.5], 'w': tensor([1., 1.])}
    """
    folder = Path(path)
    for _ in range(ATTEMPTS):
        before = _manifest_bytes(folder)
        try:
            return _attempt(folder, like, world, Names.of(stages))
        except Error as error:  # which all processes raise
            if not any(exchange(world, _manifest_bytes(folder) != before, "the end of a failed load")):
                raise
            fault = str(error)  # A save has replaced the checkpoint meanwhile, and may be the cause.
    raise Error(f"{fault}\nSaves replaced it during all {ATTEMPTS} attempts. Load a copy, or save less often.")


def _manifest_bytes(folder: Path) -> bytes | None:
    with suppress(OSError):
        return (folder / manifest.NAME).read_bytes()
    return None


def _attempt(folder: Path, like: Tree, world: Any, names: Names) -> Tree:
    def begin() -> Manifest:
        saved = manifest.read(folder)
        folders.keep(folder / saved.data, stack)
        return saved

    with ExitStack() as stack:
        saved, seen = together(
            world, "Cannot load", "the manifest of a load", begin, lambda x: (x.identity, folder / x.data)
        )
        for process, (identity, place) in enumerate(seen):
            if identity != seen[0][0]:
                raise Error(
                    f"The processes see different checkpoints: process 0 has {seen[0][1]}, and process {process} has "
                    f"{place}. All need one path on a shared file system, or copies of one checkpoint."
                )
        read = partial(_read, folder / saved.data, saved, like, names, world and world.device)
        (tree, _), bases = together(world, f"Cannot load {folder}", "the data of a load", read, lambda x: x[1])
    check_bases(saved.leaves, bases)
    return tree


def _read(
    data: Path, saved: Manifest, like: Tree, names: Names, device: torch.device | None
) -> tuple[Tree, dict[str, Summary]]:
    """The tree, and a summary of each leaf that it takes from `like`, since the checkpoint has left that out."""
    structure, wanted, found = match(like, saved, names)
    settings = values.unstorable_settings(like, wanted)
    bases: dict[str, Summary] = {}
    contents = cache(lambda file: files.contents(data / file))

    def fill(path: str, targets: Targets) -> None:
        by_piece: dict[StoredBox, list[tuple[Box, Tensor]]] = {}
        for box, part in targets:
            pieces = [(piece, common) for piece in found[path].pieces if (common := piece.box.overlap(box)).size]
            if sum(common.size for _, common in pieces) != box.size:
                raise Error(f"The manifest is damaged: the pieces of {path!r} do not make up the leaf.")
            for piece, common in pieces:
                if piece.file is None:
                    part[common.within(box)] = 0
                else:
                    by_piece.setdefault(piece, []).append((box, part))
        for piece, parts in by_piece.items():
            stored = contents(piece.file).get(piece.name(path))
            if stored is None or (stored.shape, stored.dtype) != (piece.box.shape, saved.leaves[path].dtype):
                raise Error(f"{data / str(piece.file)} lacks its part of {path!r}.")
            files.read(stored, piece.box, piece.checksums, parts)

    def source(path: str) -> Source:
        return Source(found[path].shape, found[path].dtype, repr(path), partial(fill, path))

    def restore(path: str, leaf: Any) -> Any:
        if path not in found:  # a buffer that was not saved; without values here, its stage has them
            return None if has_data(leaf) and local_of(leaf).is_meta else leaf
        if not has_data(leaf):
            return leaf if isinstance(leaf, Elsewhere) or path in settings else values.restored(found[path], leaf)
        if found[path].samples is not None:
            bases[path] = summarise(path, leaf)
            return leaf
        if is_blank(old := local_of(leaf)) and found[path].pieces and found[path].is_blank:
            return replacing(leaf, blank(old.shape, old.dtype, home(old, device)))
        return source(path).read(path, leaf, device)

    loaded = {path: restore(path, leaf) for path, leaf in wanted.items()}
    tensors = (path for path, entry in found.items() if isinstance(entry, Entry) and not entry.is_blank)
    unused = {path: source(path) for path in tensors if path not in wanted}
    for path, other in broken_ties(loaded, unused, names, _left_out(wanted, unused, names)):
        raise Error(
            f"{path!r} is tied here, but the checkpoint has other values for {other!r}. Untie it. To drop those "
            "values on purpose, use pipe.shard(fp.load(folder, like)) with a whole tree as `like`."
        )
    own = {name: names.saved[name] for name in names.constant} | dict(names.unsaved)  # `like` may leave out state
    refuse(list(stale_buffers(wanted, unused, names, {name: x for name, x in own.items() if not x.is_meta})))
    return structure.unflatten(list(loaded.values())), bases


def _left_out(wanted: Collection[str], unused: Collection[str], names: Names) -> Callable[[str, str], bool]:
    """Tells whether `like` leaves out a saved tensor on purpose, given the root of the stages' tree and its path."""

    saved = {*wanted, *unused}

    @cache
    def asked() -> set[str]:
        return {prefix for path in wanted for prefix in prefixes(path)}

    @cache
    def is_second_tree(root: str, prefix: str) -> bool:
        """Such as an optimizer's slot or a moving average, all of whose names the stages' tree has too."""
        mirrors = all(root + path.removeprefix(prefix) in saved for path in unused if path.startswith(prefix))
        return mirrors and not any(path.startswith(prefix) for path in wanted if path.startswith(root))

    def left_out(root: str, path: str) -> bool:
        if parts := [part for part in prefixes(path.removeprefix(root)) if names.by_hand[part]]:
            return "" in parts or root + parts[0] not in asked()
        return any(root + name in saved and is_second_tree(root, path.removesuffix(name)) for name in suffixes(path))

    return left_out
