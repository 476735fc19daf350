"""Runs a model on a small example, to find its blocks, the form of its head, and whether it can run in pieces."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fpipe.core import keys
from fpipe.errors import Error
from fpipe.hf.attention import Mask, WithPast, attending, replace_attention
from fpipe.hf.decoder import end_at_head, forward, head_of, private_copy
from fpipe.layers.logits import Softmax
from fpipe.modules.parameters import wraps

# Two rows with a common prefix. As pieces, that is a chain of two, and the rest of both rows is its child.
EXAMPLE = (5, 3, 4, 7, 6, 3, 7, 4, 5, 6, 4, 3), (5, 3, 4, 7, 6, 3, 7, 6, 3, 5, 7, 5)
_SHARED = 7
_PIECES = (1, 0, 4), (1, 4, _SHARED), (2, _SHARED, 12)  # rows, start and stop
_STEP = 16  # elements between the rows of a random weight that overlap


class Findings(NamedTuple):
    """What the example showed."""

    blocks: list[str]  # the names of the repeated modules
    softmax: Softmax | None  # what follows the head's product; None if the head is anything else
    obstacle: str | None  # why rows cannot run in pieces


def examine(model: Any) -> Findings:
    """Compare the model with itself in pieces. It gets random weights, since its own may be absent or hide a fault."""
    device = next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))
    in_float32 = all(map(_is_plain, model.parameters())) and "flash" not in str(model.config._attn_implementation)
    tolerance = 5e-2 if not in_float32 else 2e-4 if device.type == "cpu" else 5e-3  # A GPU may use TF32.
    ids = torch.tensor(EXAMPLE, device=device)
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        keys.borrowed(device) as generators,
        warnings.catch_warnings(action="ignore"),
    ):
        keys.seed_all(generators, 0)
        trial = private_copy(model, _random_weights(model, device, torch.float32 if in_float32 else None))
        training = {part: part.training for part in trial.modules()}
        blocks, softmax = _look(trial.eval(), ids)
        if softmax:
            end_at_head(trial)
        whole = forward(trial, {"input_ids": ids}, positions=False)
        # In fewer bits, another shape may round otherwise, and so choose other experts.
        start = forward(trial, {"input_ids": ids[1:, :_SHARED]}, positions=False) if in_float32 else whole[1:, :_SHARED]
        if whole.shape[:2] != ids.shape or _difference(start, whole[:1, :_SHARED]) > max(tolerance, 1e-2):
            raise Error(
                f"{type(model).__name__} is not causal: it needs one result for each token, which does not depend on "
                "later tokens or other rows. If its config has `is_decoder`, set that. Otherwise use fp.from_module."
            )
        try:
            _check_pieces(trial, ids, whole, tolerance, training)
        except Error as error:
            return Findings(blocks, softmax, str(error))
        except Exception as error:
            return Findings(blocks, softmax, f"it raises {type(error).__name__} in pieces")
    return Findings(blocks, softmax, None)


def _is_plain(param: Tensor) -> bool:
    return type(param) is nn.Parameter and param.is_floating_point() and param.itemsize > 1


def _own_handle(param: Tensor) -> Tensor:
    """The same values under another object, since a quantised layer repacks its weight or moves its attributes."""
    if type(param) is nn.Parameter or wraps(type(param)):
        return param
    handle = param.detach().as_subclass(type(param))
    vars(handle).update({key: copy.copy(value) for key, value in vars(param).items()})
    return handle


def _random_weights(model: Any, device: torch.device, dtype: torch.dtype | None) -> dict[int, Tensor]:
    """By id. Matrices are views of one block, as large as the largest of a layer. Tables and experts overlap in it."""
    named = {name: param for name, param in model.named_parameters() if _is_plain(param)}
    params = named.values()
    layers = (param for part in model.modules() if isinstance(part, nn.ModuleList) for param in part.parameters())
    size = max((math.prod(param.shape[-2:]) for param in layers), default=0)
    size = max(size, *(math.prod(param.shape[1:]) + _STEP * sum(param.shape[:1]) for param in params))
    width = next(model.get_input_embeddings().parameters()).shape[-1]
    noise = torch.randn(size + _STEP * len(params), device=device).div_(width**0.5)
    pools = {each: noise.to(each) for each in {dtype or param.dtype for param in params}}

    def fill(number: int, name: str, param: Tensor) -> Tensor:
        pool = pools[dtype or param.dtype]
        if param.ndim < 2:  # Large biases would drown what the tokens say.
            return pool.new_empty(param.shape).uniform_(-0.1, 0.1) + ("bias" not in name.rpartition(".")[2])
        first, *strides = torch.empty(param.shape, device="meta").stride()
        return pool.as_strided(param.shape, (first if param.numel() <= size else _STEP, *strides), _STEP * number)

    weights: dict[int, Tensor] = {id(param): _own_handle(param) for param in model.parameters()}
    for number, (name, param) in enumerate(named.items()):
        weights[id(param)] = nn.Parameter(fill(number, name, param), requires_grad=False)
    for buffer in model.buffers():
        own = torch.ones_like(buffer, device=device) if buffer.is_meta else buffer.clone()
        weights[id(buffer)] = own.to(dtype) if dtype and own.is_floating_point() else own
    return weights


def _look(model: nn.Module, ids: Tensor) -> tuple[list[str], Softmax | None]:
    """The blocks and the softmax. A plain head returns known products, and the logits show what is done to them."""
    sizes: Counter[str] = Counter()
    members: dict[str, dict[str, None]] = {}
    probes: list[Tensor] = []

    def note(name: str, block: nn.Module, *_: object) -> None:
        owner = name.rpartition(".")[0]
        members.setdefault(owner, {})[name] = None
        sizes[owner] += sum(param.numel() for param in block.parameters())

    def probe(h: Tensor) -> Tensor:
        assert isinstance(head, nn.Linear)
        products = torch.randn(*h.shape[:-1], head.out_features, dtype=torch.float32, device=h.device) * 30
        products.view(-1)[:2] = torch.tensor([2.0**-10, 2.0**30])
        probes.append(products.clone())
        return products

    head = head_of(model)
    if type(head) is nn.Linear and all(map(_is_plain, head.parameters())) and not _is_wrapped(head):
        vars(head)["forward"] = probe
    for name, part in model.named_modules():
        if name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList):
            part.register_forward_pre_hook(partial(note, name))
    logits = forward(model, {"input_ids": ids}, positions=False)
    if probes:
        del vars(head)["forward"]
    if not sizes:
        raise Error(f"{type(model).__name__} calls no blocks in an nn.ModuleList. Name its cuts for fp.from_module.")
    blocks = [name for owner, names in members.items() if 2 * sizes[owner] > max(sizes.values()) for name in names]
    blocks = [name for name in blocks if not name.startswith(tuple(f"{other}." for other in blocks))]
    return blocks, _softmax(probes[0], logits) if [each.shape for each in probes] == [logits.shape] else None


def _is_wrapped(module: nn.Module) -> bool:
    return any(value for name, value in vars(module).items() if name == "forward" or name.endswith("_hooks"))


def _softmax(products: Tensor, logits: Tensor) -> Softmax | None:
    """The scale and cap that turn these products into these logits. The first product is tiny, and the second huge."""
    (tiny, huge), (slope, limit) = products.flatten()[:2].tolist(), logits.flatten()[:2].tolist()
    scale = slope / tiny
    cap = limit if 0 < limit < scale * huge / 2 else None
    expected = products * scale if cap is None else (products * scale / cap).tanh() * cap
    return Softmax(scale, cap) if torch.allclose(logits.float(), expected, rtol=1e-5, atol=1e-5) else None


def _check_pieces(
    model: nn.Module, ids: Tensor, whole: Tensor, tolerance: float, training: Mapping[nn.Module, bool]
) -> None:
    """Raise the reason why rows cannot run in pieces, if there is one."""
    if any(vars(part).get("layerdrop") and training[part] for part in model.modules()):
        raise Error("it drops layers at random")
    replace_attention(model)
    with attending(uncut := _RecordingPast()):
        forward(model, {"input_ids": ids}, positions=False)
    if not uncut.carry:
        raise Error("it has no layer that goes through transformers' AttentionInterface")
    past = None
    for rows, start, stop in _PIECES:
        batch = {"input_ids": ids[:rows, start:stop], "position_ids": torch.arange(start, stop).repeat(rows, 1).to(ids)}
        with attending(piece := _RecordingPast(past)), _FarPositions(ids.shape[1] - _SHARED):
            result = forward(model, batch, positions=True)
        pairs = zip([*piece.seen, result], [*uncut.seen, whole], strict=True)
        if not all(_difference(x, expected[:rows, start:stop]) <= tolerance for x, expected in pairs):
            raise Error(
                "it computes something else in pieces, as with recurrence, convolutions or positions of its own"
            )
        past = tuple(piece.carry)
    if any(training.values()):  # for the attention's dropout
        for part, mode in training.items():
            part.training = mode
        forward(model, batch, positions=True)


@dataclass(frozen=True)
class _RecordingPast(WithPast):
    """Keeps what each attention is given, as [rows, tokens, ...]: later layers may wash a difference out."""

    seen: list[Tensor] = field(default_factory=list)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Mask) -> Tensor:
        if not self.past:
            _check_mask(mask, q.device)
        self.seen.extend(x.transpose(1, 2) for x in (q, k, v))
        return super().__call__(q, k, v, scale, mask)


class _FarPositions(TorchFunctionMode):
    """Shifts each `arange` of this length. A layer that counts tokens itself may change only at high counts."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Floats are refused as indices on the host. On a GPU, an index that is out of range would end the process.
        return result + 2.0**20 if func is torch.arange and len(result) == self.tokens else result


def _check_mask(mask: Mask, device: torch.device) -> None:
    """A window may be far longer than the example, so the mask's definition is asked about late tokens."""
    reach = mask.window or 1 << 12
    queries = torch.tensor([[0], [reach - 1], [reach], [2 * reach + 1]], device=device)
    places = torch.arange(2 * reach + 3, device=device)
    expected, zero = (places <= queries) & (queries - places < (mask.window or math.inf)), places[0]
    if not mask.sees(zero, zero, queries, places).eq(expected).all():
        raise Error("its mask is neither causal nor a sliding window")


def _difference(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).float().norm() / expected.float().norm())
