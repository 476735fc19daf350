"""Passes stored tensors through a module's own loading code, which may rename them or change their values."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeGuard

import torch
from torch import Tensor, nn

from fpipe.checkpoint.sources import Source
from fpipe.core import internals
from fpipe.core.leaves import wide
from fpipe.core.trees import children_of, flatten
from fpipe.errors import Error

_WAY_OUT = "Call load_state_dict on the module before from_module, and pass split.params to pipe.shard."


def through_hooks(module: nn.Module, root: str, sources: Mapping[str, Source]) -> dict[str, Source]:
    """The sources, with those of submodules that have loading code replaced by what `load_state_dict` makes of them.

    The module's names follow `root` in the paths. All such submodules are in the host's memory at once.
    """
    parts = {f"{name}." * bool(name): part for name, part in module.named_modules(remove_duplicate=False)}
    hooked = tuple(prefix for prefix, part in parts.items() if internals.has_loading_code(part))
    given = {path.removeprefix(root): source for path, source in sources.items() if path.startswith(root)}
    given = {name: source for name, source in given.items() if name.startswith(hooked) and "_extra_state" not in name}
    if not given:
        return dict(sources)
    with ExitStack() as stack, torch.no_grad():
        inside = {part: prefix for prefix, part in parts.items() if prefix.startswith(hooked)}
        for part, prefix in inside.items():
            stack.enter_context(_scratch_tensors(part, prefix))
        try:
            result = module.load_state_dict({name: source.whole() for name, source in given.items()}, strict=False)
        except (RuntimeError, LookupError) as error:
            raise Error(f"The module's load_state_dict refuses these files: {error!r}") from error
        tensors = dict(module.named_parameters(remove_duplicate=False))
        tensors |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    missing, unexpected = result or ((), ())
    loaded = {
        name: Source.of(tensor.detach(), f"{name!r}, as the module loads it,")
        for name, tensor in tensors.items()
        if name.startswith(hooked) and name not in missing and not _is_unset(tensor)
    }
    loaded |= {name: given[name] for name in unexpected if name in given}
    taken = {root + name for name in given}
    rest = {path: source for path, source in sources.items() if path not in taken}
    return rest | {root + name: source for name, source in loaded.items()}


@contextmanager
def _scratch_tensors(part: nn.Module, prefix: str) -> Iterator[None]:
    """Let loading write to copies of the submodule's own tensors. Raises if it changes any other attribute."""
    attributes, tables = dict(vars(part)), [(table, dict(table)) for table in internals.tensor_tables(part)]
    vars(part).update({name: value.clone() for name, value in attributes.items() if _has_values(value)})
    for table, own in tables:
        table.update({name: _scratch(tensor) for name, tensor in own.items() if tensor is not None})
    try:
        yield
        changed = [name for name, value in vars(part).items() if not _is_same(value, attributes.get(name))]
    finally:
        vars(part).clear()
        vars(part).update(attributes)
        for table, own in tables:
            table.clear()
            table.update(own)
    if changed:
        raise Error(f"Loading these files sets the attribute {prefix + changed[0]!r}, which is no leaf. {_WAY_OUT}")


def _scratch(tensor: Tensor) -> Tensor:
    """At least float32, so that narrowing comes later, where it is checked. Without values, floats are NaN."""
    copy = torch.empty(tensor.shape, dtype=wide(tensor.dtype), device="cpu")
    copy = copy.fill_(torch.nan if copy.is_floating_point() else 0) if tensor.is_meta else copy.copy_(tensor)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def _is_unset(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and bool(tensor.isnan().all())


def _has_values(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_meta


def _is_same(value: object, old: object) -> bool:
    if _has_values(value) and _has_values(old):
        return value.shape == old.shape and torch.allclose(value.to(old), old, 0, 0, equal_nan=True)
    if value is not old and type(value) is type(old) and children_of(value) is not None:  # such as a cache, reset
        (leaves, structure), (old_leaves, old_structure) = flatten(value), flatten(old)
        return structure == old_structure and all(map(_is_same, leaves, old_leaves))
    return value is old or (isinstance(value, int | float | str | tuple) and value == old)
