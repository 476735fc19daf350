"""One stage at one signature: the eager engine, recorded once, as plain functions for F, I and W."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.leaves import wide
from fpipe.core.offloading import Offloadable
from fpipe.core.packets import Packet, pack
from fpipe.core.trees import Tree, tree_map
from fpipe.errors import Error
from fpipe.jit import cuts, modes
from fpipe.jit.code import Compiled
from fpipe.jit.graph import Op, Recorder, TracedTensor
from fpipe.jit.signatures import TensorLayout, describe
from fpipe.vjp import tape
from fpipe.vjp.segments import Bound, invoke
from fpipe.vjp.sums import GradAccumulator

Strides = tuple[tuple[int, ...] | None, ...]  # of each cotangent; None for a missing one


class _RecordedBackward(NamedTuple):
    dy: list[TracedTensor]
    input_ops: list[Op]
    dx: list[TracedTensor | None]
    weight_ops: list[Op]


class _Passes(NamedTuple):
    input_part: Compiled  # what is held, and the cotangents -> the input's cotangents, and what W needs
    weight_part: Compiled
    exposed: list[int]  # the places, in what W needs, of tensors that other stages can reach


class _Noted(GradAccumulator):
    """Records the terms that it is given."""

    def __init__(self, recorder: Recorder) -> None:
        for name in ("add_product", "add_rows"):
            setattr(self, name, partial(self._note, name))
        self.recorder = recorder

    def add(self, leaves: Iterable[Tensor], grads: Iterable[Tensor | None], *, owned: bool = False) -> None:
        if terms := [term for term in zip(leaves, grads, strict=True) if term[1] is not None]:
            self._note("add", *zip(*terms, strict=True))

    def total(self, leaf: Tensor) -> Tensor:
        total = self.recorder.blank(TensorLayout.of(leaf)._replace(dtype=wide(leaf.dtype)))
        self.recorder.ops.append(Op("total", self.recorder.values([leaf]), self.recorder.values(total), effect=True))
        return total

    def _note(self, name: str, *args: Any) -> None:
        self.recorder.ops.append(Op(name, self.recorder.values(args), effect=True))


class Trace:
    """It holds no parameter or activation, so all stages with the same function and signature share it."""

    def __init__(self, bound: Bound, x: Packet, batch: Tree, state: Tree, training: bool, mode: bool | str) -> None:
        groups = [x.tensors, *(describe(tree)[1] for tree in (batch, state, bound.params))]
        devices = [tensor.device for group in groups for tensor in group if not tensor.is_cpu]
        self._recorder = recorder = Recorder(devices[0] if devices else torch.device("cpu"))
        self._wanted = len(x.wanted)
        (x_in, batch_in, state_in, params_in), outputs = self._record_forward(bound, x, batch, state, groups, training)
        forward, self.random = recorder.take(), recorder.random

        # The forward holds what the backward needs when every output has a cotangent. Other backwards need no more.
        usual = tuple([torch.empty(like.shape, device="meta").stride() for like in self._cotangents])
        backward = self._record_backward(usual) if training else _RecordedBackward([], [], [], [])
        self._captured = [real for real, _ in recorder.captured.values()]
        captured = recorder.values(self._captured)
        reads = cuts.prune(backward.input_ops + backward.weight_ops, backward.dx)[1]
        needed = [value for value in reads if value not in backward.dy]
        roots = cuts.hold(forward, needed, batch_in + params_in + captured)
        # Other stages can reach these, and so change them. Views are held only to save the calls that make them.
        self._shared = [*x_in, *batch_in, *captured, *outputs]
        views = [value for value in self._shared + needed * (mode is True) if value.root in roots]
        self._held = list(dict.fromkeys(roots + views))
        self._exposed = [index for index, value in enumerate(self._held) if value in self._shared]
        self._backwards: dict[Strides, _RecordedBackward] = {usual: backward} if training else {}

        # A view would hide from an input's owner that a later stage changes it, and parameters may be freed.
        for index, value in enumerate(outputs):
            if value.root.op is None and not value.root.writes and value not in x_in + batch_in:
                outputs[index] = TracedTensor(value.like)
                forward.append(Op(Tensor.clone, (value,), outputs[index]))
        given = x_in + batch_in + state_in + params_in + captured
        self._forward_plan = forward, given, outputs + self._held, x_in
        self.build(True)

    def build(self, mode: bool | str) -> None:
        """Make the functions for F, I and W. A new trace has those of `jit=True`."""
        self._mode = mode
        self._forward = self._part(*self._forward_plan)
        self._passes = {strides: self._cut(*backward) for strides, backward in self._backwards.items()}

    def dtypes(self) -> set[torch.dtype]:
        """Those of the forward's values."""
        return {value.like.dtype for op in self._forward_plan[0] for value in op.reads + op.makes if value.like}

    def _record_forward(
        self, bound: Bound, x: Packet, batch: Tree, state: Tree, groups: list[Any], training: bool
    ) -> tuple[list[list[TracedTensor]], list[TracedTensor]]:
        """The values of each group of inputs, and of the tensors in the output and the new state."""
        recorder = self._recorder
        fakes = [
            {id(t): recorder.blank(TensorLayout.of(t), guarded).requires_grad_(t.requires_grad) for t in group}
            for group, guarded in zip(groups[1:], ("the batch", None, "a parameter"), strict=True)
        ]
        batch, state, params, trained = (
            tree_map(lambda leaf, index=index: fakes[index].get(id(leaf), leaf), tree)  # type: ignore[misc]
            for index, tree in ((0, batch), (1, state), (2, bound.params), (2, bound.trained))
        )
        linked = "an entry of its input that shares memory with another"
        tensors = [
            recorder.blank(TensorLayout.of(t), linked if index in x.aliased else None)
            for index, t in enumerate(x.tensors)
        ]
        inputs = recorder.values([tensors, *(list(group.values()) for group in fakes)])
        states = {bound.number: state}
        run = partial(invoke, bound._replace(params=params), batch=batch, states=states)
        with recorder.recording(), torch.set_grad_enabled(training):
            x = x._replace(tensors=tuple(tensors), wanted=x.wanted if training else ())
            y, self._tape = tape.record(run, {id(leaf): leaf for leaf in trained}, x)
        after, outputs = pack(states[bound.number]), recorder.values(list(y.tensors))
        roots = [value.root for value in outputs]
        aliased = tuple([index for index, root in enumerate(roots) if roots.count(root) > 1 or root.guarded == linked])
        self._y = Packet((), None if isinstance(y.tree(), Tensor) else y.form, y.wanted, aliased)
        self._after = None if bound.stage.state is None else after._replace(tensors=())
        self._sizes = len(y.tensors), len(y.tensors) + len(after.tensors)
        self._cotangents = [outputs[index].like for index in y.wanted]
        return inputs, outputs + recorder.values(list(after.tensors))

    def __call__(
        self, inputs: list[Tensor], offloadable: Offloadable | None = None
    ) -> tuple[Packet, Tree, tape.InputPass]:
        """Run the forward on the tensors of the input, batch, state and parameters. Gives the new state second."""
        held = self._forward(inputs + self._captured, None)
        y, after, (middle, end) = self._y, self._after, self._sizes
        # To a trace, `h` and `h.detach()` are one tensor. A packet's are told apart by their identity.
        tensors = held[:middle] if middle == 1 else map(Tensor.detach, held[:middle])
        y = Packet(tuple(tensors), y.form, y.wanted, y.aliased)
        state = after and after._replace(tensors=tuple(held[middle:end])).tree()
        del held[:end]
        if offloadable:  # A trained leaf stays itself, since its sum is found by it.
            held = [x if getattr(x, "requires_grad", True) else offloadable.keep(x) for x in held]
        return y, state, partial(self._input_pass, held, stamp_of(held, self._exposed))

    def _input_pass(
        self, held: list[Any], stamp: int, dy: tape.Cotangents, sums: GradAccumulator
    ) -> tuple[tape.Cotangents, tape.WeightPass]:
        check_stamp(held, self._exposed, stamp)
        strides = strides_of(dy)
        if (passes := self._passes.get(strides)) is None:
            passes = self._passes[strides] = self._cut(*self._record_backward(strides))
        held += [cotangent.resolve_conj() for cotangent in dy if cotangent is not None]
        rest = passes.input_part(held, sums)
        dx = rest[: self._wanted]
        del rest[: self._wanted]
        return dx, partial(_weight_pass, passes, rest, stamp_of(rest, passes.exposed))

    def _record_backward(self, strides: Strides) -> _RecordedBackward:
        recorder = self._recorder
        dy = [
            None if found is None else recorder.blank(like._replace(strides=found, conjugated=False))
            for like, found in zip(self._cotangents, strides, strict=True)
        ]
        cotangents = recorder.values([cotangent for cotangent in dy if cotangent is not None])
        with recorder.recording(), torch.no_grad():
            dx, weight_pass = self._tape.pull(dy, sums := _Noted(recorder), retain=True)
            input_ops, results = recorder.take(), recorder.values(list(dx))
            weight_pass(sums)
        weight_ops = recorder.take()
        recorder.forget(input_ops + weight_ops)
        return _RecordedBackward(cotangents, input_ops, results, weight_ops)

    def _cut(self, cotangents: list[TracedTensor], input_ops: list[Op], dx: list[Any], weight_ops: list[Op]) -> _Passes:
        weight_ops, carried = cuts.prune(weight_ops, ())
        roots, shared = {value.root for value in carried}, [*self._held, *cotangents, *filter(None, dx)]
        reachable = [x for x in shared if x.root in roots and (x in self._shared or x not in self._held)]
        carried = list(dict.fromkeys(carried + reachable))
        given = self._held + cotangents
        input_ops = cuts.with_recomputation(cuts.prune(input_ops, dx + carried)[0], dx + carried, given)
        return _Passes(
            self._part(input_ops, given, dx + carried, cotangents),
            self._part(weight_ops, carried, [], []),
            [index for index, value in enumerate(carried) if value in reachable],
        )

    def _part(
        self, ops: list[Op], given: list[TracedTensor], results: Sequence[Any], borrowed: list[TracedTensor]
    ) -> Compiled:
        """`borrowed` inputs belong to the caller, so those that the stage changes in place are copied first."""
        given, ops = list(given), list(ops)
        for value in borrowed:
            if value.writes:
                given[given.index(value)] = original = TracedTensor(value.like)
                ops.insert(0, Op(_copy, (original,), value))
        return modes.build(self._mode, cuts.prune(ops, results)[0], given, results)


def strides_of(dy: tape.Cotangents) -> Strides:
    return tuple([None if cotangent is None else cotangent.stride() for cotangent in dy])


def _copy(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _weight_pass(passes: _Passes, carried: list[Any], stamp: int, sums: GradAccumulator) -> None:
    check_stamp(carried, passes.exposed, stamp)
    passes.weight_part(carried, sums)


def stamp_of(tensors: Sequence[Tensor], places: Iterable[int]) -> int:
    return sum(map(internals.version, map(tensors.__getitem__, places)))


def check_stamp(tensors: Sequence[Tensor], places: Iterable[int], stamp: int) -> None:
    if stamp_of(tensors, places) != stamp:
        raise Error("A tensor that a traced stage needs for its gradients was changed in place by another stage.")
