"""Watches calls of stages, and refuses what a pure function would not do."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from fpipe.audit import captures
from fpipe.audit.observer import Memory, Observer
from fpipe.audit.probes import Conduct, custom_code, probe
from fpipe.audit.spies import Spy
from fpipe.audit.trails import Trail
from fpipe.core import internals, keys
from fpipe.core.fingerprints import any_differs, fingerprint, tolerance
from fpipe.core.packets import Packet
from fpipe.errors import Error
from fpipe.vjp.segments import Bound, MicrobatchContext, Recorder, States
from fpipe.vjp.tape import Tape

Size = tuple[int, bool]  # how many autograd nodes a call made, and whether it registered hooks
_Written = Mapping[UntypedStorage, Memory]

_RANDOM_CHECKPOINT = "a checkpoint, in a stage that draws from Python's or NumPy's generator"
_DRAW_SO = (
    "Draw from the default generators of torch, `random` or `np.random`, which the `key` sets, or seed yours in each "
    "call from one of them."
)


class StageCall(NamedTuple):
    """One call of neighbouring stages."""

    bounds: Sequence[Bound]
    record: Recorder
    x: Packet
    context: MicrobatchContext
    states: States

    def copied(self) -> "StageCall":
        """The same call, to be made without an effect on this one."""
        return self._replace(x=self.x.copied(), states=dict(self.states))


class Watched(NamedTuple):
    """What a call was seen to do. The fields from `may_draw` on are breaches only if the next call does the same."""

    y: Packet
    tape: Tape | None
    size: Size
    observer: Observer
    code: set[Hashable]  # in the backward, that is not torch's own
    generators: list[Any]  # other than the default ones
    states: dict[int, Any]  # of those, after the call
    may_write_unseen: bool  # in a later call
    may_draw: bool  # from one of those, or from a new one
    written: _Written
    replaced: list[Tensor]  # captured tensors that it read, and then assigned others in place of
    untracked: Mapping[int, Tensor]  # by id: leaves of the graph whose gradients would be dropped
    aliases: Mapping[int, Tensor]  # by id: constants with the memory of a trained parameter

    @property
    def is_suspect(self) -> bool:
        return bool(self.may_draw or self.written or self.replaced or self.untracked or self.aliases)


def observe(call: StageCall, trained: Mapping[int, Tensor]) -> Watched:
    """Make the call. `trained` has the pipeline's trained leaves in this process, by address."""
    roots = [*(bound.stage.fn for bound in call.bounds), call.context.batch]
    captured = captures.find(roots)
    before = keys.states_of(_own(captured.generators, call.context))
    observer, start = Observer(call.bounds, call.context), internals.nodes_made()
    with Spy(observer):
        y, tape = call.record(call.x, call.context, call.states, observer.enter)
    size = internals.nodes_made() - start, bool(tape and tape.hooked)

    generators = _own([*captured.generators, *observer.generators.values()], call.context)
    states = keys.states_of(generators)
    may_draw = captured.makes_one or states != before
    read = captured.tensors.keys() & observer.strangers.keys()
    replaced = [captured.tensors[key] for key in read and read - captures.find(roots).tensors.keys()]
    unseen, written = captured.may_write_unseen, observer.written()
    watched = Watched(y, tape, size, observer, set(), generators, states, unseen, may_draw, written, replaced, {}, {})
    if tape is None:
        return watched

    survey = tape.survey(tape.roots)
    code = custom_code(tape, survey)
    if (survey.reentrant or observer.hooks_saved_tensors) and observer.python_drew():
        code.add(_RANDOM_CHECKPOINT)
    constants = [tensor for tensor in observer.strangers.values() if not tensor.requires_grad]
    return watched._replace(
        code=code,
        untracked={id(leaf): leaf for leaf in survey.foreign if leaf.numel() and not observer.has_made(leaf)},
        aliases={id(tensor): tensor for tensor in constants if tensor.data_ptr() in trained},
    )


def compare(first: Watched, second: Watched) -> None:
    """Judge two calls with the same arguments. What both have touched was made by neither."""
    _refuse_writes(first.written, second.written)
    if first.replaced and second.replaced:  # a cache is replaced once
        raise _changed_capture(tuple(first.replaced[0].shape))
    for key in first.untracked.keys() & second.untracked.keys():
        raise Error(
            f"A stage captures a tensor of shape {tuple(first.untracked[key].shape)} that requires grad, and would "
            "get none. To train it, name it in the stage's params. Else detach it."
        )
    for key in first.aliases.keys() & second.aliases.keys():
        raise Error(
            f"A stage captures a parameter of shape {tuple(first.aliases[key].shape)} from outside, so that use "
            "would add nothing to its gradient. Name it in the stage's params, or capture a clone as a constant."
        )
    if keys.states_of(first.generators) != first.states:
        raise _own_generator()
    results = [list(map(fingerprint, watched.y.tensors)) for watched in (first, second)]
    if any_differs(results[0], results[1], 10 * tolerance(first.observer.dtypes)):
        raise Error(f"A stage gave another result when it ran again. It must be a pure function. {_DRAW_SO}")


def examine_backward(call: StageCall, first: Watched, trail: Trail) -> Conduct:
    """Probe the backward of a call like `first`, and watch it meanwhile."""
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
        observer, seeded = Observer(call.bounds, call.context), keys.python_state()
        observer.in_forward = False
        with Spy(observer, trail):
            yield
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

    conduct = probe(forward, watching, first.y, call.context, first.observer.dtypes)
    # Another thread, such as a loader's, would not have drawn the same in every probe.
    if _RANDOM_CHECKPOINT in first.code and python_draws and python_draws == python_draws[:1] * len(states):
        raise Error(
            "A stage draws from `random` or `np.random` within a checkpoint, whose second run would get other numbers. "
            "Draw outside the checkpoint, draw from torch, or use remat=True."
        )
    return conduct


def _own(generators: Sequence[Any], context: MicrobatchContext) -> list[Any]:
    return [generator for generator in generators if generator not in context.generators]


def _own_generator() -> Error:
    return Error(
        "A stage draws from a random generator of its own, which no `key` sets, so it gave another result when it ran "
        f"again, and would under another schedule. {_DRAW_SO}"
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
