"""The names and first values of peft's adapters. peft is imported only for a model that has some."""

import copy
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fpipe.checkpoint.sources import Source
from fpipe.core import keys
from fpipe.core.leaves import wide
from fpipe.errors import Error

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of the names in a PeftModel and in an adapter's file
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
_BEYOND_A_LAYER = "modules_to_save", "trainable_token_indices", "layer_replication"  # fields of peft's configs


def configs(model: nn.Module) -> dict[str, Any]:
    """By the adapter's name."""
    return getattr(model, "peft_config", {})


def refuse_unfit(model: nn.Module) -> None:
    """Raise for the methods that packed rows would change, and that a small example need not show."""
    for adapter, config in configs(model).items():
        if getattr(config, "target_modules_to_tie", None):
            raise Error(
                f"With `ensure_weight_tying`, the adapter {adapter!r} has two parameters on one block of memory, "
                "which a pipeline would train apart. Turn that off, or tie the embedding through `modules_to_save`."
            )
        if getattr(config, "alora_invocation_tokens", None):
            cause = "aLoRA begins at a row's last invocation, so a token's result depends on later tokens"
        elif config.peft_type == "LILY":
            cause = "Lily mixes its experts by a mean over all tokens of a batch"
        else:
            continue
        raise Error(f"The adapter {adapter!r} cannot run on packed rows: {cause}. Use fp.from_module.")


def refuse_lost_buffers(model: nn.Module) -> None:
    """Raise if an adapter has a buffer that is on the meta device, and that no file can fill."""
    saved = model.state_dict().keys() if configs(model) else ()
    for name, buffer in model.named_buffers():
        if buffer.is_meta and owns(model, name) and name not in saved:
            raise _needs_weights(configs(model).values(), f"its buffer {name!r} has no values, and is not saved")


@contextmanager
def on_meta(methods: Iterable[Any]) -> Iterator[None]:
    """For calls of peft on a model without weights. `methods` are the adapters' configs."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError) as error:
        raise _needs_weights(methods, f"it raises {type(error).__name__}") from error


def _needs_weights(methods: Iterable[Any], cause: str) -> Error:
    return Error(
        f"peft's {' and '.join(each.peft_type.value for each in methods)} does not work on the meta device: {cause}. "
        "Load the base model with from_pretrained, add the adapter with get_peft_model or "
        "PeftModel.from_pretrained(..., is_trainable=True), and pass that model."
    )


def owns(model: nn.Module, name: str) -> bool:
    """Whether an adapter owns the tensor of this name."""
    return not configs(model).keys().isdisjoint(name.split("."))


def plain_name(name: str) -> str:
    """The name that a tensor had before peft wrapped its module."""
    return _WRAPPERS.sub("", name)


def is_copy(name: str) -> bool:
    """Whether it is a trained copy of a tensor of the base model."""
    return ".modules_to_save." in name


def meta_state(model: nn.Module) -> dict[str, Tensor]:
    """The model's `state_dict` without values. No two entries are one tensor."""
    return {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in model.state_dict().items()}


def stored_names(model: nn.Module, adapter: str, embeddings: Any = False) -> dict[str, str]:
    """From each name in the adapter's file to the model's. `embeddings` is peft's `save_embedding_layers`."""
    from peft import get_peft_model_state_dict

    tensors = meta_state(model)
    names = {id(x): name for name, x in tensors.items()}
    stored = get_peft_model_state_dict(model, tensors, adapter, save_embedding_layers=embeddings)
    return {name: names[id(x)] for name, x in stored.items() if id(x) in names}


def take(model: nn.Module, stored: dict[str, Source]) -> dict[str, Source]:
    """Remove an adapter's tensors from `stored`, and return them by the model's names. They are its first adapter's."""
    given = [name for name in stored if name.startswith(PREFIX)]
    if not given or not configs(model):
        return {}
    names = {name: name for name in model.state_dict()} | _first_names(model)
    for name in (name for name in given if name.removeprefix(PREFIX) not in names):
        raise Error(f"The model has no place for {stored[name].place}. Build it with that adapter's {CONFIG}.")
    return {names[name.removeprefix(PREFIX)]: stored.pop(name) for name in given}


def _first_names(model: nn.Module) -> dict[str, str]:
    with on_meta(configs(model).values()):
        return stored_names(model, next(iter(configs(model))))


def refuse_unfilled(model: nn.Module, found: Collection[str], from_file: bool) -> None:
    """Raise if all that is missing are adapters' tensors. Those that an adapter's file should have are its fault."""
    if not configs(model):
        return
    tensors = model.state_dict(keep_vars=True)
    filled = {id(tensors[name]) for name in chain(found, _first_names(model).values() if from_file else ())}
    missing = [name for name, x in tensors.items() if id(x) not in filled]
    if missing and all(owns(model, name) for name in missing):
        raise _needs_weights(configs(model).values(), f"{missing[0]!r} comes from no file, nor from its layer alone")


def initialised(model: nn.Module, found: Mapping[str, Source], key: int, fresh: bool) -> dict[str, Source]:
    """The base model's sources as peft leaves them, and with `fresh` those of new adapters.

    peft adapts one layer at a time, which has its real weights: DoRA reads them, and PiSSA changes them too.
    """
    result, adapt = dict(found), lru_cache(1)(partial(_adapted, model, found, key))
    for path, layer in _layers(model):
        tensors = layer.state_dict(prefix=f"{path}.")
        if {plain_name(name) for name in tensors if name in found} >= _base_names(path, layer):
            for name in (name for name in tensors if fresh or name in found):
                like, place = (found[name].meta(), found[name].place) if name in found else (tensors[name], repr(name))
                result[name] = Source.later(like, place, partial(adapt, path), name)
    return result


def _base_names(path: str, layer: Any) -> set[str]:
    return set(layer.get_base_layer().state_dict(prefix=f"{path}."))


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost adapted layers, of the methods that share nothing between layers."""
    if configs(model):
        from peft import PEFT_TYPE_TO_TUNER_MAPPING as TUNERS
        from peft.tuners.tuners_utils import BaseTunerLayer

        if not any(getattr(TUNERS[each.peft_type], "uses_shared_state", False) for each in configs(model).values()):
            for path, part in model.named_modules():
                if isinstance(part, BaseTunerLayer) and not _WRAPPERS.search(f"{path}."):
                    yield path, part


def _adapted(model: nn.Module, found: Mapping[str, Source], key: int, path: str) -> dict[str, Tensor]:
    """The tensors of the layer at `path`, from a model that has only that layer."""
    from peft import inject_adapter_in_model

    layer: Any = model.get_submodule(path)
    names = layer.state_dict(prefix=f"{path}.").keys()
    values = {plain_name(name).removeprefix(f"{path}."): found[name].whole() for name in names & found.keys()}
    part = copy.deepcopy(layer.get_base_layer())
    try:
        part.load_state_dict({name: x.to(wide(x.dtype)) for name, x in values.items()}, assign=True)
    except RuntimeError as error:
        raise Error(f"The files do not fit the layer {path!r}: {error}") from error
    for name in reversed(path.split(".")):
        child, part = part, nn.Module()
        part.add_module(name, child)
    with keys.borrowed(cpu := torch.device("cpu")) as generators, cpu, warnings.catch_warnings(action="ignore"):
        keys.seed_all(generators, keys.derive("adapter", key, path))
        for adapter, config in configs(model).items():
            if any(adapter in name.split(".") for name in names):
                own = replace(copy.deepcopy(config), **{name: None for name in _BEYOND_A_LAYER if name in vars(config)})
                inject_adapter_in_model(own, part, adapter)
    return dict(part.state_dict())
