"""Plans for machines that are not here: counts each operator's FLOPs and bytes, and computes nothing."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fpipe.core import internals
from fpipe.core.leaves import differentiable
from fpipe.core.trees import Tree, flatten, tree_map
from fpipe.errors import Error
from fpipe.planner.measure import MeasuredModel, Trial
from fpipe.runtime.effects import T
from fpipe.schedules.profiles import LinkSpeeds
from fpipe.vjp.carrying import carrying
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, Segment, States, recorder

# They touch only a few entries of their first tensor.
_INDEXING = {"embedding", "gather", "index", "index_add_", "index_put_", "index_select", "nll_loss_forward"}
# Each has the place of its queries and of `is_causal`, and its number of products.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (0, 4, 2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 7, 5),
}


@dataclass(frozen=True)
class Hardware:
    """One device of a cluster, and its links. Give the rates that it sustains, not those of its data sheet.

    Args:
        flops: Floating-point operations a second, in matrix products of the model's dtype.
        memory: Its bytes.
        memory_bandwidth: Bytes a second, between the device and its memory.
        bandwidth: Bytes a second, in each direction, to another rank.
        replica_bandwidth: The same to other replicas, if it differs.
        latency: The seconds that any message takes.
    """

    _: KW_ONLY
    flops: float
    memory: float
    memory_bandwidth: float
    bandwidth: float
    replica_bandwidth: float | None = None
    latency: float = 0

    def __post_init__(self) -> None:
        for name, default in ((each.name, each.default) for each in fields(self)):
            value = getattr(self, name)
            is_finite = name not in ("memory", "latency") or value != math.inf
            if value != default and not (isinstance(value, int | float) and value > 0 and is_finite):
                raise Error(f"The {name} of Hardware must be a positive number, not {value!r}.")

    @property
    def links(self) -> LinkSpeeds:
        rates = self.bandwidth, self.replica_bandwidth or self.bandwidth
        return LinkSpeeds(self.latency, *(None if rate == math.inf else rate for rate in rates))  # type: ignore[arg-type]


class _Counter(internals.DispatchMode):
    """Answers each operator on a blank tensor with blank tensors, and adds up the time that the hardware would take.

    A blank tensor is on the CPU, so that all code takes its usual path. Its memory is never touched, and so takes none
    of the host's. Whatever follows from the batch alone, such as a mask, is really computed.
    """

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds, self._hardware = 0.0, hardware
        self.calls: list[Any] = []  # each operator, with the shapes of its tensors
        self._blanks: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def blank(self, like: Tensor) -> Tensor:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
        self._blanks.add(tensor.untyped_storage())
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = _tensors((args, kwargs))
        if any(tensor.untyped_storage() in self._blanks for tensor in given):
            result = self._pretend(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.calls.append((func, *((tensor.shape, tensor.dtype) for tensor in given + _tensors(result))))
        moved = [] if "empty" in name else given + _tensors(result)
        if name in _INDEXING or name.endswith("_like"):
            moved = [tensor for tensor in moved if tensor is not args[0]]
        size = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in moved)
        flops = _flops(func, name, args, kwargs, result)
        self.seconds += max(flops / self._hardware.flops, size / self._hardware.memory_bandwidth)
        return result

    def _pretend(self, func: Any, args: Any, kwargs: Any) -> Any:
        originals: dict[Tensor, Tensor] = {}

        def on_meta(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return torch.device("meta") if isinstance(leaf, torch.device) else leaf
            originals[meta := torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")] = leaf
            return meta

        def from_meta(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf in originals:  # It was changed in place.
                self._blanks.add(originals[leaf].untyped_storage())
                return originals[leaf]
            return self.blank(leaf) if isinstance(leaf, Tensor) else leaf

        try:
            return tree_map(from_meta, func(*tree_map(on_meta, args), **tree_map(on_meta, kwargs)))
        except (RuntimeError, NotImplementedError) as error:
            raise Error(
                f"With hardware=, plan computes nothing, and {func} cannot run on shapes alone: {error} If a stage "
                "needs the values of its activations, plan on the real ranks, without hardware=."
            ) from error


def _tensors(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def _flops(func: Any, name: str, args: Sequence[Any], kwargs: Any, result: Any) -> float:
    from torch.utils.flop_counter import flop_registry  # slow to import

    if name in _ATTENTION:
        first, causal, products = _ATTENTION[name]
        return float(2 * products * args[first].numel() * args[first + 1].shape[-2] / (2 if any(args[causal:]) else 1))
    formula = flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None)) or flop_registry.get(
        func.overloadpacket
    )
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0


@dataclass(frozen=True)
class CountedModel(MeasuredModel):
    """Runs the eager engine on blank tensors. Stages that make the same calls are counted once."""

    hardware: Hardware = field(kw_only=True)

    @cached_property
    def _counter(self) -> _Counter:
        return _Counter(self.hardware)

    def _walk(self, path: Sequence[Tree], measure: Callable[[Trial], T]) -> list[T]:
        known: dict[Any, T] = {}

        def once(trial: Trial) -> T:
            trained = [(leaf.shape, leaf.dtype) for leaf in trial.trained]
            if (key := (*self._counter.calls, *trained, trial.x.wanted, trial.y.wanted)) not in known:
                known[key] = measure(trial)
            self._counter.calls.clear()
            return known[key]

        with self._counter:
            return super()._walk(path, once)

    def _measured(self, trial: Trial, measure: Callable[[Trial], T]) -> T:
        return measure(trial)

    def _leaf(self, leaf: Any) -> Any:
        return self._counter.blank(leaf) if differentiable(leaf) or getattr(leaf, "is_meta", False) else leaf

    def _segment(self, bound: Bound) -> Segment:
        record = recorder([bound])

        def segment(x: Any, context: MicrobatchContext, states: States) -> Any:
            y, tape = record(x, context, states, None)
            return y, tape and partial(tape.pull, defer=context.backward is Backward.SPLIT)

        return partial(carrying, segment, bound) if bound.stage.carry else segment

    def _clock(self) -> float:
        return self._counter.seconds
