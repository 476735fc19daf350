"""What a parameter has besides its values: a class, attributes and hooks."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import is_dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fpipe.core import internals
from fpipe.core.leaves import address_of
from fpipe.core.origin import Hook
from fpipe.core.packets import span
from fpipe.errors import Error
from fpipe.modules.values import Absent, tensors_in


class Traits(NamedTuple):
    """The class and attributes of a parameter or buffer, which the tensor that takes its place in a stage gets too."""

    cls: type[Tensor]
    attributes: dict[str, Any]
    device: torch.device

    @staticmethod
    def of(leaf: Tensor) -> "Traits":
        """Attributes that hold a tensor subclass's data are left out: the tree's leaf brings its own."""
        data = vars(leaf.detach()) if wraps(type(leaf)) else ()
        attributes = {key: value for key, value in vars(leaf).items() if key not in data}
        if isinstance(leaf, nn.Parameter):
            attributes["_is_param"] = True  # by which any tensor passes isinstance(..., nn.Parameter)
        return Traits(Tensor if type(leaf) is nn.Parameter else type(leaf), attributes, leaf.device)

    def exact(self) -> "Traits":
        """With `nn.Parameter` as the class itself. Any class but `Tensor` costs a view of the leaf in every call."""
        return self._replace(cls=nn.Parameter) if self.cls is Tensor and "_is_param" in self.attributes else self

    def absent(self, why: str, like: Tensor, device: torch.device) -> Absent:
        plain = self.cls in (Tensor, nn.Parameter) or wraps(self.cls)
        return (Absent if plain else _absent_class(self.cls))(why, like.shape, like.dtype, device)

    def with_class(self, name: str, leaf: Tensor) -> Tensor:
        """A tensor for `leaf` that may be given attributes. One that requires grad is the step's own already."""
        leaf = leaf if leaf.requires_grad else leaf.detach()
        if issubclass(type(leaf), self.cls):
            return leaf
        if type(leaf) is Tensor and not wraps(self.cls):
            return leaf.as_subclass(self.cls)
        raise Error(
            f"{name!r} is a {self.cls.__name__} in the module, which cannot be made from the {type(leaf).__name__} "
            "that its stage was given. Shard split.params, and use neither jit nor sharded=True."
        )


def wraps(cls: type[Tensor]) -> bool:
    """Whether the class keeps its data in a way of its own."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


@cache
def _absent_class(cls: type[Tensor]) -> Any:
    return type(cls.__name__, (Absent, cls), {"__torch_function__": internals.no_torch_function})


def hooks_of(module: nn.Module) -> dict[str, tuple[Hook, ...]]:
    """The hooks on the gradients of the parameters that are trained."""
    trained = {name: param for name, param in module.named_parameters() if param.requires_grad}
    for name in (name for name, param in trained.items() if internals.accumulation_hooks(param)):
        raise Error(
            f"{name!r} has a hook from register_post_accumulate_grad_hook, but a pipeline returns gradients and never "
            "sets `.grad`. Remove the hook, and do its work on the gradients after the step."
        )
    return {name: hooks for name, param in trained.items() if (hooks := internals.gradient_hooks(param))}


def sharing_memory(module: nn.Module) -> Callable[[Tensor], str | None]:
    """Gives the name of a trained parameter whose memory another tensor overlaps, as its `.data` or a view does."""
    params, spans = set(map(id, module.parameters())), defaultdict(list)
    for name, param in module.named_parameters():
        if param.requires_grad and not nn.parameter.is_lazy(param) and address_of(param):
            spans[param.untyped_storage()].append((*span(param), name))

    def find(tensor: Tensor) -> str | None:
        if id(tensor) in params or nn.parameter.is_lazy(tensor) or not address_of(tensor):
            return None
        start, stop = span(tensor)
        return next((name for a, b, name in spans.get(tensor.untyped_storage(), ()) if a < stop and start < b), None)

    return find


def moved(value: Any, source: torch.device, target: torch.device) -> Any:
    """An attribute of a quantised weight, such as its scales, with the tensors that it has on `source` on `target`."""
    if isinstance(value, Tensor):
        return value.to(target) if value.device == source else value
    if not list(tensors_in(list(getattr(value, "__dict__", {}).values()))):
        return value
    own = copy.copy(value)
    vars(own).update({key: moved(item, source, target) for key, item in vars(value).items()})
    return own


def helpers_of(module: nn.Module) -> dict[str, Any]:
    """The dataclasses in the attributes of a quantised layer, in which it may keep its weight."""
    if all(type(param) is nn.Parameter for param in module.parameters(recurse=False)):
        return {}
    return {key: value for key, value in vars(module).items() if is_dataclass(value) and hasattr(value, "__dict__")}


def second_handles(module: nn.Module) -> Iterator[tuple[Tensor, str]]:
    """Each tensor that a quantised layer keeps and that is its weight's `.data`, with the weight's name."""
    for name, param in module.named_parameters():
        if type(param) is not nn.Parameter and not param.requires_grad and address_of(param):
            helpers = helpers_of(module.get_submodule(name.rpartition(".")[0]))
            for tensor in tensors_in([vars(param), *map(vars, helpers.values())]):
                if (address_of(tensor), tensor.shape, tensor.dtype) == (address_of(param), param.shape, param.dtype):
                    yield tensor, name


def meta_parameters() -> AbstractContextManager[Any]:
    """Modules built within have their parameters on the meta device, and keep the values of their buffers.

    It takes no arguments. Fill the tree of such a module with `pipe.init`.

    >>> with meta_parameters():
    ...     norm = nn.BatchNorm1d(2)
    >>> norm.weight.is_meta, norm.running_var
    (True, tensor([1., 1.]))
    """
    replaced = WeakIdKeyDictionary()  # so that a parameter which is registered twice stays tied

    def to_meta(_module: nn.Module, _name: str, param: nn.Parameter) -> Any:
        if not param.is_meta and param not in replaced:
            replaced[param] = _on_meta(param)
        return replaced.get(param, param)

    return nn.modules.module.register_module_parameter_registration_hook(to_meta)


def _on_meta(param: nn.Parameter) -> Tensor:
    data = param.detach().to("meta")
    if wraps(type(param)):
        meta: Tensor = nn.Parameter(data, param.requires_grad)
        vars(meta).update(Traits.of(param).attributes)
    else:
        meta = data.as_subclass(type(param)).requires_grad_(param.requires_grad)
        meta.__dict__ = vars(param)  # shared, since the constructor may go on to set attributes on the original
    for hook in internals.gradient_hooks(param):
        meta.register_hook(hook)
    return meta
