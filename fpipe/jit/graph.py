"""Records the ATen operations that code runs on fake tensors, which have shapes and no data.

A value is known by its place in memory, not by its tensor object. So detaches, double transposes and views that lead
back to a known value leave no operation behind, and every value knows which others an in-place change reaches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from optree import tree_leaves, tree_map
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpipe.core import internals, keys
from fpipe.jit.signatures import TensorLayout

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten._unsafe_view.default)
# These update their running statistics, and their schemas do not say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)


class TracedTensor:
    """A tensor in a trace. `root` is the value that owns its memory; a root counts the changes made to it in place."""

    def __init__(self, like: Any, root: "TracedTensor | None" = None) -> None:
        self.like, self.root, self.writes = like, root or self, 0
        self.op: Op | None = None
        self.guarded: str | None = None  # what to call it, if it must not be changed


@dataclass(eq=False)
class Op:
    """A call. Its target is an ATen operation, a Python function, or the name of a method of `GradAccumulator`."""

    target: Any
    args: Sequence[Any]
    outs: Any = None  # a value, a list of values and Nones, or None
    kwargs: dict[str, Any] = field(default_factory=dict)
    effect: bool = False  # it runs exactly once, in its place, whether or not its result is read

    def __post_init__(self) -> None:
        self.reads, self.makes = _values([self.args, self.kwargs]), _values(self.outs)
        self.writes_seen = [value.root.writes for value in self.reads]
        for value in self.makes:
            value.op = self


def each(kind: type, fn: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `fn` applied to the leaves of one kind."""
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, kind) else leaf, tree)


def _values(tree: Any) -> list[TracedTensor]:
    return [leaf for leaf in tree_leaves(tree) if type(leaf) is TracedTensor]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    strides = tuple([stride if size != 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    layout = tensor.shape, strides, tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage(), layout


def _view_like(func: Any) -> Any:
    """The operation that returns the view into which `func` turns a tensor. Its overload may have another name."""
    packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"))
    views = [getattr(packet, name) for name in packet.overloads()]
    return next(view for view in views if _argument_types(view) == _argument_types(func))


def _argument_types(func: Any) -> list[str]:
    return [str(argument.type) for argument in internals.schema_arguments(func)]


def generator_states(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in keys.generators(device)]


def rewind(device: torch.device, states: list[Tensor]) -> None:
    for generator, state in zip(keys.generators(device), states, strict=True):
        generator.set_state(state)


class _RecordingMode(TorchFunctionMode):
    """Sees to the two functions whose operations do not tell enough."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist and not internals.fake_mode_of(args[0]):
            raise NotImplementedError("it reads a captured tensor's values in Python")
        if func is torch.nn.functional.embedding:  # sums are dense either way
            kwargs = kwargs | {"sparse": False}
        return func(*args, **(kwargs or {}))


class Recorder(internals.DispatchMode):
    """Appends to `ops` while it is `recording`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fakes = internals.fake_mode()
        self.device, self.random = device, False
        self.ops: list[Op] = []
        self.known: dict[Any, TracedTensor] = {}  # values by place, and roots by storage
        self.captured: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a real tensor, and the fake that stands for it
        self._streams: list[TracedTensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        # The autocast cache would mix real casts of captured weights with fake ones.
        torch.clear_autocast_cache()
        try:
            with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
                self._mark_stream()
                with self.fakes, self, _RecordingMode():
                    yield
        finally:
            torch.clear_autocast_cache()

    def take(self) -> list[Op]:
        ops, self.ops = self.ops, []
        return ops

    def forget(self, ops: list[Op]) -> None:
        """Let no later operation read what these made."""
        made = {value for op in ops for value in op.makes}
        self.known = {place: value for place, value in self.known.items() if value not in made}

    def blank(self, like: TensorLayout, guarded: str | None = None) -> Tensor:
        """A fake input with memory of its own."""
        with internals.without_dispatch_modes():
            data = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device="meta")
            fake = internals.fake_of(self.fakes, data.conj() if like.conjugated else data, like.device)
        self._new(fake).guarded = guarded
        return fake

    def values(self, tree: Any) -> Any:
        return each(Tensor, lambda tensor: self.known[_place(self._fake(tensor))], tree)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "higher_order":
            raise NotImplementedError(f"{func.__name__} runs a function of its own")
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise NotImplementedError("it communicates with other processes")
        if func is aten.lift_fresh.default:  # torch.tensor(...): each run gets its own copy
            result = func(*args)
            self.ops.append(Op(Tensor.clone, args, self._new(result)))
            return result
        args, kwargs = each(Tensor, self._fake, (args, kwargs))
        operands, options = self.values((args, kwargs))
        schema = internals.schema_arguments(func)
        named = dict(zip([argument.name for argument in schema], operands, strict=False)) | options
        result = func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:  # the tensor moves to another place, and its memory stays as it is
            if func.__name__.startswith(("resize", "set_")):
                raise NotImplementedError(f"{func} replaces a tensor's memory")
            func = _view_like(func)
            written = []
        else:
            written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        if func in _BATCH_NORMS and named["training"]:
            written = [named["running_mean"], named["running_var"]]
        if func is aten.as_strided.default and "storage_offset" in named and operands[0].root.op is None:
            raise NotImplementedError("as_strided is given an offset into an input's storage")
        if func in RESHAPES and (source := operands[0].op) and source.target in RESHAPES:
            operands = source.args[0], operands[1]
        may_draw = torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten"  # custom ops seldom say
        random = may_draw and self._draws(schema, named)
        outs = tree_map(lambda leaf: self._new(leaf) if isinstance(leaf, Tensor) else None, result)
        op = Op(func, operands, outs, options, random or result is None or bool(_values(written)))
        if op.effect or op.makes:
            self.ops.append(op)
        for value in _values(written):
            if value.root.guarded:
                raise NotImplementedError(f"it changes {value.root.guarded} in place")
            value.root.writes += 1
        if random:
            self._mark_stream()
        return result

    def _fake(self, leaf: Tensor) -> Tensor:
        if fakes := internals.fake_mode_of(leaf):
            if fakes is self.fakes:
                return leaf
            raise NotImplementedError("it reads a tensor that it stored during an earlier trace")
        if type(leaf) not in (Tensor, torch.nn.Parameter) or leaf.layout is not torch.strided:
            raise NotImplementedError("it reads a sparse tensor, or a tensor subclass such as DTensor")
        if id(leaf) not in self.captured:
            self.captured[id(leaf)] = leaf, self.blank(TensorLayout.of(leaf), "a captured tensor")
        return self.captured[id(leaf)][1]

    def _new(self, tensor: Tensor) -> Any:
        """A value for a result, unless its place has one."""
        if (place := _place(tensor)) in self.known:
            return None
        value = self.known[place] = TracedTensor(TensorLayout.of(tensor), self.known.get(place[0]))
        self.known.setdefault(place[0], value)
        return value

    def _mark_stream(self) -> None:
        """Fake operations draw no numbers. The real generator's seed counts them, which shows if code rewinds it."""
        self._streams.append(TracedTensor(None))
        self.ops.append(Op(generator_states, (self.device,), self._streams[-1]))
        torch.default_generator.manual_seed(id(self) + len(self._streams) - 1)

    def _draws(self, schema: Any, named: dict[str, Any]) -> bool:
        if any(argument.name == "dropout_p" for argument in schema) and not named.get("dropout_p"):
            return False
        index = torch.default_generator.initial_seed() - id(self)
        if named.get("generator") is not None or not 0 <= index < len(self._streams):
            raise NotImplementedError("it seeds or brings its own random generator")
        if index != len(self._streams) - 1:  # as a checkpoint does before it runs its region again
            self.ops.append(Op(rewind, (self.device, self._streams[index]), effect=True))
        self.random = True
        return True
