"""Watching the example run: which tensors are read, and what is computed from what."""

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fpipe.core import internals
from fpipe.core.leaves import inner_tensors
from fpipe.core.trees import flatten
from fpipe.errors import Error
from fpipe.modules.values import describe, place, tensors_in

_ALIASES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def function_inputs() -> list[Any]:
    """The arguments of each `autograd.Function` whose forward is running: a `forward` that is not a module's."""
    frame, found = None if torch.is_grad_enabled() else inspect.currentframe(), []
    while frame:
        if frame.f_code.co_name == "forward":  # `apply` itself has no frame from torch 2.14 on
            names, rest, _, values = inspect.getargvalues(frame)
            given = [values.get(name) for name in names] + list(values.get(rest or "", ()))
            if given and not isinstance(given[0], nn.Module):
                found.append(given)
        frame = frame.f_back
    return found


class Provenance(enum.IntEnum):
    """What a tensor's values come from. That of a result is the highest of its inputs'."""

    CONSTANTS = enum.auto()
    WEIGHTS = enum.auto()  # differentiably, so that to compute it anew is what a cache of it means
    THIS_CALL = enum.auto()  # the batch, random numbers, or the weights as they were at this moment
    EARLIER_CALL = enum.auto()


class DataFlow(internals.DispatchMode):
    """Notes when each tensor is read, and labels it with a hash of the operations that led to it.

    Two runs whose results have one label computed the same thing. Unlike a comparison of values, that holds for
    stand-in weights too.
    """

    def __init__(
        self,
        leaves: Mapping[str, Tensor],
        readonly: Mapping[Tensor, str],
        parameter_name: Callable[[Tensor], str | None],
        is_alone: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.draws = 0
        self.is_alone = is_alone  # then no other process would join a collective
        self.reads, self.births = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.in_stages = False  # then `now` is the stage, and no tensor may outlive the one that made it
        self.labels = WeakIdKeyDictionary({leaf: name for name, leaf in leaves.items()})
        self.writes = WeakIdKeyDictionary()
        self.readonly = WeakIdKeyDictionary({_storage(tensor): name for tensor, name in readonly.items()})
        self.places: dict[int, str] = {}  # of each operation, by label
        self.parameter_name = parameter_name  # of the original module's
        self.sources = WeakIdKeyDictionary()  # by tensor, and by storage for what was written in place
        self.looked_back = False  # whether Python read values from an earlier call

    def follow(self, earlier: "DataFlow") -> None:
        """This run begins with what an earlier one left."""
        self.writes.update(earlier.writes)
        for key, source in list(earlier.sources.items()):
            self.sources.setdefault(key, Provenance.EARLIER_CALL if source is Provenance.THIS_CALL else source)

    def source(self, value: Any) -> Provenance:
        found = (self.sources.get(key) for tensor in tensors_in(value) for key in (tensor, _storage(tensor)))
        return max(filter(None, found), default=Provenance.CONSTANTS)

    def label(self, tensor: Tensor) -> Any:
        if tensor not in self.labels:  # made outside torch, say from an array
            parts = list(map(self.label, inner_tensors(tensor).values()))
            self.labels[tensor] = hash(repr((tensor.shape, parts or tensor.is_meta or tensor.detach().sum().item())))
        return self.labels[tensor], self.writes.get(_storage(tensor))

    def describe(self, value: Any) -> str:
        return repr(describe([value], self.label))

    def read(self, value: Any) -> None:
        for tensor in tensors_in(value):
            self.reads.setdefault(tensor, set()).add(self.now)
            if self.in_stages and self.births.get(tensor, self.now) < self.now:
                raise Error(f"{place()} reads a tensor that an earlier stage left in a global or a helper object.")
            if name := self.parameter_name(tensor):
                raise Error(
                    f"{place()} reads {name!r} of the original module, through a closure or a "
                    "global. Use only the module that loss_fn is given."
                )
            # peft's DoRA wraps a view of the module's own weight in a new parameter.
            captured = isinstance(tensor, nn.Parameter) and _storage(tensor) not in self.readonly
            outside = captured or (tensor.grad_fn is not None and tensor not in self.labels)
            if outside and tensor.requires_grad and torch.is_grad_enabled():
                raise Error(
                    f"{place()} reads a trainable tensor that is not in the module. Add it there, or detach it."
                )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_function_modes():  # no tape may see these questions about tensors
            return self._observe(func, args, kwargs or {})

    def _observe(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.is_alone and "c10d" in func.namespace:
            raise Error(f"{place()} calls a collective in a run that only this process makes.")
        self.read((args, kwargs, function_inputs()))  # a Function's backward may use what its forward ignores
        draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        self.draws += draws
        label = hash(repr((str(func), draws and self.draws, describe((args, kwargs), self.label))))
        if func is not torch.ops.aten.detach.default:  # which a cut adds, and which keeps a tensor's label
            self.places[label] = place()
        source = Provenance.THIS_CALL if draws else self._source_of_result(func, args, kwargs)
        schema = func._schema.arguments if hasattr(func, "_schema") else []
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        for tensor in tensors_in([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]):
            if name := self.readonly.get(_storage(tensor)):
                raise Error(f"{place()} changes {name} in place, which a stage may not do. Change a clone.")
            self.writes[_storage(tensor)], self.sources[_storage(tensor)] = label, source
        result = func(*args, **kwargs)
        self.looked_back |= source is Provenance.EARLIER_CALL and isinstance(result, int | float)
        for index, tensor in enumerate(tensors_in(result)):
            if tensor not in self.labels:
                self.sources[tensor] = source
                if func not in _ALIASES or args[0] in self.births:  # a stage's version of a leaf is no result
                    self.births[tensor] = self.now
            self.labels.setdefault(
                tensor, self.labels[args[0]] if func is torch.ops.aten.detach.default else (label, index)
            )
        return result

    def _source_of_result(self, func: Any, args: Any, kwargs: Any) -> Provenance:
        name = getattr(func, "_opname", "")
        if name.startswith("new_") or name.endswith("_like"):  # these read a shape alone
            return Provenance.CONSTANTS
        source = self.source((args, kwargs))
        detaches = self.now and (name == "detach" or not torch.is_grad_enabled())  # at 0, a copy takes its leaves
        return Provenance.THIS_CALL if source is Provenance.WEIGHTS and detaches else source

    def outcome(self, result: Any) -> str:
        """The label of a whole result, which is read by being returned."""
        leaves = flatten(result)[0]
        self.read(leaves)
        self.looked_back |= self.source(leaves) is Provenance.EARLIER_CALL
        return self.describe(leaves)
