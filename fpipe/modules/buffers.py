"""What kind of buffer each of a module's is."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from fpipe.core.stage import Combine, prefixes, rules_by_path
from fpipe.errors import Error, nearest


def combining_rules(module: nn.Module, combine: Combine) -> dict[str, str | None]:
    """The rule for each buffer, should it be state. Only a buffer's full name overrides the rule of a norm layer."""
    stated, names = rules_by_path(combine), [name for name, _ in module.named_buffers()]
    known = {prefix for name in names for prefix in prefixes(name)}
    for key in (key for key in stated if key and key not in known):
        raise Error(f"`combine` names {key!r}, which is not a buffer and has none.{nearest(key, known)}")
    norms = {
        f"{name}.{key}".lstrip("."): rule for name, part in module.named_modules() for key, rule in _norm_rules(part)
    }
    rules = norms | dict(stated)
    return {name: next((rules[prefix] for prefix in prefixes(name) if prefix in rules), None) for name in names}


def _norm_rules(module: nn.Module) -> Iterator[tuple[str, str]]:
    if isinstance(module, _NormBase):  # BatchNorm and InstanceNorm. The count is that of one replica's updates.
        yield from {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "max"}.items()
    if isinstance(module, _SpectralNorm):
        yield from {"_u": "mean", "_v": "mean"}.items()
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            yield from {f"{hook.name}_u": "mean", f"{hook.name}_v": "mean"}.items()
