"""`save_pretrained`: from the ranks' parameters to a folder that `from_pretrained` loads."""

import copy
import json
import math
import os
import re
import secrets
import shutil
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME as INDEX

from fpipe.checkpoint import files
from fpipe.checkpoint.replacing import Replacement
from fpipe.checkpoint.together import together
from fpipe.errors import Error
from fpipe.hf import adapters, shards
from fpipe.hf.reading import file_of, progress
from fpipe.hf.shards import Layer, WeightFile
from fpipe.modules.parameters import wraps
from fpipe.pipeline import Pipeline

T = TypeVar("T")
Conversion = Callable[[dict[str, Tensor]], dict[str, Tensor]]
_WEIGHTS = re.compile(r"model((-[0-9a-f]{8})?-\d{5}-of-\d{5})?\.safetensors")
_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_PACKED = torch.int8, torch.uint8
_METADATA = {"format": "pt"}


def save_pretrained(
    pipe: Pipeline, params: Mapping[str, Any], folder: str | os.PathLike[str], model: nn.Module
) -> None:
    """Write a folder for `from_pretrained`, or for a model of peft an adapter's. All ranks make the call.

    Only process 0 needs the folder. Others that can see it write their own layers. A model that the folder has is
    replaced once the new one is whole, and other files stay.

    Args:
        pipe: The pipeline of the model's stages.
        params: This rank's part of the parameters. If the model has state, pass `params | state`.
        folder: It is made if need be.
        model: What `from_module` was given. Its own weights are not used, so it may be on the meta device.
    """
    if not isinstance(model, PreTrainedModel) and not adapters.configs(model):
        raise Error(f"save_pretrained takes a model of transformers or peft last, not {type(model).__name__}.")
    if not isinstance(params, Mapping):
        raise Error(f"save_pretrained takes the dict that pipe.shard or pipe.init gave, not {type(params).__name__}.")
    folder = Path(folder).resolve()
    export = _Export(pipe, _by_name(model, params), folder)
    with ExitStack() as stack:
        replacement = export.on_first(_begin, model, folder, stack)
        draft = replacement.draft
        if adapters.configs(model):
            names = export.on_first(_adapter_names, model, params)
            export.on_first(_write_adapter, model, draft, export.gathered(names))
        else:
            _write_model(export, model, draft)
        export.on_first(_copy_tokenizer, model, draft, folder)
        export.on_first(_commit, replacement)


@dataclass(frozen=True)
class _Export:
    """One process's part in an export. `leaves` has its parameters under each of their names in the model."""

    pipe: Pipeline
    leaves: Mapping[str, Any]
    folder: Path

    @property
    def process(self) -> int:
        return self.pipe.world.process

    def on_all(self, step: Callable[..., T], *args: Any) -> list[T]:
        """What `step` gives in each process. If it fails in one, all raise."""
        world = self.pipe.world
        with world.guard():
            return together(world, f"Cannot export to {self.folder}", "save_pretrained", partial(step, *args))[1]

    def on_first(self, step: Callable[..., T], *args: Any) -> T:
        """What `step` gives in process 0, which alone runs it."""
        return cast(T, self.on_all(lambda: None if self.process else step(*args))[0])

    def own(self, names: Collection[str]) -> dict[str, Any]:
        for name in names:
            if name not in self.leaves:
                raise Error(f"The parameters lack {name!r}. If the model has state, pass `params | state`.")
            if isinstance(leaf := self.leaves[name], Tensor) and leaf.is_meta:
                raise Error(f"{name!r} is on the meta device. Pass the parameters that lm.load or pipe.init gave.")
        return {name: self.leaves[name] for name in names}

    def gathered(self, names: Collection[str]) -> dict[str, Tensor]:
        """In process 0. The others get none."""
        self.on_all(lambda: len(self.own(names)))
        return self.pipe.gather(self.own(names), to=0) or {}


def _write_model(export: _Export, model: nn.Module, draft: Path) -> None:
    convert = _conversion(model)
    layers, expected = export.on_first(_layers, model, convert)
    mark = export.on_first(_mark, draft)
    rounds = shards.rounds(layers, export.on_all(_writable, export, layers, mark), mark.name)
    for each in rounds if export.process else progress(rounds, "Writing weights"):
        _write_round(export, convert, draft, each)
    export.on_first(mark.unlink)
    export.on_first(_describe, model, draft, expected)


def _mark(draft: Path) -> Path:
    """A process that sees this file can write to the draft. Its name begins those of the weights' files.

    The name is new, so that a reader of the old index finds none of the new files.
    """
    (mark := draft / f"model-{secrets.token_hex(4)}").touch()
    return mark


def _writable(export: _Export, layers: Sequence[Layer], mark: Path) -> set[int]:
    """The layers that this process has whole, if it can write to the draft."""
    whole = [all(type(x) in (Tensor, nn.Parameter) for x in export.own(layer.names).values()) for layer in layers]
    return {number for number, is_whole in enumerate(whole) if is_whole} if os.access(mark, os.W_OK) else set()


def _write_round(export: _Export, convert: Conversion, draft: Path, round_: Sequence[WeightFile]) -> None:
    name, tensors = "", {}
    for file in round_:
        if file.holder is None:
            name, tensors = file.name, export.gathered(file.tensors)
        elif file.holder == export.process:
            name, tensors = file.name, export.own(file.tensors)
    export.on_all(_write_file, convert, draft / name, tensors)


def _by_name(model: nn.Module, params: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves under all names of the model's tensors. `params` has a tied one only once."""
    tensors = model.state_dict(keep_vars=True)
    keys = {id(x): name for name, x in tensors.items() if name in params}
    return {name: params[keys[id(x)]] for name, x in tensors.items() if id(x) in keys}


def _begin(model: nn.Module, folder: Path, stack: ExitStack) -> Replacement:
    replacement = Replacement.begin(folder, (CONFIG_NAME, adapters.CONFIG), stack)
    if (folder / adapters.CONFIG).exists() and not adapters.configs(model):
        raise Error("It has an adapter, which from_pretrained would put on top of the model. Choose another folder.")
    return replacement


def _adapter_names(model: nn.Module, params: Collection[str]) -> list[str]:
    """Those of the tensors that peft saves."""
    trained = {name for name, param in model.named_parameters() if param.requires_grad and name in params}
    with warnings.catch_warnings(action="ignore"):  # It repeats them when it writes.
        saved = {x for each in adapters.configs(model) for x in adapters.stored_names(model, each, "auto").values()}
    if left_out := sorted(name for name in trained - saved if not adapters.owns(model, name)):
        warnings.warn(f"peft leaves out the trained {left_out}. Name their modules in `modules_to_save`.", stacklevel=1)
    return sorted(saved | trained)


def _write_adapter(model: Any, draft: Path, tensors: Mapping[str, Tensor]) -> None:
    model.save_pretrained(draft, state_dict=adapters.meta_state(model) | dict(tensors))


def _layers(model: Any, convert: Conversion) -> tuple[list[Layer], set[str]]:
    """The layers to save, and the names that the files will have."""
    if hasattr(model, "hf_quantizer") or any(wraps(type(x)) or x.dtype in _PACKED for x in model.parameters()):
        raise Error("The model is quantised, so only an adapter of it can be exported.")
    tensors = adapters.meta_state(model)
    tensors = {name: x for name, x in tensors.items() if name not in (model._keys_to_ignore_on_save or ())}
    tensors, layers = remove_tied_weights_from_state_dict(tensors, model), defaultdict(list)
    for name in tensors:
        numbered = re.match(r"(.*?\.)?\d+\.", name)
        layers[numbered[0] if numbered else ".".join(name.split(".")[:-2])].append(name)
    return [Layer(names, sum(tensors[x].nbytes for x in names)) for names in layers.values()], set(convert(tensors))


def _conversion(model: Any) -> Conversion:
    """From the model's tensors to the stored ones. Left to itself, transformers would walk all modules in each call."""
    model = copy.copy(model)
    if getattr(model, "_weight_conversions", None) is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    return partial(revert_weight_conversion, model) if model._weight_conversions else dict


def _write_file(convert: Conversion, file: Path, tensors: Mapping[str, Tensor]) -> None:
    if tensors:
        save_file(files.storable(convert({name: x.detach().cpu() for name, x in tensors.items()})), file, _METADATA)
        files.sync(file)


def _describe(model: Any, draft: Path, expected: set[str]) -> None:
    """Write the index and the configs."""
    stored = [each for file in sorted(draft.iterdir()) for each in files.contents(file).values()]
    if sorted(each.name for each in stored) != sorted(expected):
        raise Error("The model's conversions span layers. Use pipe.gather, and the model's own save_pretrained.")
    sizes: Counter[torch.dtype] = Counter()
    for each in stored:
        sizes[each.dtype] += math.prod(each.shape) * each.dtype.itemsize
    index = {"metadata": {"total_size": sizes.total()}, "weight_map": {each.name: each.file.name for each in stored}}
    (draft / INDEX).write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(model.config)
    vars(config).pop("transformers_weights", None)  # the name of the source's file
    config.architectures = [type(model).__name__]
    config.dtype = next(dtype for dtype, _ in sizes.most_common() if dtype.is_floating_point)
    config.save_pretrained(draft)
    if model.can_generate():
        is_default = model.generation_config == type(model.generation_config).from_model_config(model.config)
        if is_default and (file := _source_file(model, GENERATION_CONFIG_NAME)):  # It was built from a config alone.
            shutil.copyfile(file, draft / GENERATION_CONFIG_NAME)
        else:
            model.generation_config.save_pretrained(draft)


def _source_file(model: Any, name: str) -> str | None:
    """A file of the folder or hub name that the model came from, unless that is gone."""
    try:
        return file_of(model.name_or_path, name) if model.name_or_path else None
    except (OSError, ValueError):
        return None


def _copy_tokenizer(model: Any, draft: Path, folder: Path) -> None:
    """One that the folder has already stays, since it may have been given more tokens."""
    if any((folder / name).exists() for name in _TOKENIZER) or not any(_source_file(model, x) for x in _TOKENIZER):
        return
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except Exception as error:  # such as a missing package, which must not cost the weights
        warnings.warn(f"The tokenizer of {model.name_or_path} is left out of {folder}: {error}", stacklevel=1)
    else:
        tokenizer.save_pretrained(draft)


def _commit(replacement: Replacement) -> None:
    folder, draft = replacement.folder, replacement.draft
    if (folder / "README.md").exists():
        (draft / "README.md").unlink(missing_ok=True)
    replacement.commit(_weights_in(folder) if (draft / INDEX).exists() else [])


def _weights_in(folder: Path) -> list[str]:
    """The files of the model that a folder has, and of those before it that are named alike."""
    indexed = set()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # It has no index, or a damaged one.
        indexed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    return [file.name for file in folder.glob("*.safetensors") if file.name in indexed or _WEIGHTS.fullmatch(file.name)]
