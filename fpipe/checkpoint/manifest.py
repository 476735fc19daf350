"""The manifest: the one file that says what a checkpoint is. docs/checkpoints.md describes the format."""

import json
import operator
import os
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fpipe.checkpoint.blocks import Box
from fpipe.core.trees import Structure, Tree, children_of, fields_of, flatten
from fpipe.errors import Error

NAME = "fpipe.json"
VERSIONS = 1, 2, 3
DATA_FOLDER = re.compile(r"fpipe-[0-9a-f]{16}")
Outline = Any  # a leaf's path, {"dict": [[key, outline], ...]}, {"list": [outline, ...]} or {"tuple": [outline, ...]}


class StoredBox(NamedTuple):
    """A box of a leaf, the file that holds it, and its checksums. Blank zeros have no file; format 1 no checksums."""

    box: Box
    file: str | None
    checksums: str | None = None

    def name(self, path: str) -> str:
        """Its name in the file."""
        return f"{path}@{','.join(map(str, self.box.offset))}"


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[StoredBox, ...] = ()
    samples: tuple[float, ...] | None = None  # in place of pieces, if the leaf was left out
    sums: tuple[float, ...] = ()  # beside the samples

    @property
    def is_blank(self) -> bool:
        return not any(piece.file for piece in self.pieces)

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape}"


class Manifest(NamedTuple):
    """`leaves` has an `Entry` or a Python value for each dotted path; `outline` has the containers.

    `identity`, which `read` gives, is equal for copies of a checkpoint.
    """

    data: str
    leaves: dict[str, Any]
    outline: Outline
    identity: str = ""
    version: int = 2

    def to_json(self) -> str:
        leaves = {path: _encode(leaf) for path, leaf in self.leaves.items()}
        version = 3 if any("samples" in leaf for leaf in leaves.values()) else 2  # the oldest that can hold the tree
        fields = {"version": version, "data": self.data, "leaves": leaves, "tree": self.outline}
        return json.dumps(fields | {"checksum": _checksum(fields)})


def _checksum(fields: dict[str, Any]) -> str:
    """Of the contents and not the text, which an editor may lay out anew.

    The data folder's name is left out, so that two saves of one tree are alike. A wrong name finds no data.
    """
    contents = json.dumps([fields["version"], fields["leaves"], fields["tree"]], sort_keys=True, check_circular=False)
    return f"{zlib.crc32(contents.encode()):08x}"


def read(folder: Path) -> Manifest:
    return _parsed(folder / NAME, _text_in(folder), with_leaves=True)


def data_folder(folder: Path) -> str:
    """The name of the checkpoint's data folder."""
    return _data_folder(folder / NAME, _text_in(folder))


@lru_cache(4)
def _data_folder(file: Path, text: bytes) -> str:
    """A save asks this when it ends, and the next one asks again while training waits."""
    return _parsed(file, text, with_leaves=False).data


def _text_in(folder: Path) -> bytes:
    try:
        return (folder / NAME).read_bytes()
    except OSError as error:
        raise Error(f"There is no checkpoint at {folder}. Cannot read {NAME}: {error.strerror}.") from error


def _parsed(file: Path, text: bytes, *, with_leaves: bool) -> Manifest:
    way_out = "Restore it from a copy, or use another folder."
    try:
        found = json.loads(text)
        if found["version"] not in VERSIONS:
            raise Error(
                f"{file} has format version {found['version']!r}, and this fpipe reads versions 1 to 3. "
                "Unless the file is damaged, it needs a newer fpipe."
            )
        if not DATA_FOLDER.fullmatch(found["data"]):
            raise ValueError(f"{found['data']!r} is not a data folder")
        first_format = found["version"] == 1 and "checksum" not in found  # so that a damaged version skips no check
        if not first_format and found["checksum"] != _checksum(found):
            raise Error(f"{file} is damaged or was edited: it does not match its checksum. {way_out}")
        leaves = {path: _decode(leaf) for path, leaf in found["leaves"].items()} if with_leaves else {}
        if first_format and set(flatten(paths_of(found["tree"]))[0]) != found["leaves"].keys():
            raise ValueError("the tree and the leaves have different paths")
        return Manifest(
            found["data"], leaves, found["tree"], found["data" if first_format else "checksum"], found["version"]
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{file} is truncated or damaged: {error!r}. {way_out}") from error


def _encode(leaf: Any) -> dict[str, Any]:
    if not isinstance(leaf, Entry):
        return {"value": leaf}
    pieces = [
        {"offset": box.offset, "shape": box.shape, "file": file, "checksums": checksums}
        for box, file, checksums in leaf.pieces
    ]
    fields = {"shape": leaf.shape, "dtype": str(leaf.dtype).removeprefix("torch."), "pieces": pieces}
    return fields if leaf.samples is None else fields | {"samples": leaf.samples, "sums": leaf.sums}


def _decode(leaf: dict[str, Any]) -> Any:
    if "value" in leaf:
        return leaf["value"]
    pieces = [
        StoredBox(Box(_ints(p["offset"]), _ints(p["shape"])), p["file"], p.get("checksums")) for p in leaf["pieces"]
    ]
    if any(piece.file is not None and os.path.basename(piece.file) != piece.file for piece in pieces):
        raise ValueError("a piece lies outside the data folder")
    samples = tuple(map(float, leaf["samples"])) if "samples" in leaf else None
    sums = tuple(map(float, leaf.get("sums", ())))
    return Entry(_ints(leaf["shape"]), getattr(torch, leaf["dtype"]), tuple(pieces), samples, sums)


def _ints(numbers: list[Any]) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))


def outline_of(node: Tree) -> Outline:
    """A tree of paths as JSON. Classes are left out, since rebuilding them would run code that a file names."""
    if isinstance(node, str):
        return node
    children = children_of(node) or {}
    if fields_of(node) is None and list(children) == list(range(len(children))):
        return {"tuple" if isinstance(node, tuple) else "list": [outline_of(child) for child in children.values()]}
    return {"dict": [[key if isinstance(key, int) else str(key), outline_of(x)] for key, x in children.items()]}


def paths_of(outline: Outline) -> Tree:
    """The tree, with each leaf's path as the leaf."""
    if isinstance(outline, str):
        return outline
    if "dict" in outline:
        return {key: paths_of(child) for key, child in outline["dict"]}
    return tuple(map(paths_of, outline["tuple"])) if "tuple" in outline else list(map(paths_of, outline["list"]))


def unique_paths(structure: Structure) -> list[str]:
    paths = structure.paths()
    refuse([f"Two leaves have the path {path!r}." for path, count in Counter(paths).items() if count > 1])
    return paths


def refuse(faults: Sequence[str], heading: str = "") -> None:
    """Raise the first faults together, if there are any."""
    if faults:
        rest = [f"There are {len(faults) - 8} more."] * (len(faults) > 8)
        raise Error("\n".join([heading, *faults[:8], *rest]).strip())
