"""The manifest: the one file that says what a checkpoint is. docs/checkpoints.md describes the format."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import optree
import torch

from fpipe.errors import Error
from fpipe.stages.trees import Structure, Tree, fields_of
from fpipe.storage.blocks import Box

NAME = "fpipe.json"
VERSION = 1
DATA_FOLDER = re.compile(r"fpipe-[0-9a-f]{16}")


class Piece(NamedTuple):
    """A box of a leaf, and the file that holds it. A box of zeros may have none."""

    box: Box
    file: str | None

    def name(self, path: str) -> str:
        """Its name in the file."""
        return f"{path}@{','.join(map(str, self.box.offset))}"


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[Piece, ...] = ()

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape}"


class Manifest(NamedTuple):
    """`leaves` has an `Entry` or a Python value for each dotted path; `outline` has the containers."""

    data: str
    leaves: dict[str, Any]
    outline: Any

    def to_json(self) -> str:
        leaves = {path: _encode(leaf) for path, leaf in self.leaves.items()}
        return json.dumps({"version": VERSION, "data": self.data, "leaves": leaves, "tree": self.outline})


def read(folder: Path) -> Manifest:
    file = folder / NAME
    try:
        found = json.loads(file.read_bytes())
        if found["version"] != VERSION:
            raise Error(f"{file} has format version {found['version']}, and this fpipe reads version {VERSION}.")
        if not DATA_FOLDER.fullmatch(found["data"]):
            raise ValueError(f"{found['data']!r} is not a data folder")
        return Manifest(found["data"], {path: _decode(leaf) for path, leaf in found["leaves"].items()}, found["tree"])
    except OSError as error:
        raise Error(f"There is no checkpoint at {folder}. Cannot read {NAME}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{file} is truncated or damaged: {error!r}.") from error


def _encode(leaf: Any) -> dict[str, Any]:
    if not isinstance(leaf, Entry):
        return {"value": leaf}
    pieces = [{"offset": box.offset, "shape": box.shape, "file": file} for box, file in leaf.pieces]
    return {"shape": leaf.shape, "dtype": str(leaf.dtype).removeprefix("torch."), "pieces": pieces}


def _decode(leaf: dict[str, Any]) -> Any:
    if "value" in leaf:
        return leaf["value"]
    pieces = tuple(Piece(Box(tuple(p["offset"]), tuple(p["shape"])), p["file"]) for p in leaf["pieces"])
    entry = Entry(tuple(leaf["shape"]), getattr(torch, leaf["dtype"]), pieces)
    if any(file is not None and Path(file).name != file for _, file in pieces):
        raise ValueError("a piece lies outside the data folder")
    return entry


def unique_paths(structure: Structure) -> list[str]:
    paths = structure.paths()
    refuse([f"Two leaves have the path {path!r}." for path, count in Counter(paths).items() if count > 1])
    return paths


def outline_of(paths: Tree) -> Any:
    """A tree of paths as JSON. Classes are left out, since rebuilding them would run code that a file names."""
    if isinstance(paths, str):
        return paths
    fields = paths._asdict() if optree.is_namedtuple(paths) else fields_of(paths)
    if fields is not None:
        return {"dict": [[key if isinstance(key, int) else str(key), outline_of(x)] for key, x in fields.items()]}
    children = optree.tree_flatten_one_level(paths).children
    return {"tuple" if isinstance(paths, tuple) else "list": [outline_of(child) for child in children]}


def paths_of(outline: Any) -> Tree:
    """The inverse of `outline_of`."""
    if isinstance(outline, str):
        return outline
    if "dict" in outline:
        return {key: paths_of(child) for key, child in outline["dict"]}
    return tuple(map(paths_of, outline["tuple"])) if "tuple" in outline else list(map(paths_of, outline["list"]))


def refuse(faults: Sequence[str], heading: str = "") -> None:
    """Raise the first faults together, if there are any."""
    if faults:
        rest = [f"There are {len(faults) - 8} more."] * (len(faults) > 8)
        raise Error("\n".join([heading, *faults[:8], *rest]).strip())
