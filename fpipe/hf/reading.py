"""Lets `pipe.init` read what `from_pretrained` reads. The conversions are those of `transformers`."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, utils
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from fpipe.checkpoint.initial import drawn
from fpipe.checkpoint.sources import Source
from fpipe.errors import Error
from fpipe.hf import adapters

ConversionInputs = Sequence[tuple[str, str, Source]]  # of one conversion: each one's stored name, pattern and values


@dataclass(frozen=True)
class ModelReader:
    """The `Reader` of a module that is or has models of `transformers`. Its parameters are on the meta device."""

    module: nn.Module

    def folders(self, places: Sequence[str | Path], alone: bool) -> list[Path]:
        folders = [Path(x) if isinstance(x, Path) or Path(x).exists() else _download(x) for x in places]
        adapter = folders[0] / adapters.WEIGHTS
        if alone and adapter.exists() and (base := base_of_adapter(adapter.parent)):
            return [*self.folders([base], False), adapter]
        return list(map(_weights_at, folders))

    def convert(self, stored: Mapping[str, Source], root: str, key: int, fresh: bool) -> dict[str, Source]:
        result = dict(stored)
        for name, model in _models_in(self.module, root):
            outer = name.removesuffix(adapters.PREFIX)
            given = {path.removeprefix(outer): result.pop(path) for path in list(result) if path.startswith(outer)}
            tuned = adapters.take(model, given)
            found, unused = _found(model, given, key)
            found = adapters.initialised(model, found, key, fresh and not tuned) | tuned
            if fresh:
                adapters.refuse_unfilled(model, found, from_file=bool(tuned))
            result |= {outer + path: source for path, source in unused.items()}
            result |= {name + path: source for path, source in found.items()}
        return result

    def progress(self, paths: Sequence[str]) -> Iterable[str]:
        return progress(paths, "Loading weights")


def progress(items: Sequence[Any], title: str) -> Iterable[Any]:
    """A bar, unless those of `transformers` are turned off."""
    bar: Iterable[Any] = utils.logging.tqdm(items, desc=title)
    return bar


def file_of(source: str | Path, name: str) -> str | None:
    """A file of a folder or of a model on the hub, if it has one."""
    return utils.hub.cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def base_of_adapter(source: str | Path) -> str | None:
    """If `source` has an adapter: the name of the model that it was made for, or `source` if that has a model too."""
    if not (config := file_of(source, adapters.CONFIG)):
        return None
    has_base = any(map(Path.exists, Path(config).parent.glob("model*.safetensors")))
    return str(source) if has_base else json.loads(Path(config).read_bytes()).get("base_model_name_or_path")


def _weights_at(place: Path) -> Path:
    """A folder's config may name the file or index that `from_pretrained` takes."""
    config = place / utils.CONFIG_NAME
    name = json.loads(config.read_bytes()).get("transformers_weights") if config.is_file() else None
    return place / name if name else place


def _download(name: str) -> Path:
    try:
        if file := file_of(name, utils.SAFE_WEIGHTS_NAME):
            return Path(file).parent
        if file := file_of(name, utils.SAFE_WEIGHTS_INDEX_NAME):
            utils.hub.get_checkpoint_shard_files(name, file)  # type: ignore[no-untyped-call]
        elif file := file_of(name, adapters.WEIGHTS):
            file_of(name, adapters.CONFIG)
    except (OSError, ValueError) as error:
        raise Error(f"{name!r} is no file or folder, and the hub does not give it: {error}") from error
    if not file:
        raise Error(f"{name!r} has no safetensors files. Load it with from_pretrained, and save it to a folder.")
    return Path(file).parent


def _models_in(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """The outermost models, each with the prefix of its tensors' names."""
    if isinstance(module, PreTrainedModel):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _models_in(child, f"{prefix}{name}.")


def _found(model: Any, stored: Mapping[str, Source], key: int) -> tuple[dict[str, Source], dict[str, Source]]:
    """The sources by the model's names, and those that it neither has nor says that it ignores."""
    tensors = model.state_dict(keep_vars=True)
    plain = {adapters.plain_name(name): x for name, x in tensors.items() if not adapters.is_copy(name)}
    sources = dict(_converted(model, plain, stored))
    by_tensor = {id(plain[name]): source for name, source in sources.items() if name in plain}
    missing = {name for name, x in plain.items() if id(x) not in by_tensor}
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=sources.keys() - plain.keys())
    model._adjust_missing_and_unexpected_keys(report)
    optional, found = missing - report.missing_keys, {}
    for name, x in tensors.items():
        if (own := adapters.plain_name(name)) in sources:
            found[name] = sources[own]
        elif adapters.is_copy(name) and id(plain.get(own)) in by_tensor:  # of a tied weight
            found[name] = by_tensor[id(plain[own])]
        elif own in optional:
            found[name] = drawn(partial(_default, model), name, key, tuple(x.shape), x.dtype)
    return found, {name: sources[name] for name in report.unexpected_keys if name in sources}


def _converted(model: Any, tensors: Mapping[str, Tensor], stored: Mapping[str, Source]) -> Iterator[tuple[str, Source]]:
    """Rename each stored tensor. Converters run on meta tensors now, and on the values of each result that is read."""
    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, conversions.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, conversions.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known, groups = (model.base_model_prefix, dict(tensors)), defaultdict(list)
    for name in sorted(stored, key=conversions.dot_natural_key):
        target, pattern = conversions.rename_source_key(name, renamings, converters, *known)
        if target not in tensors and name in tensors:
            target, pattern = name, None
        if pattern and target in tensors:
            groups[target].append((name, pattern, stored[name]))
        else:
            yield name if pattern else target, stored[name]
    for target, inputs in groups.items():
        run = partial(_convert, model, by_pattern[inputs[0][1]], target, inputs)
        for name, like in run(dry=True).items():
            yield name, Source.later(like, f"{name!r}, converted from {inputs[0][2].place},", run, name)


def _convert(model: Any, converter: Any, target: str, inputs: ConversionInputs, dry: bool = False) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for name, pattern, source in inputs:
        converter.add_tensor(target, name, pattern, source.meta() if dry else source.whole)
    try:
        results = converter.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        raise Error(f"Cannot make {target!r} from {inputs[0][2].place} and those beside it: {error}") from error
    return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def _default(model: Any, name: str, blank: Tensor) -> Tensor:
    """The values of a tensor that the model's files need not have, such as a table of sines."""
    path, _, own = name.rpartition(".")
    part = model.get_submodule(path)
    if getattr(part, own).is_meta:
        part = copy.deepcopy(part).to_empty(device="cpu", recurse=False)
        getattr(part, own).fill_(torch.nan if blank.is_floating_point() else 0)
        model._init_weights(part)
    tensor: Tensor = getattr(part, own)
    return tensor
