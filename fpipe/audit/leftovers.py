"""Refuses a stage whose result depends on what another call has left in a captured list, dict or attribute.

To leave a value is no fault, as a log does. And the stage that reads it may run in another process, where it finds an
empty list. So all processes are told of the place, and each stage that can reach it runs once with NaN there.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.audit import captures
from fpipe.audit.captures import Captures, Change, Path
from fpipe.core.packets import PLAIN
from fpipe.core.trees import Structure, flatten
from fpipe.errors import Error

_MISSING = object()
_MOST = 1024  # each new one may make a step run again


class _Decoy(NamedTuple):
    """Stands for a tensor that was left."""

    shape: torch.Size
    dtype: torch.dtype
    device: str

    def made(self) -> Tensor:
        return torch.full(self.shape, math.nan if self.dtype.is_floating_point else 0, device=self.device).to(
            self.dtype
        )


class Leftover(NamedTuple):
    """A place where a stage leaves a new value in each call, and the form of that value."""

    stage: int
    path: Path  # of the holder
    key: Hashable
    structure: Structure
    leaves: list[Any]

    @staticmethod
    def of(stage: int, change: Change) -> "Leftover":
        leaves, structure = flatten(change.new)
        return Leftover(stage, change.holder.path, change.key, structure, list(map(_decoy, leaves)))

    @property
    def name(self) -> str:
        keys = [key for key in (*self.path, self.key) if isinstance(key, str) and not key.startswith(("_", "cell_"))]
        return ".".join(keys) or "a container"


class Leftovers:
    """Those of one pipeline that this process knows of."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        """`functions` has those of all the pipeline's stages."""
        self._functions = dict(enumerate(functions))
        self.known: dict[Path, Leftover] = {}  # by place
        self.news: list[bytes] = []  # what the other processes have yet to `learn`

    def add(self, stage: int, change: Change) -> None:
        """Note what a stage of this process has left."""
        if len(self.known) >= _MOST:
            return
        node, path, _ = change.holder
        leftover = self.known[change.place] = Leftover.of(stage, change)
        others = {id(fn): fn for number, fn in self._functions.items() if number != stage}
        if any(captures.find({0: fn}).reaches(node, change.key) for fn in others.values()):
            portable = leftover._replace(path=tuple(map(_portable, path)), key=_portable(change.key))
            with suppress(pickle.PickleError, AttributeError):  # a class that only this process has
                self.news.append(pickle.dumps((tuple(map(_portable, change.place)), portable)))

    def learn(self, news: Sequence[bytes]) -> None:
        self.known, self.news = dict(map(pickle.loads, news)) | self.known, [] if news else self.news

    def within(self, captured: Captures) -> list[tuple[Any, Leftover]]:
        """Those that some code can reach, with their holders."""
        found = [(captures.follow(self._functions, leftover.path), leftover) for leftover in self.known.values()]
        return [(node, leftover) for node, leftover in found if captured.reaches(node, leftover.key)]


def depends_on(leftovers: Iterable[Leftover]) -> Error:
    names = list({leftover.name: f"{leftover.name} by stage {leftover.stage}" for leftover in leftovers}.values())
    return Error(
        f"A stage's result depends on a value that another call left in what it captures: {', or '.join(names[:3])}. "
        "Other ranks would not see it, and microbatches would mix. Pass it on in the activation, or keep it as state."
    )


def plant(node: Any, leftover: Leftover) -> None:
    """Put a value of the leftover's form in its place, with NaN for its numbers."""
    value = leftover.structure.unflatten([leaf.made() if type(leaf) is _Decoy else leaf for leaf in leftover.leaves])
    key: Any = leftover.key
    if isinstance(node, list | deque) and (key is None or key >= len(node)):
        node.append(value)
    else:
        _assign(node, key, value)


@contextmanager
def restored(places: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """After this block, each holder has at its key what it had before. A list has all that it had."""
    with ExitStack() as stack:
        for node, key in places:
            if isinstance(node, list | deque):
                stack.callback(node.extend, list(node))
                stack.callback(node.clear)
            else:
                value = node.get(key, _MISSING) if isinstance(node, dict) else getattr(node, key, _MISSING)
                stack.callback(_assign, node, key, value)
        yield


def _assign(node: Any, key: Any, value: Any) -> None:
    is_container = isinstance(node, dict | list | deque)
    if value is _MISSING:
        with suppress(KeyError, AttributeError):
            node.__delitem__(key) if is_container else delattr(node, key)
    elif is_container:
        node[key] = value
    else:
        setattr(node, key, value)


def _decoy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Decoy(leaf.shape, leaf.dtype, leaf.device.type)
    return math.nan if type(leaf) is float else leaf if isinstance(leaf, PLAIN) else None


def _portable(key: Hashable) -> Hashable:
    return key if all(isinstance(part, PLAIN) for part in flatten(key)[0]) else repr(key)
