"""Saving: every process writes into a new data folder, and one rename of the manifest makes that the checkpoint."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fpipe.checkpoint import files, folders, manifest, values
from fpipe.checkpoint.base import Summaries
from fpipe.checkpoint.blocks import blocks
from fpipe.checkpoint.division import check_copies, divide, offer, sample_copies
from fpipe.checkpoint.manifest import Entry, Manifest, StoredBox, outline_of
from fpipe.checkpoint.together import together
from fpipe.core.internals import never_compiled
from fpipe.core.leaves import has_data, local_of
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error
from fpipe.worlds.world import TIMEOUT

Checksums = dict[str, str]  # by the pieces' names


@never_compiled
def save(path: str | os.PathLike[str], tree: Tree, world: Any = None) -> None:
    """Make `tree` the checkpoint in the folder `path`. Until that is complete, the previous one stays whole.

    Args:
        path: A folder, which is made if need be. Other files in it stay.
        tree: Tensors, numbers, strings and None, in any containers.
        world: With one, all its processes call this together, each with its part of the tree, as in `pipe.save`.

    >>> import tempfile, torch, fpipe as fp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fp.save(folder, {"w": torch.ones(2), "step": 7})
    ...     fp.load(folder)
    {'w': tensor([1., 1.]), 'step': 7}
    """
    with ExitStack() as claim:
        begin(path, tree, world, {}, claim).save()


class Draft(NamedTuple):
    """A save that the processes have agreed on. Its data folder is there, and empty."""

    world: Any
    process: int
    data: Path
    claim: ExitStack  # Closing it unlocks the folder, and removes the data that is not the checkpoint's.
    entries: dict[str, Any]
    structure: Structure
    parts: dict[str, dict[str, Tensor]]  # the files that this process writes, each with its tensors by name

    def save(self) -> None:
        with ThreadPoolExecutor(len(self.parts) + 1) as pool:  # so that no checksum waits behind a sync
            self.finish(partial(self.write, pool), self.commit, "Cannot save")

    def finish(self, write: Callable[[], Checksums], commit: Callable[[list[Checksums]], None], failure: str) -> None:
        on_all = partial(together, self.world, f"{failure} to {self.data.parent}")
        _, written = on_all("the data of a save", write)
        on_all("the manifest of a save", lambda: None if self.process else commit(written))

    def write(self, helpers: Executor) -> Checksums:
        """Write this process's pieces durably."""
        if not self.data.is_dir():
            raise Error("this process cannot see what process 0 wrote. All need one path on a shared file system.")
        checksums: Checksums = {}

        def written() -> Iterator[Path]:
            for file, tensors in self.parts.items():
                checksums.update(files.write(self.data / file, tensors, helpers))
                yield self.data / file

        list(helpers.map(files.sync, written()))
        return checksums

    def commit(self, written: list[Checksums]) -> None:
        checksums = dict(ChainMap(*written))
        described = {path: _with_checksums(path, entry, checksums) for path, entry in self.entries.items()}
        outline = outline_of(self.structure.unflatten(self.structure.paths()))
        folders.commit(self.data.parent, Manifest(self.data.name, described, outline))


def begin(
    path: str | os.PathLike[str], tree: Tree, world: Any, left_out: Mapping[int, Summaries], claim: ExitStack
) -> Draft:
    """Agree on who writes what, and claim the folder. `left_out` summarises the leaves not to store, by position."""
    folder, process = Path(path).absolute(), world.process if world else 0
    leaves, structure = flatten(tree)
    own = dict(zip(manifest.unique_paths(structure), leaves, strict=True))
    own |= dict.fromkeys(values.unstorable_settings(tree, own))
    on_all = partial(together, world, f"Cannot save to {folder}")
    _, offers = on_all("the leaves of a save", partial(offer, own, left_out))
    entries, copies = divide(offers)
    if copies:
        check_copies(copies, on_all("the copies in a save", partial(sample_copies, own, copies, process))[1])
    patience = 0.8 * (world.timeout if world else TIMEOUT)  # so that the others hear the cause before theirs passes
    _, (name, *_) = on_all("the folder of a save", lambda: "" if process else folders.claim(folder, claim, patience))
    return Draft(world, process, folder / name, claim, entries, structure, _own_parts(own, entries, process))


def _with_checksums(path: str, entry: Any, checksums: Checksums) -> Any:
    if not isinstance(entry, Entry):
        return entry
    pieces = tuple(StoredBox(piece.box, piece.file, checksums.get(piece.name(path))) for piece in entry.pieces)
    return entry._replace(pieces=pieces)


def _own_parts(own: dict[str, Any], entries: dict[str, Any], process: int) -> dict[str, dict[str, Tensor]]:
    grouped: dict[str, dict[str, Tensor]] = {}
    for path, leaf in own.items():
        parts = dict(blocks(path, leaf, local_of(leaf))) if has_data(leaf) else {}
        for piece in entries[path].pieces if parts else ():
            if piece.file and piece.file.startswith(f"{process}-"):
                grouped.setdefault(piece.file, {})[piece.name(path)] = parts[piece.box]
    return grouped
