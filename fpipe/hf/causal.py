"""`causal_lm`: a stock language model as stages for the microbatches of `pack`."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from fpipe.core.stage import Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.hf.adapters import on_meta, refuse_lost_buffers, refuse_unfit
from fpipe.hf.export import save_pretrained
from fpipe.hf.generation import checked, first_number, generate
from fpipe.hf.head import Loss, cross_entropy, head_and_loss
from fpipe.hf.reading import base_of_adapter
from fpipe.hf.sampling import Sampling
from fpipe.hf.stages import ModelStages, cut, sharing_weights
from fpipe.hf.trial import Findings, examine
from fpipe.modules import meta_parameters
from fpipe.pipeline import Pipeline
from fpipe.pipeline.calls import integer_key

_MAPPED = "bitsandbytes", "torchao"  # the quantisations that `from_pretrained` leaves in their files


@dataclass(frozen=True, repr=False, eq=False)
class CausalLM:
    """What `causal_lm` returns.

    Args:
        scoring: The stages without the loss. The last one returns the log-probability of each term.
        loss: As for `causal_lm`.
        params: A flat dict with a whole tensor for each of the model's own names, as `from_module` makes it.
        model: The model, unchanged. One from a name has its parameters on the meta device, unless it is quantised.
        source: The hub name or folder that has the weights, or None if a model was given.
        evaluated: Gives the model's stages in eval mode, for `generate`.
    """

    scoring: tuple[Stage, ...]
    loss: Loss
    params: dict[str, Tensor]
    model: nn.Module
    source: str | None
    evaluated: Callable[[], ModelStages]

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """For `Pipeline` or `plan`. They take the microbatches of `pack`, and cost about the same."""
        *body, last = self.scoring
        return *body, replace(last, fn=partial(head_and_loss, last.fn, self.loss))

    def generate(
        self,
        pipe: Pipeline,
        params: Tree,
        prompts: Iterable[Iterable[int]],
        *,
        max_new_tokens: int,
        stop: Iterable[int] | None = None,
        key: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> list[list[int]]:
        """Each prompt's new tokens, with dropout off. All ranks make the call, and get the result.

        Args:
            pipe: A pipeline of these stages.
            params: This rank's part of the parameters.
            prompts: Lists of token ids, of any lengths. All ranks of a replica pass the same.
            max_new_tokens: The most that a prompt gets.
            stop: The tokens that end an answer, as its last one. By default, the model's `eos_token_id`.
            key: An integer under which tokens are sampled. Without one, the most likely token is taken.
            temperature: Divides the logits.
            top_k: Samples only from this many of the most likely words.
            top_p: Samples only from the fewest of those whose probabilities reach this sum.
        """
        with pipe.world.guard():  # One replica may have a mistake that the others lack.
            sampling = Sampling(integer_key(key), temperature, top_k, top_p)
            request = checked(self.model, prompts, max_new_tokens, stop, sampling)
            first = first_number(pipe.world, request)
        return generate(self.evaluated(), pipe, params, request, first)

    def with_loss(self, loss: Loss) -> "CausalLM":
        """The same model with another loss. Under the same cut and placement, both take the same sharded parameters.

        Args:
            loss: As for `causal_lm`.
        """
        return replace(self, loss=_checked(loss))

    def load(self, pipe: Pipeline, *, key: int = 0) -> Tree:
        """This rank's part of the parameters: the model's own if it has any, or else those of its folder or hub name.

        Args:
            pipe: A pipeline of these stages.
            key: An integer that sets the random numbers of new adapters.
        """
        if not any(leaf.is_meta for leaf in self.params.values()):
            return pipe.shard(self.params)
        if not (source := self.source or getattr(self.model, "name_or_path", None)):
            raise Error("The model has no weights, and its config names none. Use pipe.init(lm.params, source).")
        return pipe.init(self.params, source, key=key)

    def save_pretrained(self, pipe: Pipeline, params: Tree, folder: str | os.PathLike[str]) -> None:
        """Write a folder for `from_pretrained`, as `hf.save_pretrained` does.

        Args:
            pipe: A pipeline of these stages.
            params: This rank's part of the parameters.
            folder: It is made if need be.
        """
        save_pretrained(pipe, params, folder, self.model)


@torch.inference_mode(False)
def causal_lm(
    source: str | os.PathLike[str] | nn.Module,
    *,
    loss: Loss | None = None,
    dtype: torch.dtype = torch.float32,
    slices: int | None = None,
) -> CausalLM:
    """Cut a causal language model into stages that take the microbatches of `fp.pack`.

    Args:
        source: A hub name or a folder, whose weights are not loaded yet, or a model of `transformers` or `peft`.
        loss: `loss(log_probs, microbatch)` returns what a last stage returns. It gets a log-probability for each term.
            The default is the model's own, `cross_entropy`.
        dtype: That of a model which is built from a name.
        slices: How many stages the head takes. By default, each costs about as much as a block.
    """
    if slices is not None and (type(slices) is not int or slices < 1):
        raise Error(f"causal_lm's `slices` must be a positive integer or None, not {slices!r}.")
    if isinstance(source, nn.Module):
        model, name = source, None
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        model = _model_at(name, dtype)
    else:
        raise Error(f"causal_lm takes a hub name, a folder or a model, not {type(source).__name__}.")
    if not hasattr(model, "generate") or getattr(model.config, "is_encoder_decoder", False):
        raise Error(f"{type(model).__name__} is no causal language model. Use AutoModelForCausalLM or fp.from_module.")
    refuse_unfit(model)
    refuse_lost_buffers(model)
    loss = _own_loss(model) if loss is None else _checked(loss)
    found = examine(model)
    parts = cut(model, found, slices)
    in_eval_mode = sharing_weights(model).eval() if any(part.training for part in model.modules()) else None
    evaluated = cache(lambda: parts if in_eval_mode is None else _cut_again(in_eval_mode, slices))
    if notes := " ".join(_notes(found)):
        warnings.warn(f"{type(model).__name__}: {notes}", stacklevel=3)
    return CausalLM(tuple(parts.scoring), loss, parts.params, model, name, evaluated)


@torch.inference_mode(False)
def _cut_again(model: nn.Module, slices: int | None) -> ModelStages:
    return cut(model, examine(model), slices)


def _own_loss(model: Any) -> Loss:
    config = model.config.get_text_config()
    if getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", True):
        raise Error(
            f"With `output_router_logits`, {type(model).__name__} adds its routers' auxiliary loss, which packed "
            "rows cannot give. Pass `loss=hf.cross_entropy` to train without it, or use fp.from_module to keep it."
        )
    return cross_entropy


def _checked(loss: Loss) -> Loss:
    if not callable(loss):
        raise Error(f"A loss is a function of the log-probabilities and the microbatch, not {loss!r}.")
    return loss


def _notes(found: Findings) -> Iterator[str]:
    if found.obstacle:
        yield f"Rows run whole and share no prefixes, since {found.obstacle}."
    if not found.softmax:
        yield "The head runs whole, since it is more than a linear layer with a scale and a cap."


def _model_at(name: str, dtype: torch.dtype) -> Any:
    """It takes no memory: its parameters are on the meta device, or if they are quantised, mapped from the files."""
    if not (base_name := base_of_adapter(name)):
        return _base_at(name, dtype)
    from peft import PeftConfig, PeftModel, get_peft_model

    if hasattr(base := _base_at(base_name, dtype), "hf_quantizer"):
        return PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu").eval()
    adapter: Any = PeftConfig.from_pretrained(name)
    adapter.inference_mode = False
    with meta_parameters(), on_meta([adapter]):
        return get_peft_model(base, adapter).eval()


def _base_at(name: str, dtype: torch.dtype) -> Any:
    config = AutoConfig.from_pretrained(name)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") in _MAPPED:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="cpu")
    with meta_parameters():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    for pattern, wider in model._get_dtype_plan(dtype).items():  # what from_pretrained keeps in float32
        for x in (x for path, x in model.state_dict(keep_vars=True).items() if fnmatchcase(path, f"*{pattern}*")):
            x.data = x.data.to(wider) if x.is_floating_point() else x.data
    with suppress(OSError):  # It has none.
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model.eval()
