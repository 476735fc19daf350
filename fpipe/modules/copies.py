"""Throwaway copies of a module: a stage runs on a fresh or unchanged one, so no call leaves a trace on another."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, jit, nn

from fpipe.errors import Error
from fpipe.modules.parameters import Traits, sharing_memory
from fpipe.modules.values import Absent, Unset, items_of, tensors_in
from fpipe.modules.variables import MISSING, identical

INTERNAL = frozenset(vars(nn.Module()))
_REPLACED = frozenset({"_modules", "_parameters", "_buffers", "forward", "_call_impl"})  # by every copy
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
    nested: tuple[str, ...]  # containers that hold others

    @property
    def kind(self) -> tuple[Any, ...]:
        """Modules of one kind run the same code."""
        return type(self.module), len(self.module._forward_pre_hooks), len(self.module._forward_hooks)


class Attribute(NamedTuple):
    """An attribute of a submodule, a parameter or a buffer. `table` is the dict of a module that has it, if any."""

    owner: str
    key: str
    table: str = ""

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.key}".lstrip(".")


class Blueprint:
    """A private snapshot of a module, in which each parameter and buffer is only a name."""

    def __init__(self, module: nn.Module) -> None:
        self.leaves: dict[str, Absent] = {}
        # deepcopy refuses a tensor with a history, such as one that an earlier forward left in an attribute.
        attributes = list(tensors_in([vars(part) for part in module.modules()]))
        memo: dict[int, Any] = {id(tensor): tensor.detach() for tensor in attributes if tensor.grad_fn is not None}
        memo |= _views_of_parameters(module, attributes)
        for name in (name for name, part in module.named_modules() if isinstance(part, jit.ScriptModule)):
            raise Error(
                f"{name or 'The module'!r} is TorchScript, which keeps its parameters to itself. Pass its source."
            )
        parts = set(map(id, module.modules()))
        self.hooks: list[Callable[..., Any]] = []  # those that are shared with the original
        for part in module.modules():
            for hook in chain(part._forward_hooks.values(), part._forward_pre_hooks.values()):
                # A hook often fills an object that loss_fn reads, so it is shared, unless it is bound to the module.
                bound = getattr(hook, "__self__", hook), *getattr(hook, "args", ())
                if parts.isdisjoint(map(id, bound)):
                    self.hooks.append(hook)
                    memo[id(hook)] = lambda *args, _hook=hook: _hook(*args)
        for name, leaf in chain(module.named_parameters(), module.named_buffers()):
            if nn.parameter.is_lazy(leaf):
                raise Error(f"{name!r} has no shape yet. Call the module once before from_module.")
            why = f"{name!r} through a helper object. Reach it through a submodule."
            self.leaves[name] = memo[id(leaf)] = Absent(why, leaf.shape, leaf.dtype, "meta")
        traits = {name: Traits.of(leaf) for name, leaf in chain(module.named_parameters(), module.named_buffers())}
        try:
            self.root, self.traits = copy.deepcopy((module, traits), memo)
        except Exception as error:
            raise Error(f"from_module works on a copy of the module, but copy.deepcopy failed: {error}") from error
        for part in self.root.modules():
            if "_orig_mod" in part._modules:  # torch.compile's wrapper is bound to one module, so copies go around it
                vars(part)["forward"] = partial(part.get_submodule("_orig_mod"))
        self.names = {id(part): name for name, part in chain(self.leaves.items(), self.root.named_modules())}
        self.nodes = {name: self._node(name, part) for name, part in self.root.named_modules()}
        self.persistent = {
            self.names[id(buffer)]
            for part in self.root.modules()
            for key, buffer in part._buffers.items()
            if buffer is not None and key not in part._non_persistent_buffers_set
        }
        self._made = [value for key, value in memo.items() if key != id(memo)]  # kept, so that their ids stay theirs
        self.owned = {id(each) for value in self._made for each in (value, getattr(value, "__dict__", value))}
        # Each copy has its own version of these dicts and lists, so they never change.
        self.templates = {id(each) for part in self.root.modules() for each in _containers_in([vars(part)])}

    def can_unset(self, attribute: Attribute) -> bool:
        """Whether this is a submodule's attribute that copies take over as it is."""
        node, key = self.nodes.get(attribute.owner), attribute.key
        return node is not None and not attribute.table and key not in (*INTERNAL, *node.mutable, *node.containers)

    def unset(self, attribute: Attribute) -> None:
        """From now on, a call that reads the attribute before it sets it fails."""
        vars(self.nodes[attribute.owner].module)[attribute.key] = Unset(attribute.name)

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
            tuple(key for key, value in own.items() if key not in INTERNAL and any(True for _ in _within(value))),
        )


def _views_of_parameters(module: nn.Module, tensors: Iterable[Tensor]) -> dict[int, Absent]:
    """Stand-ins, by id, for the tensors that follow a parameter through its memory. A copy of one would not."""
    parameter, found = sharing_memory(module), {}
    for tensor in tensors:
        if name := parameter(tensor):
            why = f"a kept view of {name!r}, which would not follow its training. Take the view in the forward."
            found[id(tensor)] = Absent(why, tensor.shape, tensor.dtype, tensor.device)
    return found


def _is_mutable(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return type(value) in _CONTAINERS or isinstance(value, (nn.Module, Absent, MethodType, partial))


def _containers_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) in _CONTAINERS:
            yield value
        yield from _within(value)


def _within(value: Any) -> Iterator[Any]:
    """The containers that `value` holds, at any depth."""
    return _containers_in(items_of(value) if type(value) in (tuple, *_CONTAINERS) else ())


def _alike(found: Any, built: Any) -> bool:
    """Whether `found` is still as `Copy.of` built it, given a new result of that."""
    kind = type(built)
    if found is built or type(found) is not kind:
        return found is built
    if kind in (dict, OrderedDict):
        return found.keys() == built.keys() and all(_alike(found[key], built[key]) for key in built)
    if kind in (list, tuple):
        return len(found) == len(built) and all(map(_alike, found, built))
    return found.func == built.func if kind is partial else kind in (set, MethodType) and bool(found == built)


def _without(table: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: table[key] for key in table if key not in keys}


def _contents(views: Iterable[Iterable[Iterable[Any]]]) -> list[Any]:
    return list(chain.from_iterable(filter(None, chain.from_iterable(views))))


class Copy:
    """One copy of a blueprint, built as far as it is used.

    `given` has the leaves that are here, and `absent(name)` stands in for any other. A `watched` module's forward is
    `handler(name, forward, args, kwargs)`.
    """

    handler: Handler
    has_new_children = False

    def __init__(
        self,
        blueprint: Blueprint,
        given: Mapping[str, Tensor],
        watched: Container[str],
        absent: Callable[[str], Tensor] | None = None,
    ) -> None:
        self.blueprint, self.given, self.watched, self._absent = blueprint, given, watched, absent
        self.leaves = {name: blueprint.traits[name].with_class(name, leaf) for name, leaf in given.items()}
        self.built: dict[str, nn.Module] = {}
        self._dressed: set[str] = set()  # the leaves that have their attributes
        self._views: dict[str, list[Iterable[Any]]] = {}  # live views of each module's attributes and containers
        self._order: list[list[Iterable[Any]]] = []  # the same, in the order of building
        self._as_built: list[Any] = []  # what they showed at first

    def of(self, value: Any) -> Any:
        """This copy's version of something in the blueprint."""
        kind, name = type(value), self.blueprint.names.get(id(value))
        if name is not None:
            if kind is Absent:
                return self._leaf(name)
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

    def _leaf(self, name: str) -> Tensor:
        leaf = self._absent(name) if self._absent and name not in self.leaves else self.leaves[name]
        if name not in self._dressed:
            self._dressed.add(name)
            vars(leaf).update(self.of(self.blueprint.traits[name].attributes))
        return leaf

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
        views += [items_of(inner) for key in node.nested for inner in _within(attributes[key])]
        views += [vars(self.leaves[name]).values() for name in node.leaves if name in self.leaves]
        self._order.append(views)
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
        return self.has_new_children or not identical(_contents(self._order), self._as_built)

    def changes(self) -> dict[Attribute, Any]:
        """The attributes that differ from how they were built, with their values. This is slower than `changed`."""
        blueprint = self.blueprint
        tables: list[tuple[str, str, Mapping[str, Any], Mapping[str, Any]]] = []
        for name, module in list(self.built.items()):
            now, source = vars(module), vars(blueprint.nodes[name].module)
            saved = {key for key, x in source["_buffers"].items() if blueprint.names.get(id(x)) in blueprint.persistent}
            children = now["_modules"]
            unchanged = children.pending if isinstance(children, _Children) else ()
            tables.append((name, "", _without(now, _REPLACED), _without(source, _REPLACED)))
            for table, skipped in (("_buffers", saved), ("_parameters", ()), ("_modules", unchanged)):
                tables.append((name, table, _without(now[table], skipped), _without(source[table], skipped)))
        for name in self._dressed & self.leaves.keys():
            own = blueprint.traits[name]
            tables.append((name, "", own.attributes_of(self.leaves[name]), own.attributes))
        return {
            Attribute(owner, key, table): now.get(key, MISSING)
            for owner, table, now, before in tables
            for key in {**before, **now}
            if not _alike(now.get(key, MISSING), self.of(before.get(key, MISSING)))
        }

    def set(self, attribute: Attribute, value: Any) -> None:
        blueprint, name = self.blueprint, attribute.owner
        owner = self.of(blueprint.nodes[name].module if name in blueprint.nodes else blueprint.leaves[name])
        table = vars(owner)[attribute.table] if attribute.table else vars(owner)
        if value is MISSING:
            table.pop(attribute.key, None)
        else:
            table[attribute.key] = self.of(value)

    def watch(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], bool]:
        """Before a call: a function that tells whether it changed an attribute, or a list or dict that it was given."""
        views = [self._views[inner] for inner in self.blueprint.nodes[name].within if inner in self._views]
        views.append([items_of(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, (list, dict))])
        before, modules, items = _contents(views), len(self._order), len(self._as_built)

        def changed() -> bool:
            return not identical(_contents(views + self._order[modules:]), before + self._as_built[items:])

        return changed

    def _handle(self, *call: Any) -> Any:
        return self.handler(*call)

    def close(self) -> None:
        """Break the reference cycles, so that tensors die without the garbage collector."""
        self.built, self._views, self._order, self._as_built = {}, {}, [], []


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
            self.pending.remove(key)
            self.children[key] = self.owner.of(self.children[key])
        return self.children[key]

    def __setitem__(self, key: str, child: Any) -> None:
        self.pending.discard(key)
        self.children[key], self.owner.has_new_children = child, True

    def __delitem__(self, key: str) -> None:
        self[key] = None
        del self.children[key]

    def __contains__(self, key: object) -> bool:
        return key in self.children

    def __iter__(self) -> Iterator[str]:
        return iter(self.children)

    def __len__(self) -> int:
        return len(self.children)
