"""Watching the example run: which modules are called, which tensors are read, and what is computed from what."""

import inspect
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from fpipe.errors import Error
from fpipe.modules.copies import INTERNAL, Copy
from fpipe.modules.values import describe, place, tensors_in
from fpipe.stages.packets import PLAIN
from fpipe.stages.trees import flatten


def python_generators() -> Any:
    """The state of `random` and of NumPy's global generator."""
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _function_inputs() -> list[Any]:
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


class Observer(TorchDispatchMode):
    """Notes when each tensor is read, and labels it with a hash of the operations that led to it.

    Two runs whose results have one label computed the same thing. Unlike a comparison of values, that holds for
    stand-in weights too.
    """

    supports_higher_order_operators = True

    def __init__(self, leaves: Mapping[str, Tensor], readonly: Mapping[Tensor, str], module: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.draws = 0
        self.reads, self.births = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.in_stages = False  # then `now` is the stage, and no tensor may outlive the one that made it
        self.labels = WeakIdKeyDictionary({leaf: name for name, leaf in leaves.items()})
        self.writes = WeakIdKeyDictionary()
        self.readonly = WeakIdKeyDictionary({_storage(tensor): name for tensor, name in readonly.items()})
        self.places: dict[int, str] = {}  # of each operation, by label
        self.originals = {id(leaf): name for name, leaf in module.named_parameters()}

    def label(self, tensor: Tensor) -> Any:
        if tensor not in self.labels:  # made outside torch, say from an array
            self.labels[tensor] = hash(repr((tensor.shape, tensor.is_meta or tensor.detach().sum().item())))
        return self.labels[tensor], self.writes.get(_storage(tensor))

    def read(self, value: Any) -> None:
        for tensor in tensors_in(value):
            self.reads.setdefault(tensor, set()).add(self.now)
            if self.in_stages and self.births.get(tensor, self.now) < self.now:
                raise Error(f"{place()} reads a tensor that an earlier stage left in a global or a helper object.")
            if id(tensor) in self.originals:
                raise Error(
                    f"{place()} reads {self.originals[id(tensor)]!r} of the original module, through a closure or a "
                    "global. Use only the module that loss_fn is given."
                )
            outside = isinstance(tensor, nn.Parameter) or (tensor.grad_fn is not None and tensor not in self.labels)
            if outside and tensor.requires_grad and torch.is_grad_enabled():
                raise Error(
                    f"{place()} reads a trainable tensor that is not in the module. Add it there, or detach it."
                )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # the tape must not see this
            return self._observe(func, args, kwargs or {})

    def _observe(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.read((args, kwargs, _function_inputs()))  # a Function's backward may use what its forward ignores
        draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        self.draws += draws
        label = hash(repr((str(func), draws and self.draws, describe((args, kwargs), self.label))))
        if func is not torch.ops.aten.detach.default:  # which a cut adds, and which keeps a tensor's label
            self.places[label] = place()
        schema = func._schema.arguments if hasattr(func, "_schema") else []
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        for tensor in tensors_in([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]):
            if name := self.readonly.get(_storage(tensor)):
                raise Error(f"{place()} changes {name} in place, which a stage may not do. Change a clone.")
            self.writes[_storage(tensor)] = label
        result = func(*args, **kwargs)
        for at, tensor in enumerate(tensors_in(result)):
            if tensor not in self.labels:
                self.births[tensor] = self.now
            self.labels.setdefault(
                tensor, self.labels[args[0]] if func is torch.ops.aten.detach.default else (label, at)
            )
        return result

    def outcome(self, result: Any) -> str:
        """The label of a whole result, which is read by being returned."""
        leaves = flatten(result)[0]
        self.read(leaves)
        return repr(describe(leaves, self.label))

    def attributes(self, copy: Copy) -> dict[str, str]:
        """The label of each attribute that the run has left on the modules."""
        found: dict[str, str] = {}
        for name, node in copy.blueprint.nodes.items():
            module = copy.of(node.module)
            caches = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
            own = {key: value for key, value in vars(module).items() if key not in INTERNAL}
            own |= {
                key: value for key, value in caches.items() if value is not copy.leaves.get(f"{name}.{key}".lstrip("."))
            }
            found |= {f"{name}.{key}".lstrip("."): repr(describe([value], self.label)) for key, value in own.items()}
        return found


@dataclass
class Call:
    """One call of a module, from one tick of the observer's clock to another."""

    name: str
    start: int
    end: int = 0
    skippable: bool = False  # its result is all that it leaves behind, and that can travel
    in_function: bool = False


class Survey:
    """Lists the calls that a copy makes, in the order in which they begin."""

    def __init__(self, observer: Observer, copy: Copy) -> None:
        self.observer, self.copy, copy.handler = observer, copy, self.call
        self.calls: list[Call] = []

    def call(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.observer.now += 1
        call = Call(name, self.observer.now, in_function=bool(_function_inputs()))
        self.calls.append(call)
        changed, generators = self.copy.watch(name, args, kwargs), python_generators()
        try:
            result = forward(*args, **kwargs)
        finally:
            call.end = self.observer.now = self.observer.now + 1
        pure = not changed() and generators == python_generators()
        call.skippable = pure and all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in flatten(result)[0])
        return result
