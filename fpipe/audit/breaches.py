"""Watches calls of stages, and refuses what a pure function would not do."""

import math
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fpipe.audit import captures, leftovers
from fpipe.audit.backups import HeldArrays, restored
from fpipe.audit.captures import Captures, slot
from fpipe.audit.leftovers import Leftover, Leftovers, StandIn, stand_in
from fpipe.audit.observer import ForeignStorage, Observer, storage_of
from fpipe.audit.probes import Conduct, custom_code, gradients, gradients_differ, probe
from fpipe.audit.snapshots import Change, Snapshot
from fpipe.audit.spies import Spy
from fpipe.audit.trails import Trail
from fpipe.core import internals, keys
from fpipe.core.fingerprints import any_differs, fingerprint, tolerance
from fpipe.core.packets import Packet
from fpipe.core.settings import Settings, settings
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.vjp.segments import Bound, MicrobatchContext, RecordingSegment, States
from fpipe.vjp.tape import Tape

Size = tuple[int, bool]  # how many autograd nodes a call made, and whether it registered hooks
_Written = Mapping[UntypedStorage, ForeignStorage]

# Names for ways to make a generator, which may be left unseeded.
_ENTROPY = frozenset({"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets", "uuid4"})
_FULL = IndexError, ValueError  # from an array for a log, in which the real call has taken the last place
_FINITE = 7.0  # stands in for NaN where that makes a stage fail, as in `round(total)` for a log
_RANDOM_CHECKPOINT = "a checkpoint, in a stage that draws from Python's or NumPy's generator"
_DRAW_SO = (
    "Draw from the default generators of torch, `random` or `np.random`, which the `key` sets, or seed yours in each "
    "call from one of them."
)


class StageCall(NamedTuple):
    """One call of neighbouring stages."""

    bounds: Sequence[Bound]
    record: RecordingSegment
    x: Packet
    context: MicrobatchContext
    states: States

    def copied(self) -> "StageCall":
        """The same call, to be made without an effect on this one."""
        return self._replace(x=self.x.copied(), states=dict(self.states))

    def captures(self) -> Captures:
        return captures.find({bound.number: bound.stage.fn for bound in self.bounds})


class Watched(NamedTuple):
    """What a call was seen to do. The fields from `may_draw` on are breaches only if the next call does the same."""

    y: Packet
    tape: Tape | None
    size: Size
    observer: Observer
    captured: Captures
    reaches_leftovers: bool  # any of those that were known
    changes: list[tuple[int, Change]]  # in what it captures, with their stages
    code: set[Hashable]  # in the backward, that is not torch's own
    generators: list[Any]  # other than the default ones
    states: dict[int, Any]  # of those, after the call
    may_draw: bool  # from one of those, or from a new one
    written: _Written
    replaced: list[Tensor]  # captured tensors that it read, and then assigned others in place of
    left: list[tuple[int, Change]]  # with their stages: assignments of what it has made, to places not known for that
    untracked: Mapping[int, Tensor]  # by id: leaves of the graph whose gradients would be dropped
    aliases: Mapping[int, Tensor]  # by id: constants with the memory of a trained parameter

    @property
    def is_suspect(self) -> bool:
        return bool(self.may_draw or self.written or self.replaced or self.left or self.untracked or self.aliases)


def observe(call: StageCall, trained: Container[int], known: Leftovers, *, copies_given: bool) -> Watched:
    """Make the call. `trained` has the addresses of the pipeline's trained leaves in this process."""
    captured = call.captures()
    found = known.within(captured)
    in_reach = _own([*captured.generators, *captures.find({0: call.context.batch}).generators], call.context)
    observer = Observer(call.bounds, call.context, call.x.tensors, copies_given=copies_given)
    before, start = keys.states_of(in_reach), internals.nodes_made()
    changes: list[tuple[int, Change]] = []
    running: list[tuple[int, Snapshot]] = []
    dicts, arrays = Snapshot(captured).dicts, HeldArrays(captured.holders.values())
    callers = settings()

    def enter(bound: Bound | None, activation: Tree = None) -> None:
        with internals.outside_transforms():
            changes.extend((number, change) for number, snapshot in running for change in snapshot.changes())
            running[:] = [(bound.number, Snapshot(captured, dicts))] if bound else []
        if bound:
            observer.enter(bound, activation)

    with Spy(observer):
        y, tape = call.record(call.x, call.context, call.states, enter)
    _refuse_other_settings(callers)  # Not between the stages, where a module's `with` block stays open.
    size = internals.nodes_made() - start, bool(tape and tape.hooked)
    enter(None)
    changes += [(call.bounds[-1].number, change) for change in arrays.changes()]

    generators = _own([*in_reach, *observer.generators.values()], call.context)
    states = keys.states_of(generators)
    # A known leftover, such as a log's running total, may change in any way as long as no result depends on it.
    places = {slot(node, leftover.key) for node, leftover in found}
    unknown = [(n, change) for n, change in changes if change.slot not in places]
    totals = [(n, change) for n, change in unknown if known.is_own(change.old)]  # begun in a call that was not watched
    assigned = [(n, c) for n, c in unknown if c.old is not c.new and not known.is_own(c.old)]
    logged = [change.old for _, change in changes if change.slot in places or known.is_own(change.old)]
    logs = {storage_of(old) for old in logged if isinstance(old, Tensor)}
    survey = tape and tape.survey(tape.roots)
    code = custom_code(tape, survey) if tape and survey else set()
    if survey and (survey.reentrant or observer.hooks_saved_tensors) and observer.python_drew():
        code.add(_RANDOM_CHECKPOINT)
    foreign = [leaf for leaf in (survey.foreign if survey else ()) if leaf.numel() and not observer.has_made(leaf)]
    constants = [tensor for tensor in observer.strangers.values() if tape and not tensor.requires_grad]
    return Watched(
        *(y, tape, size, observer, captured, bool(found), changes, code, generators, states),
        may_draw=states != before or not _ENTROPY.isdisjoint(captured.names),
        written={storage: memory for storage, memory in observer.written().items() if storage not in logs},
        replaced=[change.old for _, change in assigned if id(change.old) in observer.strangers],
        left=totals + [(n, change) for n, change in assigned if any(map(observer.has_computed, change.leaves))],
        untracked={id(leaf): leaf for leaf in foreign},
        aliases={id(tensor): tensor for tensor in constants if tensor.data_ptr() in trained},
    )


def repeat(call: StageCall, first: Watched, trained: Container[int], known: Leftovers) -> None:
    """Make a call like `first`, to settle its suspicions, and take back what that does to the things it captures."""
    with restored(call.captures(), first.left):
        try:
            second = observe(call, trained, known, copies_given=True)
        except _FULL:
            if first.observer.communicates or first._replace(left=[]).is_suspect:
                raise
            left = first.left
        else:
            left = _compare(first, second) if first.is_suspect else []
            second.observer.undo_writes()
    known.add(left)


def _compare(first: Watched, second: Watched) -> list[tuple[int, Change]]:
    """Judge two calls with the same arguments. What both have touched was made by neither.

    Returns what the first has left, apart from caches, which the second leaves alone.
    """
    _refuse_writes(first.written, second.written)
    if first.replaced and second.replaced:  # a cache is replaced once
        raise _changed_capture(tuple(first.replaced[0].shape))
    for key in first.untracked.keys() & second.untracked.keys():
        raise Error(
            f"A stage captures a tensor of shape {tuple(first.untracked[key].shape)} that requires grad, and would "
            "get none. To train it, name it in the stage's params. If another stage made it, pass it on in the "
            "activation. Else detach it."
        )
    for key in first.aliases.keys() & second.aliases.keys():
        raise Error(
            f"A stage captures a parameter of shape {tuple(first.aliases[key].shape)} from outside, so that use "
            "would add nothing to its gradient. Name it in the stage's params, or capture a clone as a constant."
        )
    if keys.states_of(first.generators) != first.states:
        raise _own_generator()
    again = {change.place[:length] for _, change in second.changes for length in range(len(change.place) + 1)}
    left = [(n, c) for n, c in first.left if c.place in again or any(map(first.observer.was_given, c.leaves))]
    if differs(first, second.y, closely=first.may_draw):
        raise another_result(left)
    return left


def another_result(left: Sequence[tuple[int, Change]]) -> Error:
    """For a call that did not repeat its result. `left` has the changes that may be the cause."""
    if left:
        return leftovers.depends_on(Leftover.of(*each) for each in left)
    return Error(
        "A stage gave another result when it ran again. It must be a pure function. If it takes a value from "
        f"another stage, pass it on in the activation. {_DRAW_SO}"
    )


def try_leftovers(call: StageCall, first: Watched, known: Leftovers, *, backward: bool, may_fail: bool = True) -> None:
    """Make a call like `first`, in which each stage, and perhaps its backward, finds stand-ins for the leftovers.

    NaN shows the most, but may make a log fail. A call that partners wait for must not fail.
    """
    captured = call.captures()
    found = known.within(captured)

    def run(stand_ins: list[StandIn], *, in_backward: bool) -> tuple[Packet, list[Tensor]]:
        def before_stage(*_: Any) -> None:
            for each in stand_ins:
                each.before_stage()

        _, record, x, context, states = call.copied()
        with restored(captured):
            y, tape = record(x, context, states, before_stage)
            for each in stand_ins if in_backward else ():
                each.before_backward()
            return y, gradients(y, tape, context) if backward and tape else []

    def fails_anyway() -> bool:
        try:
            copy_context().run(run, [], in_backward=False)
        except Exception as error:
            return isinstance(error, _FULL)
        return False

    expected: list[Tensor] = []
    if backward:  # It has stand-ins too, since a running total may be changed in place.
        try:
            others = [stand_in(node, leftover, -_FINITE) for node, leftover in found if not leftover.plain]
            expected = copy_context().run(run, others, in_backward=False)[1]  # A context variable cannot be unset.
        except Exception:  # It refuses these cotangents, or the forward has a fault that the next run shows.
            backward = False
    failure = None
    for number in [math.nan, _FINITE] if may_fail else [_FINITE]:
        try:
            y, grads = copy_context().run(run, [stand_in(*each, number) for each in found], in_backward=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = error
        else:
            if not differs(first, y) and not gradients_differ(expected, grads, first.observer.dtypes):
                return
            break
    else:
        if may_fail and fails_anyway():
            return
    raise leftovers.depends_on(leftover for _, leftover in found) from failure


def differs(first: Watched, y: Packet, *, closely: bool = False) -> bool:
    """A fingerprint takes NaN for a number like any other, so NaNs are compared too.

    `closely` is for a call that has run the same kernels. On the host they repeat their sums, so a slow decay shows.
    """
    relative = 10 * tolerance(first.observer.dtypes)
    if closely and relative <= 1e-2 and all(tensor.is_cpu for tensor in y.tensors):
        relative = 1e-5
    outputs = [[*each.tensors, *[t.isnan() for t in each.tensors if t.itemsize > 1]] for each in (first.y, y)]
    ours, theirs = (list(map(fingerprint, tensors)) for tensors in outputs)
    return any_differs(ours, theirs, relative)


class Probed(NamedTuple):
    """What a backward was seen to do."""

    conduct: Conduct
    changes: list[Change]  # in what it captures, which have been taken back
    communicates: bool


def examine_backward(call: StageCall, first: Watched, trail: Trail, known: Leftovers) -> Probed:
    """Probe the backward of a call like `first`, and watch it meanwhile."""
    captured, communicates = call.captures(), False
    left: list[Change] = []  # by the last backward, which has found any cache filled
    generators = list(first.generators)
    writes: list[_Written] = []
    states: list[dict[int, Any]] = []
    python_draws: list[Any] = []

    def forward() -> tuple[Packet, Tape]:
        _, record, x, context, copy = call.copied()
        y, tape = record(x, context, copy, None)
        assert tape is not None
        return y, tape

    @contextmanager
    def watching() -> Iterator[None]:
        nonlocal communicates
        observer, seeded = Observer(call.bounds, call.context), keys.python_state()
        observer.in_forward = False
        snapshot = Snapshot(captured)
        with Spy(observer, trail):
            yield
        communicates |= observer.communicates
        left[:] = [change for change in snapshot.changes() if change.old is not change.new]
        if (after := keys.python_state()) != seeded:
            python_draws.append(after)
        if not states:
            generators.extend(_own(list(observer.generators.values()), call.context))
        states.append(keys.states_of(generators))
        if states[-1] != states[0]:
            raise _own_generator()
        writes.append(observer.written())
        if len(writes) > 1:
            _refuse_writes(writes.pop(0), writes[0])

    with restored(captured):
        conduct = probe(forward, watching, first.y, call.context, first.observer.dtypes)
    places = {slot(node, leftover.key) for node, leftover in known.within(captured)}
    computed = [change for change in left if any(isinstance(leaf, Tensor | float) for leaf in change.leaves)]
    known.add([(call.bounds[0].number, change) for change in computed if change.slot not in places])
    # Another thread, such as a loader's, would not have drawn the same in every probe.
    if _RANDOM_CHECKPOINT in first.code and python_draws and python_draws == python_draws[:1] * len(states):
        raise Error(
            "A stage draws from `random` or `np.random` within a checkpoint, whose second run would get other numbers. "
            "Draw outside the checkpoint, draw from torch, or use remat=True."
        )
    return Probed(conduct, left, communicates)


def _own(generators: Sequence[Any], context: MicrobatchContext) -> list[Any]:
    return [generator for generator in generators if generator not in context.generators]


def _own_generator() -> Error:
    return Error(
        "A stage draws from a random generator of its own, which no `key` sets, so it gave another result when it ran "
        f"again, and would under another schedule. {_DRAW_SO}"
    )


def _refuse_other_settings(callers: Settings) -> None:
    if (now := settings()).default_dtype != callers.default_dtype or now.autocast != callers.autocast:
        torch.set_default_dtype(callers.default_dtype)
        for device in now.autocast | callers.autocast:
            torch.set_autocast_enabled(device, device in callers.autocast)
        for device, dtype in callers.autocast.items():
            torch.set_autocast_dtype(device, dtype)
        raise Error(
            "A stage has left torch's default dtype or autocast changed, which stages on other ranks would not see. "
            "Set it back before the stage ends, or set it around the pipeline's call."
        )


def _refuse_writes(first: _Written, second: _Written) -> None:
    if captured := [memory for storage, memory in first.items() if storage in second]:
        for memory in captured:
            memory.restore()
        raise _changed_capture(captured[0].shape)


def _changed_capture(shape: tuple[int, ...]) -> Error:
    return Error(
        f"A stage changed a tensor of shape {shape} that it captures from outside, such as a module's buffer. Pass "
        "what should change as state; fp.from_module does that for a module."
    )
