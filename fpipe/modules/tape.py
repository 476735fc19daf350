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

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from fpipe.core import jitted
from fpipe.core.packets import PLAIN
from fpipe.core.trees import flatten, tree_map
from fpipe.errors import Error
from fpipe.modules.copies import Copy
from fpipe.modules.values import Absent, Opaque, ReadAhead, describe, place, tensors_in, users_frame

Site = tuple[Any, ...]  # where a value is made, in terms that hold from one batch to the next
ANOTHER_EXAMPLE = "Give from_module an example batch that takes this path."
_UNTAPED = {  # a stand-in answers these as well as the tensor would
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__repr__, Tensor.__format__),
    torch._C._set_grad_enabled,
    torch.ops.prim.device.default,  # autograd asks a fake tensor for it
}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_transform_level = torch._C._functorch.maybe_current_level
_FREEZERS = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Route:
    """What the example showed about the calls."""

    count: int = 1  # of stages
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of a module's first call, second call...
    openers: Container[str] = ()  # modules whose calls begin stages
    units: Container[str] = ()
    needed_until: Mapping[Site, int] = field(default_factory=dict)


class _Leave(BaseException):
    """Unwinds the user's code at a cut, past any `except Exception`, and carries the activation."""


class Run(TorchFunctionMode):
    """One call of the `stages`, which are neighbours. `begin(stage, run)` is called as each but the first begins.

    `trainable` has the ids of the leaves that the user's module trains.
    """

    copy: Copy

    def __init__(
        self,
        route: Route,
        stages: range,
        x: Any,
        device: torch.device,
        trainable: Container[int],
        begin: Callable[[int, "Run"], None] = lambda *_: None,
    ) -> None:
        self.route, self.device, self.begin = route, device, begin
        self.trainable = trainable
        self.flags: dict[int, bool] = {}  # `requires_grad`, where the user's code has set it
        self.toggled: list[Tensor] = []  # leaves that require grad, and whose flag the user's code has set
        self.stage, self.last, self.recording = stages[0], stages[-1], stages.stop < route.count
        # `until` has, for each value, the last stage that may need it.
        tape: Any = json.loads(x["tape"]) if x else ([], [], jitted.under_jit())
        self.entries, self.until, self.traced = tape
        self.trees: list[Any] = list(x["trees"]) if x else []
        self.received: dict[int, Tensor] = x["values"] if x else {}
        self.histories = [(value, value.grad_fn) for value in self.received.values()]
        self.blanks: list[tuple[Tensor, Tensor]] = []
        self.position, self.idle, self.level = 0, False, _transform_level()
        self.pinned: list[Tensor] = []
        self.values: dict[int, Callable[[], Tensor | None]] = {}  # weak: only the user's code keeps a value alive
        self.numbers: dict[int, int] = {}
        self.sites: dict[Site, int] = {}
        self.counts: Counter[Any] = Counter()
        self.latest: Site = ()

    def __call__(self, loss_fn: Callable[[Any, Any], Any], copy: Copy, batch: Any) -> Any:
        """The activation for the next stage, or in the last stage what `loss_fn` returns."""
        self.copy = copy
        try:
            with jitted.marked(self.traced), self:  # every stage takes the first stage's path, jitted or not
                result = loss_fn(copy.of(copy.blueprint.root), tree_map(lambda leaf: leaf, batch))  # it may pop keys
            if self._replaying():
                raise self._diverged("a return")
            return self._activation(flatten(result)[0]) if self.recording else result  # a batch may skip stages
        except _Leave as leave:
            return leave.args[0]
        finally:
            self.idle = True  # from here on, only a checkpoint's recomputation calls the copy
            del self.copy, self.received, self.pinned
            while self.toggled:
                self.toggled.pop().requires_grad_()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.idle or func in _UNTAPED:
            return func(*args, **kwargs)
        if args and id(args[0]) in self.trainable and (func == _REQUIRES_GRAD or func in _FREEZERS):
            return self.flags.get(id(args[0]), True) if func == _REQUIRES_GRAD else self._set_trainable(*args, **kwargs)
        if _transform_level() != self.level:
            self._pin((args, kwargs))
            return func(*args, **kwargs)
        name = func.__name__
        if self._replaying():
            if name == self.entries[self.position][0] or _has_tensor((args, kwargs)):
                return self._replay(name, args, kwargs)
            if _has_tensor(result := func(*args, **kwargs)):  # else it is a switch, such as a profiler's
                raise self._diverged(repr(name))
            return result
        if not self.recording:
            return func(*args, **kwargs)
        mark = self._mark(args, kwargs)
        try:
            result = func(*args, **kwargs)
        except ReadAhead:
            if not torch.is_grad_enabled():  # perhaps within an autograd.Function, which cannot be cut
                raise
            raise _Leave(self._activation((args, kwargs))) from None
        if _has_tensor((result, args, kwargs)):
            frame = users_frame()
            line = self.latest, frame.f_code.co_filename, frame.f_lineno, name
            self.counts[line] += 1
            self._record(name, (line, self.counts[line]), mark, args, result)
        return result

    def call(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for the forward of each module in the route."""
        if self.idle or _transform_level() != self.level:
            return forward(*args, **kwargs)
        self.latest = site = name, self.counts[name]
        self.counts[name] += 1
        if on_top := _get_current_function_mode() is self:  # the code within a unit runs at full speed
            self.__exit__(None, None, None)
        self.idle = True
        try:
            replaying = self._replaying()
            while not replaying and self._belongs_later(*site):
                if self.stage == self.last:
                    raise _Leave(self._activation((args, kwargs)))
                self.stage += 1
                self.begin(self.stage, self)
            if name in self.route.units:
                if replaying:
                    return self._replay(name, args, kwargs)
                return self._run_unit(site, forward, args, kwargs) if self.recording else forward(*args, **kwargs)
        finally:
            self.idle = False
            if on_top:
                self.__enter__()  # type: ignore[no-untyped-call]
        return forward(*args, **kwargs)

    def _pin(self, arguments: Any) -> None:
        """The results of `vmap` and its kin cannot be taped. Every stage computes them, so their inputs travel."""
        for tensor in map(torch.func.debug_unwrap, tensors_in(arguments)):
            if (number := self._number(tensor)) is not None:
                self.until[number] = self.route.count
                self.pinned.append(tensor)

    def _set_trainable(self, leaf: Tensor, requires_grad: bool = True) -> Tensor:
        """`requires_grad_` on a parameter. Each stage does it to its own, for one call, so it is not on the tape."""
        self.flags[id(leaf)] = requires_grad
        self.toggled += [leaf] if leaf.requires_grad else []
        return leaf.requires_grad_(requires_grad and any(leaf is other for other in self.toggled))

    def _belongs_later(self, name: str, occurrence: int) -> bool:
        stages = self.route.stages[name]
        if name in self.route.openers:
            return stages[min(occurrence, len(stages) - 1)] > self.stage
        if name not in self.route.units and stages[min(occurrence, len(stages) - 1)] <= self.stage:
            return False  # a container that is called in a loop, and spans cuts
        return stages[-1] > self.stage and self.stage not in stages  # the module that opens its stage was skipped

    def _run_unit(self, site: Site, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, mark, changed = site[0], self._mark(args, kwargs), self.copy.watch(site[0], args, kwargs)
        result = forward(*args, **kwargs)
        if changed():
            raise Error(f"{name!r} changed an attribute or an argument, which later stages miss. {ANOTHER_EXAMPLE}")
        self._record(name, site, mark, args, result)
        return result

    def _mark(self, args: Any, kwargs: Any) -> int:
        return zlib.crc32(repr(describe((*args, *kwargs.values()), self._number)).encode())

    def _number(self, tensor: Tensor) -> int | None:
        number = self.numbers.get(id(tensor))
        return number if number in self.values and self.values[number]() is tensor else None

    def _record(self, name: str, site: Site, mark: int, args: Any, result: Any) -> None:
        """Append `[name, mark, tree, slots]`. A slot describes a leaf of the result that is not plain data."""
        leaves, structure = ([result], None) if isinstance(result, Tensor) else flatten(result)
        slots: list[Any] = []
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                slots += [] if isinstance(leaf, PLAIN) else [[index, "opaque"]]
            elif (number := self._number(leaf)) is None and args and leaf is args[0]:
                slots.append([index, "self"])  # a parameter or a part of the batch, which every stage has by itself
            else:
                if number is None:
                    number = self.numbers[id(leaf)] = len(self.until)
                    self.values[number] = weakref.ref(leaf)
                    self.until.append(0)
                self.sites[site, index] = number
                self.until[number] = max(
                    self.until[number], self.route.needed_until.get((site, index), self.route.count)
                )
                slots.append([index, "tensor", number, leaf.shape, str(leaf.dtype).removeprefix("torch."), leaf.is_cpu])
        self.entries.append([name, mark, len(self.trees) if structure else None, slots])
        self.position += 1
        if structure:
            self.trees.append(structure.unflatten([leaf if isinstance(leaf, PLAIN) else 0 for leaf in leaves]))

    def _replay(self, name: str, args: Any, kwargs: Any) -> Any:
        recorded, mark, tree, slots = self.entries[self.position]
        if recorded != name or mark != self._mark(args, kwargs):
            raise self._diverged(f"{name!r} with other arguments" if recorded == name else repr(name))
        self.position += 1
        leaves, structure = ([None], None) if tree is None else flatten(self.trees[tree])
        for index, kind, *details in slots:
            leaves[index] = (
                self._tensor(name, *details) if kind == "tensor" else args[0] if kind == "self" else Opaque()
            )
        return structure.unflatten(leaves) if structure else leaves[0]

    def _tensor(self, name: str, number: int, shape: list[int], dtype: str, on_cpu: bool) -> Tensor:
        if number in self.values and (known := self.values[number]()) is not None:
            return known
        if (value := self.received.get(number)) is None:
            why = f"a result of {name!r} from an earlier stage, which the example did not need. {ANOTHER_EXAMPLE}"
            value = Absent(why, shape, getattr(torch, dtype), "cpu" if on_cpu else self.device)
        elif on_cpu and not value.is_cpu:
            value = value.cpu()
        if value.requires_grad and not torch.is_grad_enabled():
            # This may be the forward of an autograd.Function, which would put its backward on the value a second time.
            self.blanks.append((torch.empty_like(value), value))
            value = self.blanks[-1][0]
        self.values[number], self.numbers[id(value)] = weakref.ref(value), number
        return value

    def _replaying(self) -> bool:
        """Whether the tape has more entries. At its end, the received values are made ready for use."""
        if self.position < len(self.entries):
            return True
        while self.histories:
            value, history = self.histories.pop()
            if value.grad_fn is not history:
                raise Error(f"An autograd.Function works in place before {place()}. Move it into a submodule.")
        while self.blanks:
            blank, value = self.blanks.pop()
            with torch.enable_grad(), torch.autograd._unsafe_preserve_version_counter(blank):
                blank.detach_().copy_(value)
        return False

    def held(self) -> dict[int, Tensor]:
        """The values that the user's code still holds."""
        alive = {number: value for number, ref in self.values.items() if (value := ref()) is not None}
        self.values = {number: self.values[number] for number in alive}
        return {number: value for number, value in alive.items() if not isinstance(value, Absent)}

    def _activation(self, arguments: Any) -> dict[str, Any]:
        """The tape, and each value that the user's code still holds, unless the example did not read it again."""
        wanted = {self._number(tensor) for tensor in tensors_in(arguments)}
        values = {n: value for n, value in self.held().items() if n in wanted or self.until[n] > self.last}
        return {"tape": json.dumps([self.entries, self.until, self.traced]), "trees": self.trees, "values": values}

    def _diverged(self, found: str) -> Error:
        return Error(
            f"{place()} does not repeat itself: stage {self.stage} met {found} where an earlier stage met "
            f"{self.entries[self.position][0]!r}. The code between the submodules runs in every stage, so it must not "
            "depend on a counter, a clock or a random generator of its own. Pass such values in the batch."
        )


def _has_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None
