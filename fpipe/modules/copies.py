"""Throwaway copies of a module: a stage runs on a fresh or unchanged one, so no call leaves a trace on another."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import is_
from types import MethodType
from typing import Any

from torch import Tensor, jit, nn

from fpipe.errors import Error
from fpipe.modules.values import Absent, items_of, tensors_in

INTERNAL = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set, OrderedDict)
Handler = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Node:
    """One module of a blueprint, with its attributes sorted by what copying them takes."""

    module: nn.Module
    name: str
    within: tuple[str, ...]  # its own name and its descendants'
    leaves: tuple[str, ...]  # its own parameters and buffers
    empty: tuple[tuple[str, type], ...]
    mutable: tuple[str, ...]
    containers: tuple[str, ...]


class Blueprint:
    """A private snapshot of a module, in which each parameter and buffer is only a name."""

    def __init__(self, module: nn.Module) -> None:
        self.leaves: dict[str, Absent] = {}
        # deepcopy refuses a tensor with a history, such as one that an earlier forward left in an attribute.
        attributes = tensors_in([vars(part) for part in module.modules()])
        memo: dict[int, Any] = {id(tensor): tensor.detach() for tensor in attributes if tensor.grad_fn is not None}
        for name in (name for name, part in module.named_modules() if isinstance(part, jit.ScriptModule)):
            raise Error(
                f"{name or 'The module'!r} is TorchScript, which keeps its parameters to itself. Pass its source."
            )
        parts = set(map(id, module.modules()))
        for part in module.modules():
            for hook in chain(part._forward_hooks.values(), part._forward_pre_hooks.values()):
                # A hook often fills an object that loss_fn reads, so it is shared, unless it is bound to the module.
                bound = getattr(hook, "__self__", hook), *getattr(hook, "args", ())
                if parts.isdisjoint(map(id, bound)):
                    memo[id(hook)] = lambda *args, _hook=hook: _hook(*args)
        for name, leaf in chain(module.named_parameters(), module.named_buffers()):
            if nn.parameter.is_lazy(leaf):
                raise Error(f"{name!r} has no shape yet. Call the module once before from_module.")
            why = f"{name!r} through a helper object. Reach it through a submodule."
            self.leaves[name] = memo[id(leaf)] = Absent(why, leaf.shape, leaf.dtype, "meta")
        try:
            self.root = copy.deepcopy(module, memo)
        except Exception as error:
            raise Error(f"from_module works on a copy of the module, but copy.deepcopy failed: {error}") from error
        for part in self.root.modules():
            if "_orig_mod" in part._modules:  # torch.compile's wrapper is bound to one module, so copies go around it
                vars(part)["forward"] = partial(part.get_submodule("_orig_mod"))
        self.names = {id(part): name for name, part in chain(self.leaves.items(), self.root.named_modules())}
        self.nodes = {name: self._node(name, part) for name, part in self.root.named_modules()}

    def _node(self, name: str, module: nn.Module) -> Node:
        own = {key: value for key, value in vars(module).items() if not (key in INTERNAL and "state_dict" in key)}
        empty = {key: type(value) for key, value in own.items() if type(value) in _CONTAINERS and not value}
        return Node(
            module,
            name,
            tuple(self.names[id(part)] for part in module.modules()),
            tuple(self.names[id(leaf)] for leaf in tensors_in([module._parameters, module._buffers])),
            tuple(empty.items()),
            tuple(key for key, value in own.items() if _is_mutable(value) and key not in (*empty, "_modules")),
            tuple(key for key, value in own.items() if type(value) in _CONTAINERS and key != "_modules"),
        )


def _is_mutable(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return type(value) in _CONTAINERS or isinstance(value, (nn.Module, Absent, MethodType, partial))


def _contents(views: Iterable[Iterable[Iterable[Any]]]) -> list[Any]:
    return list(chain.from_iterable(filter(None, chain.from_iterable(views))))


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


class Copy:
    """One copy of a blueprint, built as far as it is used.

    `leaves` has a tensor for each name. A `watched` module's forward is `handler(name, forward, args, kwargs)`.
    """

    handler: Handler

    def __init__(self, blueprint: Blueprint, leaves: Mapping[str, Tensor], watched: Container[str]) -> None:
        self.blueprint, self.leaves, self.watched = blueprint, leaves, watched
        self.built: dict[str, nn.Module] = {}
        self._views: dict[str, list[Iterable[Any]]] = {}  # live views of each module's attributes and containers
        self._as_built: list[Any] = []  # what they showed at first

    def of(self, value: Any) -> Any:
        """This copy's version of something in the blueprint."""
        kind, name = type(value), self.blueprint.names.get(id(value))
        if name is not None:
            if kind is Absent:
                return self.leaves[name]
            return self.built[name] if name in self.built else self._build(self.blueprint.nodes[name])
        if kind in (dict, OrderedDict):
            return kind(zip(value, map(self.of, value.values()), strict=True))
        if kind in (list, tuple, set):
            return kind(map(self.of, value))
        if kind is MethodType:
            return MethodType(value.__func__, self.of(value.__self__))
        if kind is partial:
            return partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        return value

    def _build(self, node: Node) -> nn.Module:
        module = self.built[node.name] = object.__new__(type(node.module))
        source = vars(node.module)
        object.__setattr__(module, "__dict__", attributes := source.copy())
        for key, kind in node.empty:
            attributes[key] = kind()
        for key in node.mutable:
            attributes[key] = self.of(source[key])
        if source["_modules"]:
            attributes["_modules"] = _Children(self, source["_modules"])
        if node.name in self.watched:
            # A backward hook ties a call's inputs to its outputs, so it has to be skipped, or not, with the forward.
            key = "_call_impl" if source["_backward_hooks"] or source["_backward_pre_hooks"] else "forward"
            attributes[key] = _Forward(self._handle, node.name, weakref.ref(module), key, attributes.get(key))
        views = self._views[node.name] = [attributes.values(), *(items_of(attributes[key]) for key in node.containers)]
        self._as_built += _contents([views])
        return module

    def buffer(self, name: str) -> Tensor:
        """A buffer as the forward left it. One that is not persistent is a cache: to replace it lasts for one call."""
        owner, _, key = name.rpartition(".")
        module = self.built.get(owner)
        buffer = None if module is None or key in module._non_persistent_buffers_set else module._buffers.get(key)
        return self.leaves[name] if buffer is None else buffer

    def changed(self) -> bool:
        """Whether any attribute or hook differs from how it was built."""
        return not _same(_contents(self._views.values()), self._as_built)

    def watch(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], bool]:
        """Before a call: a function that tells whether it changed an attribute, or a list or dict that it was given."""
        views = [self._views[inner] for inner in self.blueprint.nodes[name].within if inner in self._views]
        views.append([items_of(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, (list, dict))])
        before, modules, items = _contents(views), len(self._views), len(self._as_built)

        def changed() -> bool:
            built_since = islice(self._views.values(), modules, None)
            return not _same(_contents([*views, *built_since]), before + self._as_built[items:])

        return changed

    def _handle(self, *call: Any) -> Any:
        return self.handler(*call)

    def close(self) -> None:
        """Break the reference cycles, so that tensors die without the garbage collector."""
        self.built, self._views, self._as_built = {}, {}, []


@dataclass(eq=False, slots=True)
class _Forward:
    """Stands in for a forward. Hooks run around it, as they would."""

    handler: Handler
    name: str
    module: Callable[[], Any]
    key: str
    own: Callable[..., Any] | None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or getattr(type(self.module()), self.key).__get__(self.module())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.name, self.__wrapped__, args, kwargs)


class _Children(MutableMapping[str, Any]):
    """A module's children, each copied when it is first asked for: a stage never looks inside most of a model."""

    def __init__(self, owner: Copy, children: dict[str, Any]) -> None:
        self.owner, self.children, self.pending = owner, dict(children), set(children)

    def __getitem__(self, key: str) -> Any:
        if key in self.pending:
            self[key] = self.owner.of(self.children[key])
        return self.children[key]

    def __setitem__(self, key: str, child: Any) -> None:
        self.pending.discard(key)
        self.children[key] = child

    def __delitem__(self, key: str) -> None:
        del self.children[key]

    def __contains__(self, key: object) -> bool:
        return key in self.children

    def __iter__(self) -> Iterator[str]:
        return iter(self.children)

    def __len__(self) -> int:
        return len(self.children)
