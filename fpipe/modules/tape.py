"""One stage's run of the user's code: replay what earlier stages did, compute, and leave at the next cut.

The tape has an entry for each call of a *unit*, a module or a hook that lies within one stage, and for each torch
function that the code between units calls. A replay computes nothing. It answers each call from the tape, with the real
tensor if this stage was sent it, and otherwise with one that has only a shape. So Python takes the same path in every
stage, whatever the shapes, the data and the random numbers.

Equal entries are stored once, so each further layer of a kind adds one character to the tape.
"""

import marshal
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpipe.core import internals, jitted
from fpipe.core.packets import PLAIN
from fpipe.core.trees import Tree, flatten, fresh
from fpipe.errors import Error
from fpipe.modules.calls import ADDED, FORWARD
from fpipe.modules.copies import Copy
from fpipe.modules.values import ANOTHER_EXAMPLE, Absent, ReadAhead, Unusable, describe, place, tensors_in, users_frame
from fpipe.modules.variables import Variable, undone, watch

LossFn = Callable[[Any, Any], Any]
Key = tuple[int, int]  # of a value: the position of the call that returned it, and its index among that call's leaves
Site = tuple[Any, ...]  # where a value is made, in terms that hold from one batch to the next
_OPAQUE = "an object from an earlier stage that is not a tensor or plain data. Use it in the submodule that made it."
_UNTAPED = {  # a stand-in answers these as well as the tensor would
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__repr__, Tensor.__format__),
    internals.set_grad_enabled,
    torch.ops.prim.device.default,  # autograd asks a fake tensor for it
}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_FREEZERS = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Route:
    """What the example showed about the calls."""

    count: int = 1  # of stages
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of a module's first call, second call...
    openers: Container[str] = ()  # modules whose calls begin stages
    units: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # each one's name as in "layers.*", and rank
    pieces: Mapping[tuple[str, str], bool] = field(default_factory=dict)  # whether each is a unit. A new hook is one.
    ends: Mapping[Site, int] = field(default_factory=dict)  # the stage in which each call that is no unit ends
    hooked: Container[str] = ()  # modules in which the call has registered hooks
    needed_until: Mapping[Site, int] = field(default_factory=dict)
    shared: Sequence[Variable] = ()  # each call sets these for its later code, and no unit of the example does
    is_fitted: bool = False  # until then, it is not known which of them the units set


class _Leave(BaseException):
    """Unwinds the user's code at a cut, past any `except Exception`, and carries the activation."""


class Run(TorchFunctionMode):
    """One call of the `stages`, which are neighbours."""

    def __init__(
        self, route: Route, stages: range, x: Tree, device: torch.device, logs: Sequence[Variable] = ()
    ) -> None:
        self.route, self.stages, self.device, self.logs = route, stages, device, logs
        self.stage, self.recording = stages[0], stages.stop < route.count
        # `order` has a character for each call, the number of its entry; `until` the last stage that may need a value.
        tape: Any = marshal.loads(x["tape"]) if x else ([], "", {}, jitted.under_jit())
        self.entries, self.order, self.until, self.traced = tape
        self.trees: list[Tree] = list(x["trees"]) if x else []  # the results that are no lone tensors, without tensors
        self.received: dict[Key, Tensor] = x["values"] if x else {}
        self.histories = [(value, value.grad_fn) for value in self.received.values()]
        self.blanks: list[tuple[Tensor, Tensor]] = []
        self.position, self.idle, self.level = 0, False, internals.transform_level()
        self.rank = 0  # of the latest unit
        self.numbers = {entry: number for number, entry in enumerate(self.entries)}  # and of this run's trees
        self.checked: set[int] = set()  # the entries that have been replayed with the right arguments
        self.values: dict[Key, Callable[[], Tensor | None]] = {}  # weak: only the user's code keeps a value alive
        self.keys: dict[int, Key] = {}  # by id
        self.pinned: list[Tensor] = []
        self.sites: dict[Site, Key] = {}
        self.set_by_units: set[Variable] = set()  # of the route's `shared`
        self.counts: dict[Any, int] = defaultdict(int)
        self.latest: Site = ()
        self.flags: dict[int, bool] = {}  # `requires_grad`, where the user's code has set it
        self.toggled: list[Tensor] = []  # leaves that require grad, and whose flag the user's code has set

    def __call__(self, loss_fn: LossFn, copy: Copy, batch: Tree, begin: Callable[[int], object]) -> Tree:
        """The activation for the next stage, or what `loss_fn` returns. `begin(i)` is called as `stages[i]` begins."""
        self.copy, self.begin, copy.first_hook = copy, begin, internals.hooks_registered()
        if self.route.stages:
            copy.handler = self.call
        begin(0)
        was_hooked = internals.saved_tensors_are_hooked()
        root, batch = copy.of(copy.blueprint.root), fresh(batch)  # every stage replays what loss_fn does to the batch
        try:
            with jitted.marked(self.traced), self:  # every stage takes the first stage's path, jitted or not
                result = loss_fn(root, batch)
            if self._replaying():
                raise self._diverged("a return")
            return self._activation(flatten(result)[0]) if self.recording else result  # a batch may skip stages
        except _Leave as leave:
            while internals.saved_tensors_are_hooked() and not was_hooked:  # as a hook after the cut would do
                torch.autograd.graph.save_on_cpu().__exit__()
            return leave.args[0]
        finally:
            self.idle = True  # from here on, only a checkpoint's recomputation calls the copy
            del self.copy, self.begin, self.received, self.pinned
            while self.toggled:
                self.toggled.pop().requires_grad_()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.idle or func in _UNTAPED:
            return func(*args, **kwargs)
        if args and id(args[0]) in self.copy.trainable and (func == _REQUIRES_GRAD or func in _FREEZERS):
            return self.flags.get(id(args[0]), True) if func == _REQUIRES_GRAD else self._set_trainable(*args, **kwargs)
        if internals.transform_level() != self.level:
            self._pin((args, kwargs))
            return func(*args, **kwargs)
        name = func.__name__
        if self._replaying():
            if name == self._expected() or _has_tensor((args, kwargs)):
                return self._replay(name, 0, args, kwargs)
            if _has_tensor(result := func(*args, **kwargs)):  # else it is a switch, such as a profiler's
                raise self._diverged(repr(name))
            return result
        if not self.recording:
            return func(*args, **kwargs)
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
            self._record(name, 0, (line, self.counts[line]), args, kwargs, result)
        return result

    def call(self, name: str, piece: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handles the calls of the modules in the route, and their pieces."""
        if self.idle or internals.transform_level() != self.level:
            return fn(*args, **kwargs)
        if piece:
            unit = (piece, self.rank) if self.route.pieces.get((name, piece), piece not in (FORWARD, ADDED)) else None
            site: Site = (name, piece), self.counts[name, piece]
        else:
            unit = self.route.units.get(name)
            self.latest = site = name, self.counts[name]
        self.counts[site[0]] += 1
        self.idle, left = True, False
        try:
            if not (replaying := self._replaying()):
                left = internals.leave_function_mode(self)  # the code within a unit runs at full speed
                if not piece:
                    self._advance(site, args, kwargs)
            if unit:
                pattern, rank = unit
                step, self.rank = rank - self.rank, rank
                if replaying:
                    return self._replay(pattern, step, args, kwargs)
                if not self.recording:
                    return fn(*args, **kwargs)
                result = self._unit(name, piece, fn, args, kwargs)
                self._record(pattern, step, site, args, kwargs, result)
                return result
        finally:
            self.idle = False
            if left:
                self.__enter__()  # type: ignore[no-untyped-call]
        if self.logs and self.route.ends.get(site, self.stage) < self.stages[0]:
            with undone(self.logs):  # It runs again for what it leaves. An earlier stage has logged it.
                return fn(*args, **kwargs)
        return fn(*args, **kwargs)

    def _unit(self, name: str, piece: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a unit. Later stages will skip it, so its result must be all that it leaves them."""
        if name not in self.route.hooked and self.copy.has_added_hooks(name, piece):
            raise Error(f"The call registered a hook in {name!r}, and the example did not. {ANOTHER_EXAMPLE}")
        changed = self.copy.watch(name, args, kwargs)
        changed_outside = watch(self.route.shared) if self.route.shared else None
        result = fn(*args, **kwargs)
        if changed():
            raise Error(f"{name!r} changed an attribute or an argument, which later stages miss. {ANOTHER_EXAMPLE}")
        for variable in changed_outside() if changed_outside else ():
            if self.route.is_fitted:
                what = variable._replace(key=variable.place[1]).name  # of a table, it may be another entry
                raise Error(f"{name!r} changed {what!r}, which later stages miss. {ANOTHER_EXAMPLE}")
            self.set_by_units.add(variable)
        return result

    def _advance(self, site: Site, args: Any, kwargs: Any) -> None:
        """Go on to the stage that this call belongs to."""
        while self._belongs_later(*site):
            if self.stage == self.stages[-1]:
                raise _Leave(self._activation((args, kwargs)))
            self.stage += 1
            self.begin(self.stage - self.stages[0])

    def _belongs_later(self, name: str, occurrence: int) -> bool:
        stages = self.route.stages[name]
        is_later = stages[min(occurrence, len(stages) - 1)] > self.stage
        if name in self.route.openers or not (is_later or name in self.route.units):
            return is_later  # the second case is a container that is called in a loop, and spans cuts
        return stages[-1] > self.stage and self.stage not in stages  # the module that opens its stage was skipped

    def _pin(self, arguments: Any) -> None:
        """The results of `vmap` and its kin cannot be taped. Every stage computes them, so their inputs travel."""
        for tensor in map(torch.func.debug_unwrap, tensors_in(arguments)):
            if key := self._key(tensor):
                self.until[key] = self.route.count
                self.pinned.append(tensor)

    def _set_trainable(self, leaf: Tensor, requires_grad: bool = True) -> Tensor:
        """`requires_grad_` on a parameter. Each stage does it to its own, for one call, so it is not on the tape."""
        self.flags[id(leaf)] = requires_grad
        self.toggled += [leaf] if leaf.requires_grad else []
        return leaf.requires_grad_(requires_grad and any(leaf is other for other in self.toggled))

    def _key(self, tensor: Tensor) -> Key | None:
        key = self.keys.get(id(tensor))
        return key if key in self.values and self.values[key]() is tensor else None

    def _keep(self, key: Key, tensor: Tensor) -> Key:
        self.values[key], self.keys[id(tensor)] = weakref.ref(tensor), key
        return key

    def _record(self, name: str, step: int, site: Site, args: Any, kwargs: Any, result: Any) -> None:
        """`step` tells which unit this is, from the one before. `kinds` has the leaves that are not plain data."""
        leaves, structure = ([result], None) if isinstance(result, Tensor) else flatten(result)
        arguments = list(map(id, tensors_in((*args, kwargs))))
        kinds: list[Any] = []
        for index, leaf in enumerate(leaves):
            key = None
            if not isinstance(leaf, Tensor):
                kinds += [] if isinstance(leaf, PLAIN) else [(index, None)]
            elif id(leaf) in arguments:
                kinds.append((index, arguments.index(id(leaf))))
                key = self._key(leaf)  # a parameter or a part of the batch has none: every stage has it by itself
            else:
                kinds.append((index, (tuple(leaf.shape), str(leaf.dtype).removeprefix("torch."), leaf.is_cpu)))
                key = self._keep((self.position, index), leaf)
            if key:
                self.sites[site, index] = key
                needed = self.route.needed_until.get((site, index), self.route.count)
                self.until[key] = max(self.until.get(key, 0), needed)
        tree = None
        if structure:
            plain = [leaf if isinstance(leaf, PLAIN) else 0 for leaf in leaves]
            is_bare = all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves)
            tree = self._number(self.trees, structure.unflatten(plain), (structure, *plain) if is_bare else object())
        entry = name, step, _mark(args, kwargs), tree, tuple(kinds)
        self.order += chr(self._number(self.entries, entry, entry))
        self.position += 1

    def _number(self, table: list[Any], item: Any, identity: Any) -> int:
        """The place of `item` in `table`, to which it is added if it is new."""
        if (number := self.numbers.setdefault(identity, len(table))) == len(table):
            table.append(item)
        return number

    def _replay(self, name: str, step: int, args: Any, kwargs: Any) -> Any:
        recorded, recorded_step, mark, tree, kinds = self.entries[number := ord(self.order[self.position])]
        if recorded != name or recorded_step != step:
            raise self._diverged(repr(name) if recorded != name else f"another of {name!r}")
        if number not in self.checked and mark != _mark(args, kwargs):
            raise self._diverged(f"{name!r} with other arguments")
        self.checked.add(number)
        leaves, structure = ([None], None) if tree is None else flatten(self.trees[tree])
        for index, kind in kinds:
            if type(kind) is tuple:
                leaves[index] = self._tensor((self.position, index), name, *kind)
            else:
                leaves[index] = Unusable(_OPAQUE) if kind is None else list(tensors_in((args, kwargs)))[kind]
        self.position += 1
        return structure.unflatten(leaves) if structure else leaves[0]

    def _tensor(self, key: Key, name: str, shape: tuple[int, ...], dtype: str, on_cpu: bool) -> Tensor:
        if (value := self.received.get(key)) is None:
            why = f"a result of {name!r} from an earlier stage, which the example did not need. {ANOTHER_EXAMPLE}"
            return Absent(why, shape, getattr(torch, dtype), "cpu" if on_cpu else self.device)
        if on_cpu and not value.is_cpu:
            value = value.cpu()
        if value.requires_grad and not torch.is_grad_enabled():
            # This may be the forward of an autograd.Function, which would put its backward on the value a second time.
            blank = torch.empty_like(value)
            if value.numel():  # torch 2.11's checkpoint keeps its inputs in the history of an empty tensor.
                self.blanks.append((blank, value))
            value = blank
        self._keep(key, value)
        return value

    def _replaying(self) -> bool:
        """Whether the tape has more entries. At its end, the received values are made ready for use."""
        if self.position < len(self.order):
            return True
        while self.histories:
            value, history = self.histories.pop()
            if value.grad_fn is not history:
                raise Error(f"An autograd.Function works in place before {place()}. Move it into a submodule.")
        while self.blanks:
            blank, value = self.blanks.pop()
            with torch.enable_grad(), internals.keeping_version(blank):
                blank.detach_().copy_(value)
        return False

    def held(self) -> dict[Key, Tensor]:
        """The values that the user's code still holds."""
        alive = {key: value for key, ref in self.values.items() if (value := ref()) is not None}
        self.values = {key: self.values[key] for key in alive}
        return {key: value for key, value in alive.items() if not isinstance(value, Absent)}

    def _activation(self, arguments: Any) -> dict[str, Any]:
        """The tape, and each value that the user's code still holds, unless the example did not read it again."""
        wanted = set(map(id, tensors_in(arguments)))
        values = {key: x for key, x in self.held().items() if id(x) in wanted or self.until[key] > self.stages[-1]}
        tape = self.entries, self.order, {key: self.until[key] for key in values}, self.traced
        # In version 2, equal values give equal bytes, which `jit` compares.
        return {"tape": marshal.dumps(tape, 2), "trees": self.trees, "values": values}

    def _expected(self) -> str:
        return str(self.entries[ord(self.order[self.position])][0])

    def _diverged(self, found: str) -> Error:
        return Error(
            f"{place()} does not repeat itself: stage {self.stage} met {found} where an earlier stage met "
            f"{self._expected()!r}. The code between the submodules runs in every stage, so it must not "
            "depend on a counter, a clock or a random generator of its own. Pass such values in the batch. Nor may it "
            "fill a cache outside the module, as `lru_cache` does. Make that value in each call."
        )


def _mark(args: Any, kwargs: Any) -> int:
    """A checksum of the numbers among a call's arguments."""
    if not kwargs and len(args) == 1 and isinstance(args[0], Tensor):
        return 0
    return zlib.crc32(repr(describe((*args, *kwargs.values()), lambda _: None)).encode())


def _has_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None
