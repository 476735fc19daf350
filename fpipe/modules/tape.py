"""One stage's run of the user's code: replay what earlier stages did, compute, and leave at the next cut.

The tape has an entry for each call of a *unit*, a module that lies within one stage, and for each torch function that
the code between units calls. A replay computes nothing. It answers each call from the tape, with the real tensor if
this stage was sent it, and otherwise with one that has only a shape. So Python takes the same path in every stage,
whatever the shapes, the data and the random numbers.
"""

import json
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from fpipe.errors import Error
from fpipe.modules.copies import Copy
from fpipe.modules.values import PLAIN, Absent, Opaque, ReadAhead, describe, place, storage_of, tensors_in, users_frame
from fpipe.stages.trees import flatten, tree_map

Site = tuple[Any, ...]  # where a value is made, in terms that hold from one batch to the next
ANOTHER_EXAMPLE = "Give from_module an example batch that takes this path."
_UNTAPED = {  # a stand-in answers these as well as the tensor would
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__repr__, Tensor.__format__),
    torch._C._set_grad_enabled,
}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Route:
    """What the example showed about the calls."""

    count: int = 1  # of stages
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of a module's first call, second call...
    openers: Container[str] = ()  # modules whose calls begin stages
    units: Container[str] = ()
    needed_until: Mapping[Site, int] = field(default_factory=dict)


class _Leave(BaseException):
    """Unwinds the user's code at a cut, past any `except Exception`."""


class Run(TorchFunctionMode):
    """Stages `first` to `last`, once. `trainable` has the ids of the leaves that the user's module trains."""

    copy: Copy

    def __init__(self, route: Route, first: int, last: int, x: Any, device: torch.device, trainable: Container[int]):
        self.route, self.first, self.last, self.device, self.trainable = route, first, last, device, trainable
        self.recording = last < route.count - 1
        self.entries, self.aliased = json.loads(x["tape"]) if x else ([], [])
        self.trees: list[Any] = list(x["trees"]) if x else []
        self.received: dict[int, Tensor] = x["values"] if x else {}
        self.histories = [(value, value.grad_fn) for value in self.received.values()]
        self.versions = [(self.received[number], self.received[number]._version) for number in self.aliased]
        self.position, self.live, self.idle = 0, not x, False
        self.values: list[Callable[[], Tensor | None]] = []  # weak, so that only the user's code keeps a value alive
        self.numbers: dict[int, int] = {}
        self.sites: list[list[Site]] = []
        self.counts: Counter[Any] = Counter()
        self.blanks: list[tuple[Tensor, Tensor]] = []
        self.activation: Any = None

    def __call__(self, loss_fn: Callable[[Any, Any], Any], copy: Copy, batch: Any) -> Any:
        """The activation for the next stage, or in the last stage what `loss_fn` returns."""
        self.copy = copy
        try:
            with self:
                result = loss_fn(copy.of(copy.blueprint.root), tree_map(lambda leaf: leaf, batch))  # it may pop keys
            if self.position < len(self.entries):
                raise self._diverged("a return")
            self._go_live()
            if self.recording:  # this batch skipped the remaining stages
                self._leave(flatten(result)[0])
        except _Leave:
            result = self.activation
        finally:
            self.idle = True  # from here on, only a checkpoint's recomputation calls this copy
            del self.copy
            self.activation, self.received, self.histories = None, {}, []
        versions, self.versions = self.versions, []
        if any(value._version != version for value, version in versions):
            raise Error(f"Stage {self.first} changed a tensor in place, and a view of it also crosses the cut.")
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.idle or func in _UNTAPED:
            return func(*args, **kwargs)
        if func == _REQUIRES_GRAD and id(args[0]) in self.trainable:
            return True
        name = func.__name__
        if self.position < len(self.entries):
            if name != self.entries[self.position][0] and not any(True for _ in tensors_in((args, kwargs))):
                return func(*args, **kwargs)  # a switch, such as a profiler's; a tensor made here has no number
            return self._replay(name, None, args, kwargs)
        self._go_live()
        if not self.recording:
            return func(*args, **kwargs)
        mark = self._mark(args, kwargs)
        try:
            result = func(*args, **kwargs)
        except ReadAhead:
            if not torch.is_grad_enabled():  # perhaps within an autograd.Function, which cannot be cut
                raise
            self._leave((args, kwargs))
        if isinstance(result, Tensor) or any(True for _ in tensors_in((args, kwargs, result))):
            self._record(name, None, mark, args, result)
        return result

    def call(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for the forward of each module in the route."""
        if self.idle:
            return forward(*args, **kwargs)
        site = name, self.counts[name]
        self.counts[name] += 1
        on_top = _get_current_function_mode() is self
        if on_top:  # the code within a unit runs at full speed
            self.__exit__(None, None, None)
        self.idle = True
        try:
            if self.position == len(self.entries):
                self._go_live()
                if self._belongs_later(*site):
                    self._leave((args, kwargs))
            if name in self.route.units:
                if self.position < len(self.entries):
                    return self._replay(name, site, args, kwargs)
                return self._run_unit(site, forward, args, kwargs) if self.recording else forward(*args, **kwargs)
        finally:
            self.idle = self.activation is not None
            if on_top:
                self.__enter__()
        return forward(*args, **kwargs)

    def _belongs_later(self, name: str, occurrence: int) -> bool:
        stages = self.route.stages[name]
        if name in self.route.openers:
            return stages[min(occurrence, len(stages) - 1)] > self.last
        return stages[-1] > self.last and not any(self.first <= stage <= self.last for stage in stages)

    def _run_unit(self, site: Site, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, mark, changed = site[0], self._mark(args, kwargs), self.copy.watch(site[0], args, kwargs)
        result = forward(*args, **kwargs)
        if changed():
            raise Error(f"{name!r} changed an attribute or an argument, which later stages miss. {ANOTHER_EXAMPLE}")
        self._record(name, site, mark, args, result)
        return result

    def _mark(self, args: Any, kwargs: Any) -> int:
        return zlib.crc32(repr(describe((args, kwargs), self._number)).encode())

    def _number(self, tensor: Tensor) -> int | None:
        number = self.numbers.get(id(tensor))
        return number if number is not None and self.values[number]() is tensor else None

    def _site(self, name: str) -> Site:
        frame = users_frame()
        line = frame.f_code.co_filename, frame.f_lineno, name
        self.counts[line] += 1
        return line, self.counts[line]

    def _remember(self, tensor: Tensor, number: int, site: Site) -> None:
        if number == len(self.values):
            self.values.append(weakref.ref(tensor))
            self.sites.append([])
        self.values[number], self.numbers[id(tensor)] = weakref.ref(tensor), number
        self.sites[number].append(site)

    def _record(self, name: str, site: Site | None, mark: int, args: Any, result: Any) -> None:
        """Append `[name, mark, tree, slots]`. A slot describes a leaf of the result that is not plain data."""
        site = site or self._site(name)
        leaves, structure = ([result], None) if isinstance(result, (Tensor, *PLAIN)) else flatten(result)
        slots: list[Any] = []
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, PLAIN):
                continue
            leaves[at] = 0
            if not isinstance(leaf, Tensor):
                slots.append(
                    [at, "array", leaf.tolist(), leaf.dtype.str] if type(leaf) is np.ndarray else [at, "opaque"]
                )
            elif (number := self._number(leaf)) is None and args and leaf is args[0]:
                slots.append([at, "self"])  # a parameter or a part of the batch, which every stage has by itself
            else:
                number = len(self.values) if number is None else number
                self._remember(leaf, number, (site, at))
                slots.append([at, "tensor", number, leaf.shape, str(leaf.dtype).removeprefix("torch."), leaf.is_cpu])
        tree = None
        if structure or not (slots or result is None):
            tree = len(self.trees)
            self.trees.append(structure.unflatten(leaves) if structure else result)
        self.entries.append([name, mark, tree, slots])
        self.position += 1

    def _replay(self, name: str, site: Site | None, args: Any, kwargs: Any) -> Any:
        recorded, mark, tree, slots = self.entries[self.position]
        if recorded != name or mark != self._mark(args, kwargs):
            raise self._diverged(f"{name!r} with other arguments" if recorded == name else repr(name))
        self.position += 1
        site = site or (self._site(name) if self.recording else ())
        leaves, structure = ([None], None) if tree is None else flatten(self.trees[tree])
        for at, kind, *details in slots:
            if kind == "tensor":
                leaves[at] = self._tensor(name, *details)
                self._remember(leaves[at], details[0], (site, at))
            else:
                leaves[at] = args[0] if kind == "self" else np.array(*details) if kind == "array" else Opaque()
        return structure.unflatten(leaves) if structure else leaves[0]

    def _tensor(self, name: str, number: int, shape: list[int], dtype: str, on_cpu: bool) -> Tensor:
        if number < len(self.values) and (known := self.values[number]()) is not None:
            return known
        if (value := self.received.get(number)) is None:
            why = f"a result of {name!r} from an earlier stage, which the example did not need. {ANOTHER_EXAMPLE}"
            return Absent(why, shape, getattr(torch, dtype), "cpu" if on_cpu else self.device)
        if value.requires_grad and not torch.is_grad_enabled():
            # This may be the forward of an autograd.Function, which would put its backward on the value a second time.
            self.blanks.append((torch.empty_like(value), value))
            return self.blanks[-1][0]
        return value.cpu() if on_cpu else value

    def _go_live(self) -> None:
        if self.live:
            return
        self.live = True
        if any(value.grad_fn is not history for value, history in self.histories):
            raise Error(f"An autograd.Function changes a tensor in place before {place()}. Move it into a submodule.")
        while self.blanks:
            blank, value = self.blanks.pop()
            with torch.enable_grad():
                blank.detach_().copy_(value)

    def _leave(self, arguments: Any) -> None:
        """Send on each value that the user's code still holds, unless the example showed that it is not read again."""
        wanted = {self._number(tensor) for tensor in tensors_in(arguments)}
        until, values = self.route.needed_until, {}
        for number, (reference, sites) in enumerate(zip(self.values, self.sites, strict=True)):
            value = reference()
            if value is None or type(value) is Absent:
                continue
            if number in wanted or any(until.get(site, self.route.count) > self.last for site in sites):
                values[number] = value
        storages = {number: storage_of(value) for number, value in values.items()}
        sharers = Counter(map(id, storages.values()))
        aliased = [number for number in values if sharers[id(storages[number])] > 1 or number in self.aliased]
        self.activation = {"tape": json.dumps([self.entries, aliased]), "trees": self.trees, "values": values}
        self.idle = True
        raise _Leave

    def _diverged(self, found: str) -> Error:
        return Error(
            f"{place()} does not repeat itself: stage {self.first} met {found} where an earlier stage met "
            f"{self.entries[self.position][0]!r}. The code between the submodules runs in every stage, so it must not "
            "depend on a counter, a clock or a random generator of its own. Pass such values in the batch."
        )
