"""Finds the tensors in a model's safetensors files, and checks that they fit the tree."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fpipe.checkpoint import files
from fpipe.checkpoint.names import Names
from fpipe.checkpoint.sources import Source
from fpipe.core.leaves import Elsewhere, has_data, local_of, shape_of
from fpipe.errors import Error, nearest

_PATTERNS = "model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"


def index(places: Sequence[Path], rename: Callable[[str], str], ignore: Sequence[str]) -> dict[str, Source]:
    """The tensors in the files, by path. One that `rename` gives None for keeps its name, and must be accounted for."""
    found: dict[str, Source] = {}
    for file in dict.fromkeys(file for place in places for file in _files_at(place)):
        for name, stored in files.contents(file).items():
            if any(fnmatchcase(name, pattern) for pattern in ignore):
                continue
            if (path := rename(name) or name) in found:
                raise Error(
                    f"Both {found[path].place} and {stored.place} give {path!r}. Pass only the files that you mean, "
                    "or list one name in `ignore`."
                )
            found[path] = stored.source()
    return found


def misfits(
    tree: Mapping[str, Any], found: Mapping[str, Source], unused: Mapping[str, Source], names: Names, makes_up: bool
) -> Iterator[str]:
    """Each way in which the files would lose or invent values, as far as names and shapes tell.

    `tree` has the leaves by path. `makes_up` says that an initialiser serves those that were not `found`.
    """
    wanted, roots = {path: leaf for path, leaf in tree.items() if has_data(leaf)}, set(map(names.prefix, tree))
    for path, leaf in tree.items():
        if path in found and path not in wanted and not isinstance(leaf, Elsewhere):
            yield f"{found[path].place} is a tensor, and {path!r} is {leaf!r} here."
    unknown = [path for path in unused if not names.name(path) or names.prefix(path) not in roots]
    for path in unused:
        if path.rpartition(".")[2] == "_extra_state":
            yield f"{path!r} is not a leaf. Pass it to set_extra_state before from_module, and leave it out here."
    missing = [path for path in wanted if path not in found]
    if missing and not makes_up:
        if all(names.name(path) in names.saved for path in missing):
            yield "To keep the module's own values of buffers, pass the source [files, initialiser]."
        yield f"{missing[0]!r} is missing.{nearest(missing[0], [*found, *unused])}"
        yield from (f"{path!r} is missing." for path in missing[1:])
    elif missing and unknown:
        yield f"{missing[0]!r} is missing, and would be made up although the files have unused tensors."
        yield from (f"{path!r} is unused." for path in unknown)

    extensions = {name[:position]: name for name in unknown for position, char in enumerate(name) if char in "._"}
    for path, leaf in wanted.items():
        if (source := found.get(path)) is None:
            continue
        here, there = local_of(leaf).dtype, source.dtype
        same_kind = (here.is_floating_point, here.is_complex) == (there.is_floating_point, there.is_complex)
        if source.shape != shape_of(leaf) or not same_kind:
            yield f"{source.place} is {there} {source.shape}, and {path!r} is {here} {shape_of(leaf)} here."
        # A quantized weight means nothing without its scale. Beside 8-bit floats, any unused tensor may be that. Beside
        # others, one whose name extends theirs may, if it says "scale" or if they are narrow or converted.
        named = extensions.get(path, "")
        suspect = named if here != there or here.itemsize == 1 or "scale" in named[len(path) :] else None
        if any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in (here, there)):
            suspect = suspect or next(iter(unknown), None)
        if suspect:
            yield f"{path!r} is {there}, and {suspect!r}, which may be its scale, is unused. Dequantize it first."


def _files_at(place: Path) -> list[Path]:
    """A folder's weights, in the order of preference that transformers has."""
    if place.is_dir():
        for pattern in _PATTERNS:
            if found := sorted(filter(Path.exists, place.glob(pattern))):  # A link may lead nowhere.
                return [file for each in found for file in _files_at(each)]
        raise Error(f"{place} has no safetensors files. A checkpoint from `save` is read with `load`.")
    if place.suffix != ".json":
        return [place]
    try:
        return [place.parent / name for name in json.loads(place.read_bytes())["weight_map"].values()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"Cannot read {place} as an index of safetensors files: {error!r}.") from error
