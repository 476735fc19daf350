"""Throwaway copies of a module: a stage runs on a fresh or unchanged one, so no call leaves a trace on another."""

import copy
import gc
from collections import OrderedDict, UserDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn

from fpipe.core import internals
from fpipe.core.places import identical, own_dict
from fpipe.errors import Error
from fpipe.modules.calls import FORWARD, Handler, SharedHook, label, rebound, stand_ins
from fpipe.modules.parameters import Traits, helpers_of, moved, second_handles, sharing_memory, wraps
from fpipe.modules.reach import is_installed
from fpipe.modules.values import ANOTHER_EXAMPLE, Absent, place, tensors_in
from fpipe.modules.variables import Namespace, Values, Variable, attributes, differences


class _NoHooks(OrderedDict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        raise Error(f"{place()} registers a hook on a module, and the example registered none. {ANOTHER_EXAMPLE}")


_CONTAINERS = frozenset({list, dict, set, OrderedDict})
_SHARED = frozenset({type(None), bool, int, float, str, _NoHooks})
_HOOK_TABLES = [key for key in vars(nn.Module()) if "hooks" in key]


class Submodule(NamedTuple):
    module: nn.Module
    within: tuple[str, ...]  # its own name and its descendants'
    leaves: tuple[str, ...]  # its own parameters and buffers
    all_leaves: frozenset[str]  # and its descendants'
    containers: tuple[int, ...]  # the ids of its dicts, lists and sets, and of its leaves' attributes


class Blueprint:
    """A private snapshot of a module, in which each parameter and buffer is only a name.

    Its hooks are the module's own. Those that are `rebinding` fill the snapshot's attributes in place of the module's.
    """

    def __init__(self, module: nn.Module, rebinding: Container[str] = ()) -> None:
        leaves = dict(chain(module.named_parameters(), module.named_buffers()))
        for name in (name for name, leaf in leaves.items() if nn.parameter.is_lazy(leaf)):
            raise Error(f"{name!r} has no shape yet. Call the module once before from_module.")
        for name in (name or "The module" for name, x in module.named_modules() if isinstance(x, jit.ScriptModule)):
            raise Error(f"{name!r} is TorchScript, which keeps its parameters to itself. Pass its source.")
        why = "through a helper object. Reach it through a submodule."
        self.leaves = {name: Absent(f"{name!r} {why}", x.shape, x.dtype, "meta") for name, x in leaves.items()}
        self.trainable = {name for name, param in module.named_parameters() if param.requires_grad}
        hooks = {id(hook): hook for hook in _free_hooks(module)}
        helpers = (_bound_to(hook) for hook in hooks.values() if label(hook) in rebinding)
        memo = dict(_kept_tensors(module)) | {id(leaf): self.leaves[name] for name, leaf in leaves.items()}
        handles = {
            id(x): (name, Absent(f"{name!r} {why}", x.shape, x.dtype, "meta")) for x, name in second_handles(module)
        }
        self.handles = {id(handle): name for name, handle in handles.values()}  # A copy has the plain leaf for each.
        memo |= {key: handle for key, (_, handle) in handles.items()}
        memo |= hooks | {id(helper): helper for helper in helpers if not isinstance(helper, nn.Module)}
        try:
            self.root, self.traits = copy.deepcopy((module, {name: Traits.of(x) for name, x in leaves.items()}), memo)
        except Exception as error:
            raise Error(f"from_module works on a copy of the module, but copy.deepcopy failed: {error}") from error
        pairs = [(x, memo[id(x)]) for x in memo[id(memo)]]
        pairs += [(vars(x), vars(new)) for x, new in pairs if hasattr(x, "__dict__") and hasattr(new, "__dict__")]
        self.copies = {id(x): new for x, new in pairs}  # by the id of the original
        modules = dict(self.root.named_modules())
        self.rebinds_globals = False  # Such a hook would miss later changes to the other globals.
        shared = {key: hook for key, hook in hooks.items() if label(hook) not in rebinding}
        self.hooks = list((shared | {id(x): x for x in self._place_hooks(modules.values(), hooks, rebinding)}).values())
        self.closures = {id(hook) for hook in self.hooks if label(hook) in rebinding}  # which each copy binds anew
        for part in modules.values():
            if "_orig_mod" in part._modules:  # torch.compile's wrapper is bound to one module, so copies go around it
                vars(part)["forward"] = partial(part.get_submodule("_orig_mod"))
        self.names = {id(part): name for name, part in (self.leaves | modules).items()}
        self.containers: dict[int, Namespace] = {}  # those of which each copy has its own, by id
        self.helpers = {
            name: list(helpers_of(part)) for name, part in module.named_modules()
        }  # copied with their layer
        self.submodules = {name: self._submodule(name, part) for name, part in modules.items()}
        self.persistent = {
            self.names[id(buffer)]
            for part in modules.values()
            for key, buffer in part._buffers.items()
            if buffer is not None and key not in part._non_persistent_buffers_set
        }
        self.lasting: Container[int] = ()  # the ids of the namespaces that outlive a call, which other checks watch
        self._scales: dict[tuple[str, torch.device], dict[str, Any]] = {}
        self._made = [value for key, value in memo.items() if key not in (id(memo), id(value))]  # to keep their ids
        # What nothing outside the module can read. Hooks that a call registers are dropped with its copy.
        self.owned = {id(each) for value in self._made for each in (value, getattr(value, "__dict__", value))}
        self.owned -= {id(vars(part).get(key)) for part in modules.values() for key in _HOOK_TABLES}

    def _place_hooks(
        self, modules: Iterable[nn.Module], free: Container[int], rebinding: Container[str]
    ) -> Iterator[Any]:
        """Shares or rebinds each free hook, and yields the functions that will run."""

        def of(value: Any) -> Any:
            return rebound(value, of) if type(value) in (MethodType, partial) else self.copies.get(id(value), value)

        for table in (table for part in modules for table in (part._forward_pre_hooks, part._forward_hooks)):
            for key, hook in table.items():
                if id(hook) in free:
                    table[key] = rebound(hook, of) if label(hook) in rebinding else SharedHook(hook, hook)
                if type(table[key]) is FunctionType:
                    self.rebinds_globals |= table[key].__globals__ is not hook.__globals__
                yield table[key] if label(hook) in rebinding else hook

    def scales(self, name: str, device: torch.device) -> Mapping[str, Any]:
        """The attributes that must follow a frozen leaf of a class of its own to another device, as they are there."""
        cls, own, source = self.traits[name]
        if cls in (Tensor, nn.Parameter) or name in self.trainable or source == device or source.type == "meta":
            return {}
        if (name, device) not in self._scales:
            data = {key: x for key, x in own.items() if id(x) not in self.names and id(x) not in self.handles}
            with internals.without_function_modes():  # It is no part of the forward that happens to ask.
                there = {key: moved(x, source, device) for key, x in data.items()}
            self._scales[name, device] = {key: x for key, x in there.items() if x is not own[key]}
        return self._scales[name, device]

    def forbid_new_hooks(self) -> None:
        """Then copies share one empty table of hooks, which halves the work of making and checking them."""
        none = _NoHooks()
        for name, part in self.root.named_modules():
            vars(part).update({key: none for key in _HOOK_TABLES if not vars(part).get(key, True)})
            self.submodules[name] = self._submodule(name, part)

    def _submodule(self, name: str, module: nn.Module) -> Submodule:
        leaves = tuple(self.names[id(leaf)] for leaf in tensors_in([module._parameters, module._buffers]))
        namespaces = [attributes(name, module), *(Namespace(x, self.traits[x].attributes, "{}.{}") for x in leaves)]
        namespaces += [attributes(f"{name}.{key}", vars(module)[key]) for key in self.helpers[name]]
        for key, value in vars(module).items():
            namespaces += containers_in(f"{name}.{key}".lstrip("."), value)
        for namespace in namespaces:
            self.containers.setdefault(id(namespace.target), namespace)
        within = tuple(self.names[id(part)] for part in module.modules())
        all_leaves = frozenset(self.names[id(leaf)] for leaf in chain(module.parameters(), module.buffers()))
        return Submodule(module, within, leaves, all_leaves, tuple(id(namespace.target) for namespace in namespaces))


def _free_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """Those that are not bound to the module. They often fill an object that loss_fn reads, so they are not copied."""
    parts = set(map(id, module.modules()))
    for part in module.modules():
        for hook in (hook for table in internals.forward_hook_tables(part) for hook in table.values()):
            if parts.isdisjoint(map(id, (getattr(hook, "__self__", hook), *getattr(hook, "args", ())))):
                yield hook


def _bound_to(hook: Any) -> Any:
    """The object of a method, also within a partial."""
    return _bound_to(hook.func) if type(hook) is partial else getattr(hook, "__self__", None)


def _kept_tensors(module: nn.Module) -> Iterator[tuple[int, Any]]:
    """By id, what takes the place of the tensors in attributes that deepcopy would get wrong."""
    parameter = sharing_memory(module)
    for tensor in tensors_in([vars(part) for part in module.modules()]):
        if name := parameter(tensor):
            why = f"a kept view of {name!r}, which would not follow its training. Take the view in the forward."
            yield id(tensor), Absent(why, tensor.shape, tensor.dtype, tensor.device)
        elif tensor.grad_fn is not None:  # an earlier forward has left it
            yield id(tensor), tensor.detach()


def containers_in(name: str, value: Any) -> Iterator[Namespace]:
    value = (value.args, value.keywords) if type(value) is partial else value
    if type(value) in _CONTAINERS:
        yield Namespace(name, value)
    if type(value) in _CONTAINERS or type(value) is tuple:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from containers_in(f"{name}[{key!r}]", item)


class Copy:
    """One copy of a blueprint, built as far as it is used.

    `given` has the leaves that are here, and `absent(name)` stands in for any other. The calls of the modules that
    are `handled` go to the `handler`.
    """

    handler: Handler
    first_hook: int  # the key that the present call's first hook gets

    def __init__(
        self, blueprint: Blueprint, given: Mapping[str, Tensor], handled: Container[str], absent: Callable[[str], Any]
    ) -> None:
        self.blueprint, self.handled, self._absent, self._given = blueprint, handled, absent, given
        self.leaves = {name: blueprint.traits[name].with_class(name, leaf) for name, leaf in given.items()}
        self.trainable: set[int] = set()  # the ids of the leaves, present or not, that the user's module trains
        self.close()

    def close(self) -> None:
        """Let go of all that was built. That breaks the cycles, so that tensors die without the garbage collector."""
        self._built: dict[int, Any] = {}  # modules and leaves, by the id of the blueprint's
        self._containers: dict[int, Any] = {}  # in the same way
        self._as_built: dict[int, Any] = {}  # shallow copies of the containers, if they were not empty
        self._items: list[Any] = []  # what they all held
        self._within: dict[str, list[Any]] = {}  # the containers of a module and its descendants

    def of(self, value: Any) -> Any:
        """This copy's version of something in the blueprint."""
        kind, key = type(value), id(value)
        if key in self.blueprint.names:
            if key not in self._built:
                (self._build_leaf if kind is Absent else self._build_module)(self.blueprint.names[key], value)
            return self._built[key]
        if key in self.blueprint.handles:
            return self._given.get(self.blueprint.handles[key], value)
        if key in self.blueprint.containers:
            return self._containers[key] if key in self._containers else self._fill(value, kind())
        if kind is tuple and not identical(items := tuple(map(self.of, value)), value):
            return items
        if kind is MethodType or kind is partial or key in self.blueprint.closures:
            return rebound(value, self.of)
        return value

    def _fill(self, source: Any, new: Any) -> Any:
        """Make `new` this copy's version of a container. A dict keeps the items that it has already."""
        self._containers[id(source)] = new  # it may hold itself
        if not source:
            return new
        if isinstance(source, dict):
            new.update({key: x if type(x) in _SHARED else self.of(x) for key, x in source.items() if key not in new})
        else:
            (new.extend if type(new) is list else new.update)(map(self.of, source))
        return self._note(source, new)

    def _note(self, source: Any, new: Any) -> Any:
        self._containers.pop(number := id(source), None)  # to keep the order of `_items`
        self._containers[number], self._as_built[number] = new, new.copy()
        self._items += gc.get_referents(new)
        return new

    def _build_leaf(self, name: str, source: Absent) -> None:
        leaf = self._built[id(source)] = self.leaves[name] if name in self.leaves else self._absent(name)
        if name in self.blueprint.trainable:
            self.trainable.add(id(leaf))
        own = self.blueprint.traits[name].attributes
        vars(leaf).update({key: x if type(x) in _SHARED else self.of(x) for key, x in own.items()})
        if name in self.leaves:
            vars(leaf).update(self.blueprint.scales(name, self._given[name].device))
        if not wraps(type(leaf)):  # such a class, or a tracer, keeps things of its own there
            self._note(own, vars(leaf))

    def _build_module(self, name: str, source: nn.Module) -> None:
        module = self._built[id(source)] = object.__new__(type(source))
        own: dict[str, Any] = {}
        if source._modules and not self.leaves.keys() >= self.blueprint.submodules[name].all_leaves:
            own["_modules"] = _Children(self, self._note(source._modules, dict(source._modules)))
        if name in self.handled:
            own |= stand_ins(self, name, module, self.of(vars(source).get("forward")))
        for key in self.blueprint.helpers[name]:
            own[key] = object.__new__(type(helper := vars(source)[key]))
            self._fill(vars(helper), vars(own[key]))
        object.__setattr__(module, "__dict__", own)
        self._fill(vars(source), own)

    def buffer(self, name: str) -> Tensor:
        """A buffer as the forward left it. One that is not persistent is a cache: to replace it lasts for one call."""
        owner, _, key = name.rpartition(".")
        buffers = self._containers.get(id(self.blueprint.submodules[owner].module._buffers), {})
        buffer = buffers.get(key) if name in self.blueprint.persistent else None
        return self.leaves[name] if buffer is None else buffer

    def changed(self) -> bool:
        """Whether any attribute, container or hook differs from how it was built."""
        return not identical(gc.get_referents(*self._containers.values()), self._items)

    def changes(self, containers: Container[int] | None = None) -> Values:
        """The new values, under the blueprint's variables, apart from those of saved buffers. This is slower."""
        blueprint, found = self.blueprint, {}
        for number, now in self._containers.items():
            if containers is not None and number not in containers:
                continue
            namespace, before = blueprint.containers[number], self._as_built.get(number, type(now)())
            for key, value in differences(
                replace(namespace, target=before).read(), replace(namespace, target=now).read()
            ):
                found[Variable(namespace, key)] = value
        return {x: value for x, value in found.items() if blueprint.names.get(id(x.get())) not in blueprint.persistent}

    def added_hooks(self) -> range:
        """The keys of the hooks that the present call has registered."""
        return range(self.first_hook, internals.hooks_registered())

    def has_added_hooks(self, name: str, piece: str) -> bool:
        """Whether a hook that the present call has registered may run in a module's call, or in this piece of it."""
        if not (added := self.added_hooks()) or piece not in ("", FORWARD):
            return False
        within = self.blueprint.submodules[name].within[piece == FORWARD :]
        modules = (self.of(self.blueprint.submodules[each].module) for each in within)
        hooks = (key for module in modules for table in internals.forward_hook_tables(module) for key in table)
        return any(key in added for key in hooks)

    def watch(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], bool]:
        """Before a call: a function that tells whether it changed an attribute or an argument."""
        if name not in self._within:
            inner = [self.blueprint.submodules[each] for each in self.blueprint.submodules[name].within]
            for each in inner:
                self.of(each.module)
            self._within[name] = [self._containers.get(key) for each in inner for key in each.containers]
        given = (arg for arg in (*args, *kwargs.values()) if not isinstance(arg, Tensor))
        watched = self._within[name] + [container for arg in given for container in self._containers_of(arg)]
        before = gc.get_referents(*watched)
        return lambda: not identical(gc.get_referents(*watched), before)

    def _containers_of(self, argument: Any) -> list[Any]:
        """A library's object, such as a cache of keys and values, is changed by every layer and is not looked into."""
        if isinstance(argument, (list, dict)):
            return [argument]
        own = own_dict(argument) if type(argument) not in _SHARED else None
        lasting = self.blueprint.lasting
        if own is None or id(own) in lasting or callable(argument) or is_installed(type(argument).__module__):
            return []
        return [own, *(value for value in own.values() if type(value) in _CONTAINERS and id(value) not in lasting)]


class _Children(UserDict[str, Any]):
    """A module's children, each copied when it is first asked for: a stage never looks inside most of a model."""

    def __init__(self, owner: Copy, children: dict[str, Any]) -> None:
        self.owner, self.data = owner, children
        self.built: dict[int, Any] = {}  # a checkpoint's second run needs them after the copy is closed

    def __getitem__(self, key: str) -> Any:
        if (number := id(self.data[key])) not in self.built:
            self.built[number] = self.owner.of(self.data[key])
        return self.built[number]
