"""Checks that stages are pure, the first time that they run and whenever their graph takes a new size."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from fpipe.errors import Error
from fpipe.stages import generators, internals
from fpipe.stages.fingerprints import any_differs, fingerprint, tolerance
from fpipe.stages.observer import Observer
from fpipe.stages.packets import Packet
from fpipe.stages.probes import UNKNOWN, Conduct, custom_code, probe
from fpipe.stages.segments import Bound, Recorder, States, Turn
from fpipe.stages.tape import Tape

_MOST_WATCHED = 32  # calls; a graph that never repeats must not be watched for ever

# How many autograd nodes a call made, and whether it registered hooks.
_Size = tuple[int, bool]


class Call(NamedTuple):
    """One call of neighbouring stages."""

    bounds: Sequence[Bound]
    record: Recorder
    x: Packet
    turn: Turn
    states: States

    def copied(self) -> "Call":
        """The same call, to be made without an effect on this one."""
        return self._replace(x=self.x.copied(), states=dict(self.states))


class _Watched(NamedTuple):
    """What a call was seen to do. The dictionaries hold what would be a fault if it outlived the call."""

    y: Packet
    tape: Tape | None
    observer: Observer
    code: set[Hashable]
    written: Mapping[Any, Any]  # by storage
    untracked: Mapping[int, Tensor]  # leaves of the graph whose gradients would be dropped
    aliases: Mapping[int, Tensor]  # of trained parameters, outside the graph


class Audit:
    """What one pipeline has learnt about some neighbouring stages, either in training or in evaluation.

    A watched call is a real one. Stages run again only to settle a suspicion, or to probe a backward with custom code.
    """

    def __init__(self, trained: Mapping[int, Tensor]) -> None:
        """`trained` has the pipeline's trained leaves in this process, by address."""
        self.conduct = Conduct()
        self.passed = False
        self.unprobed: set[Hashable] = set()  # custom code that has turned up since the last probe
        self.sizes_under_jit: set[int] = set()  # the numbers of autograd nodes that the traced engine has made
        self._trained = trained
        self._code: set[Hashable] = set()
        self._sizes: set[_Size] = set()
        self._unwatched: set[_Size] = set()
        self._watched = 0
        self._communicates = False

    @property
    def has_custom_code(self) -> bool:
        return bool(self._code)

    @property
    def is_steady(self) -> bool:
        """Whether the next call goes unwatched."""
        return self.passed and not self.unprobed and not (self._unwatched and self._watched < _MOST_WATCHED)

    def run(self, call: Call) -> tuple[Packet, Tape | None]:
        """Make the call, and audit it unless the stages are steady."""
        if not self.is_steady:
            return self.watch(call)
        start = internals.nodes_made()
        y, tape = call.record(call.x, call.turn, call.states, None)
        if tape and (size := (internals.nodes_made() - start, tape.hooked)) not in self._sizes:
            self._sizes.add(size)
            self._unwatched.add(size)
            self._note(custom_code(tape, tape.survey(tape.roots)))
        return y, tape

    def give_up(self) -> None:
        """Assume the worst of the code that has not been probed."""
        if self.unprobed:
            self.conduct, self.unprobed = UNKNOWN, set()

    def _note(self, code: set[Hashable]) -> None:
        self.unprobed |= code - self._code
        self._code |= code
        if not self._may_run_again():
            self.give_up()

    def _may_run_again(self) -> bool:
        """Stages that call collectives may only in their first call, when their partners do the same."""
        return not (self.passed and self._communicates)

    def watch(self, call: Call) -> tuple[Packet, Tape | None]:
        """Make the call, and audit it."""
        spare = call.copied()
        found = generators.find([*(bound.stage.fn for bound in call.bounds), call.turn.batch])
        before = _states(found.generators, call.turn)
        first = self._observe(call)
        self._watched += 1
        self._communicates |= first.observer.communicates
        self._note(first.code)
        own = [*found.generators, *first.observer.generators.values()]
        may_draw = found.makes_one or _states(own, call.turn) != before
        with internals.without_dispatch_modes():
            if (may_draw or first.written or first.untracked or first.aliases) and self._may_run_again():
                self._settle(spare, first, own)
            if self.unprobed:
                self.conduct |= self._probe(spare, first, found.generators)
                self.unprobed = set()
        self.passed = True
        return first.y, first.tape

    def _observe(self, call: Call) -> _Watched:
        observer, start = Observer(call.bounds, call.turn.batch), internals.nodes_made()
        with observer:
            y, tape = call.record(call.x, call.turn, call.states, observer.enter)
        size = internals.nodes_made() - start, bool(tape and tape.hooked)
        self._sizes.add(size)
        self._unwatched.discard(size)
        written = observer.written()
        if tape is None:
            return _Watched(y, tape, observer, set(), written, {}, {})
        survey = tape.survey(tape.roots)
        untracked = {id(leaf): leaf for leaf in survey.foreign if leaf.numel() and not observer.has_made(leaf)}
        constants = [tensor for tensor in observer.strangers.values() if not tensor.requires_grad]
        aliases = {id(tensor): tensor for tensor in constants if tensor.data_ptr() in self._trained}
        return _Watched(y, tape, observer, custom_code(tape, survey), written, untracked, aliases)

    def _settle(self, spare: Call, first: _Watched, own: list[Any]) -> None:
        """Run the stages again. What both calls touch was not made by either."""
        states = _states(own, spare.turn)
        second = self._observe(spare.copied())
        _refuse_writes(first.written, second.written)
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
        if _states(own, spare.turn) != states:
            raise _own_generator()
        if any_differs(_fingerprints(first.y), _fingerprints(second.y), 10 * tolerance(first.observer.dtypes)):
            raise Error(f"A stage gave another result when it ran again. It must be a pure function. {_DRAW_SO}")

    def _probe(self, spare: Call, first: _Watched, own: list[Any]) -> Conduct:
        writes: list[Mapping[Any, Any]] = []
        states: list[dict[int, Any]] = []

        def forward() -> tuple[Packet, Tape]:
            call = spare.copied()
            y, tape = call.record(call.x, call.turn, call.states, None)
            assert tape is not None
            return y, tape

        @contextmanager
        def watching() -> Iterator[None]:
            observer = Observer(spare.bounds, spare.turn.batch)
            observer.in_forward = False
            with observer:
                yield
            own.extend(observer.generators.values() if not states else ())
            states.append(_states(own, spare.turn))
            if states[-1] != states[0]:
                raise _own_generator()
            writes.append(observer.written())
            if len(writes) > 1:
                _refuse_writes(writes.pop(0), writes[0])

        return probe(forward, watching, first.y, spare.turn, first.observer.dtypes)


_DRAW_SO = (
    "Draw from the default generators of torch, `random` or `np.random`, which the `key` sets, or seed yours in each "
    "call from one of them."
)


def _own_generator() -> Error:
    return Error(
        "A stage draws from a random generator of its own, which no `key` sets, so it gave another result when it ran "
        f"again, and would under another schedule. {_DRAW_SO}"
    )


def _refuse_writes(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> None:
    if captured := [memory for storage, memory in first.items() if storage in second]:
        for memory in captured:
            memory.restore()
        raise Error(
            f"A stage changed a tensor of shape {captured[0].shape} that it captures from outside, such as a module's "
            "buffer. Pass what should change as state; fp.from_module does that for a module."
        )


def _states(own: Sequence[Any], turn: Turn) -> dict[int, Any]:
    return {id(generator): generators.state_of(generator) for generator in own if generator not in turn.generators}


def _fingerprints(y: Packet) -> list[Tensor]:
    return list(map(fingerprint, y.tensors))
