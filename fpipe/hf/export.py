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
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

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
from fpipe.hf import adapters
from fpipe.hf.reading import file_of, progress
from fpipe.modules.parameters import wraps
from fpipe.pipeline import Pipeline

T = TypeVar("T")
Conversion = Callable[[dict[str, Tensor]], dict[str, Tensor]]
_WEIGHTS = re.compile(r"model((-[0-9a-f]{8})?-\d{5}-of-\d{5})?\.safetensors")
_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_PACKED = torch.int8, torch.uint8


def save_pretrained(
    pipe: Pipeline, params: Mapping[str, Any], folder: str | os.PathLike[str], model: nn.Module
) -> None:
    """Write a folder for `from_pretrained`, or for a model of peft an adapter's. All ranks make the call.

    Process 0 gets one layer at a time, and writes it. A model that the folder has is replaced once the new one is
    whole, and other files stay.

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
    folder, is_writer = Path(folder).resolve(), pipe.world.process == 0
    paths = _paths(model, params)

    def on_writer(step: Callable[..., T], *args: Any) -> T:
        """What `step` gives in process 0. If it fails, all processes raise."""
        run = partial(step, *args) if is_writer else lambda: None
        with pipe.world.guard():
            result: T = together(pipe.world, f"Cannot export to {folder}", "save_pretrained", run)[1][0]
        return result

    def gathered(names: Iterable[str]) -> dict[str, Tensor]:
        for name in (name for name in names if name not in paths):
            raise Error(f"The parameters lack {name!r}. If the model has state, pass `params | state`.")
        tensors: dict[str, Tensor] = pipe.gather({name: params[paths[name]] for name in names}, to=0)
        return tensors

    with ExitStack() as stack:
        replacement = on_writer(_begin, model, folder, stack)
        draft = replacement.draft
        if adapters.configs(model):
            on_writer(_write_adapter, model, draft, gathered(on_writer(_adapter_names, model, params)))
        else:
            convert = _conversion(model)
            layers, expected = on_writer(_layers, model, convert)
            token = secrets.token_hex(4)  # so that a reader of the old index finds none of the new files
            for number, names in enumerate(progress(layers, "Writing weights") if is_writer else layers, 1):
                file = draft / f"model-{token}-{number:05}-of-{len(layers):05}.safetensors"
                on_writer(_write_layer, convert, file, gathered(names))
            on_writer(_describe, model, draft, expected)
        on_writer(_copy_tokenizer, model, draft, folder)
        on_writer(_commit, replacement)


def _paths(model: nn.Module, params: Collection[str]) -> dict[str, str]:
    """From each name of the model's tensors to its key in `params`, which has a tied one only once."""
    tensors = model.state_dict(keep_vars=True)
    keys = {id(x): name for name, x in tensors.items() if name in params}
    return {name: keys[id(x)] for name, x in tensors.items() if id(x) in keys}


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
    if left_out := sorted(
        name for name in trained - saved if adapters.configs(model).keys().isdisjoint(name.split("."))
    ):
        warnings.warn(f"peft leaves out the trained {left_out}. Name their modules in `modules_to_save`.", stacklevel=1)
    return sorted(saved | trained)


def _write_adapter(model: Any, draft: Path, tensors: Mapping[str, Tensor]) -> None:
    model.save_pretrained(draft, state_dict=adapters.meta_state(model) | dict(tensors))


def _layers(model: Any, convert: Conversion) -> tuple[list[list[str]], set[str]]:
    """The names to save, layer by layer, and the names that the files will have."""
    if hasattr(model, "hf_quantizer") or any(wraps(type(x)) or x.dtype in _PACKED for x in model.parameters()):
        raise Error("The model is quantised, so only an adapter of it can be exported.")
    tensors = adapters.meta_state(model)
    tensors = {name: x for name, x in tensors.items() if name not in (model._keys_to_ignore_on_save or ())}
    tensors, layers = remove_tied_weights_from_state_dict(tensors, model), defaultdict(list)
    for name in tensors:
        numbered = re.match(r"(.*?\.)?\d+\.", name)
        layers[numbered[0] if numbered else ".".join(name.split(".")[:-2])].append(name)
    return list(layers.values()), set(convert(tensors))


def _conversion(model: Any) -> Conversion:
    """From the model's tensors to the stored ones. Left to itself, transformers would walk all modules in each call."""
    model = copy.copy(model)
    if getattr(model, "_weight_conversions", None) is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    return partial(revert_weight_conversion, model) if model._weight_conversions else dict


def _write_layer(convert: Conversion, file: Path, tensors: dict[str, Tensor]) -> None:
    save_file(files.storable(convert(tensors)), file, {"format": "pt"})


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
    weights = [file.name for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)]
    replacement.commit(weights if (draft / INDEX).exists() else [])
