"""Has stages watched the first time that they run, when they do something new, and from time to time."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any

from fpipe.audit.breaches import Size, StageCall, Watched, examine_backward, observe, repeat, try_leftovers
from fpipe.audit.caches import CacheCheck
from fpipe.audit.fills import Fills
from fpipe.audit.leftovers import Leftovers
from fpipe.audit.notes import Notes
from fpipe.audit.probes import UNKNOWN, Conduct, custom_code, is_opaque
from fpipe.audit.trails import Trail, is_switch
from fpipe.audit.tripwires import Tripwires
from fpipe.core import internals, keys
from fpipe.core.packets import Packet
from fpipe.core.trees import flatten
from fpipe.errors import Error
from fpipe.vjp.tape import Tape

_MOST_WATCHED = 32  # calls in search of a new size; a graph that never repeats must not be watched for ever
_FIRST_REVIEW, _LONGEST_GAP = 16, 256  # steps
_OVERWRITES = Conduct(overwrites_outputs=True, overwrites_operands=True)
_KERNELS = frozenset({"numpy", "data_ptr", "ops", "triton"})  # names for ways to compute that leave no trail


class Audit:
    """What one pipeline has learnt about some neighbouring stages, either in training or in evaluation.

    A watched call is a real one. Stages run again only to settle a suspicion, or to probe a backward with custom code.
    If the cheap checks of the other calls find something new, the step runs again, with each call watched and probed.
    """

    def __init__(self, trained: Callable[[], set[int]], leftovers: Leftovers, fills: Fills) -> None:
        """`trained` gives the addresses of the pipeline's trained leaves in this process."""
        self.passed = False
        self.communicates = False
        self._has_partners = False  # whether the first call communicated, which each of its partners has seen too
        self.draws_in_python = False  # from `random` or `np.random`
        self.trail = Trail()  # of the real backwards; it knows what probes have met
        self.notes = Notes()
        self.sizes_under_jit: set[int] = set()  # the numbers of autograd nodes that the traced engine has made
        self._trained, self._leftovers = trained, leftovers
        self._conduct = Conduct()
        self._code: set[Hashable] = set()  # that is custom
        self._opaque = False  # whether some of it leaves no trail
        self._switch_names: set[Hashable] = set()  # those that a probe has met; a log may gain names in every step
        self._tripwires = Tripwires(leftovers, fills)
        self._caches = CacheCheck(fills)
        self._sizes: set[Size] = set()
        self._unwatched: set[Size] = set()
        self._budget = _MOST_WATCHED
        self._steps, self._next_review = 0, _FIRST_REVIEW
        self._due = True  # whether the next call is watched
        self._watches_all = self._again = self._finished = self._unprobed = self._is_rerun = False  # in this step
        self._leftovers_met = 0
        self._may_try_leftovers = False

    @property
    def conduct(self) -> Conduct:
        """That of the backward. Code that has turned up unwatched is taken to overwrite all that it can."""
        return self._conduct | _OVERWRITES if self._unprobed else self._conduct

    @property
    def has_custom_code(self) -> bool:
        return bool(self._code) or self._unprobed

    @property
    def reads_count(self) -> bool:
        """Whether the stages may change course after a number of calls, which replays of a trace would not count."""
        return self._caches.reads_count

    @property
    def is_due(self) -> bool:
        """Whether the next call must be watched."""
        return self._due or self._watches_all or self._has_new_leftovers or self._caches.is_due

    @property
    def is_due_with_partners(self) -> bool:
        """Whether the next call must be watched aside. A partner may have found something, and cannot tell it yet."""
        return self._is_rerun and self._has_partners

    @property
    def _has_new_leftovers(self) -> bool:
        return self._leftovers_met != len(self._leftovers.known)

    @property
    def needs_checking(self) -> bool:
        """Whether the next call must be made within `checking`."""
        return not self._tripwires.is_armed or self._tripwires.guards_batch or self._opaque

    @property
    def may_run_again(self) -> bool:
        """Stages that call collectives may only in their first call, when their partners do the same."""
        return not (self.passed and self.communicates)

    def begin(self, *, is_rerun: bool, knows_more: bool) -> None:
        """Begin a step. `knows_more` says that all processes have just learnt of leftovers."""
        self._is_rerun = is_rerun
        self._watches_all = self._again or (self._watches_all and not self._finished)
        self._again = self._finished = self._unprobed = False
        self._due |= knows_more
        self._may_try_leftovers = knows_more
        self._tripwires.disarm()

    @contextmanager
    def checking(self, call: StageCall) -> Iterator[None]:
        """The cheap checks around a call. Most are set before a step's first call, and read when the step ends."""
        is_first = not self._tripwires.is_armed
        if is_first:
            self._count_step()
        self._tripwires.arm(call, thorough=self._due)
        if self._opaque:
            switches = self._switches(call, captured=is_first)
            self.trail.note_switches(switch for switch in switches if switch[0] in self._switch_names)
        yield
        if is_first:
            self._tripwires.compare_parameters()
            self._again |= self._tripwires.tripped()  # A later stage may take away what this one has left.

    def finish(self, *, sharded: bool) -> bool:
        """End a step, raise what its guards have found, and say whether it must run again."""
        self._tripwires.check_arguments(sharded=sharded)
        self._again |= self._tripwires.tripped()
        self._tripwires.disarm()
        if self._code and self.trail.news() and self._conduct != UNKNOWN:
            self._again = True
            if self._watches_all or not self.may_run_again:  # No probe can meet it.
                self._conduct = UNKNOWN
        self._finished = True
        return self._again

    def run(self, call: StageCall) -> tuple[Packet, Tape | None]:
        """Make the call, and watch it if that is due."""
        if self.is_due or (self._unwatched and self._budget):
            self._budget -= not self.is_due
            y, tape = self.watch(call, aside=False)
            self._again |= self._conduct.draws  # which needs each stage to run on its own
            return y, tape
        self._tripwires.note_call()
        start, compiled = internals.nodes_made(), internals.graphs_compiled()
        y, tape = call.record(call.x, call.context, call.states, None)
        self._due = internals.graphs_compiled() != compiled
        if tape and (size := (internals.nodes_made() - start, tape.hooked)) not in self._sizes:
            self._sizes.add(size)
            self._unwatched.add(size)
            if self._conduct != UNKNOWN and custom_code(tape, tape.survey(tape.roots)) - self._code:
                self._again = self._unprobed = True
        return y, tape

    def watch(self, call: StageCall, *, aside: bool) -> tuple[Packet, Tape | None]:
        """Make the call, and audit it. `aside` says that the real result comes from another run."""
        try:
            with keys.python_borrowed():
                return self._watch(call._replace(context=call.context._replace(seeds_python=True)), aside=aside)
        except Error:
            self._watches_all = True  # in case the caller goes on
            raise

    def _watch(self, call: StageCall, *, aside: bool) -> tuple[Packet, Tape | None]:
        self._tripwires.note_call()  # for the backwards since the last one
        self._leftovers.catch_up()
        self._tripwires.note_call()
        # A search for a new size watches amid a step, when the gradient sums leave no room for copies of parameters.
        spare, first = call.copied(), observe(call, self._trained(), self._leftovers, copies_given=self.is_due)
        self._sizes.add(first.size)
        self._unwatched.discard(first.size)
        met = len(self._leftovers.known)  # Those that this call adds are tried in the next.
        self.communicates |= first.observer.communicates
        self.draws_in_python |= first.observer.python_drew()
        self._tripwires.excuse(change for _, change in first.changes)
        if first.written:
            self._leftovers.flags.update(change.slot for _, change in first.changes)
        is_new = not first.code <= self._code
        self._code |= first.code
        names_kernel = not _KERNELS.isdisjoint(self._tripwires.captured.names)
        self._opaque = any(names_kernel or is_opaque(code) for code in self._code)
        with internals.without_dispatch_modes():
            if self.communicates:
                self._settle_together(spare, first, is_new=is_new, aside=aside)
            else:
                self._settle(spare, first, is_new=is_new)
        for number, changes in groupby(first.changes, itemgetter(0)):
            self._leftovers.add_plain(number, [change for _, change in changes], appended=False)
        self._has_partners |= self.communicates and not self.passed
        self.passed, self._due, self._may_try_leftovers = True, False, False
        self._leftovers_met = met
        return first.y, first.tape

    def _settle(self, call: StageCall, first: Watched, *, is_new: bool) -> None:
        """Run the stages again as often as it takes to settle what `first` has left in doubt."""
        if (is_new or self._watches_all or (self._due and self._opaque)) and self._conduct != UNKNOWN:
            self._probe(call, first, runs=bool(first.code))  # It tells whether the backward communicates.
        runs_python = bool(first.code) or first.observer.hooks_saved_tensors  # in its backward
        tries_backward = runs_python and not self.communicates
        if first.reaches_leftovers:
            is_unsure = self._has_new_leftovers or self._watches_all or is_new
            try_leftovers(call, first, self._leftovers, backward=tries_backward and is_unsure)
        if first.is_suspect:
            repeat(call.copied(), first, self._trained(), self._leftovers)
        if self.communicates:
            self._caches.skip()
        else:
            self._caches.run(call, first)
        if tries_backward:
            self.notes.find(call, first, self._leftovers.flags)

    def _settle_together(self, call: StageCall, first: Watched, *, is_new: bool, aside: bool) -> None:
        """Partners in a collective must run again alike, although one alone may keep a log or have a hook.

        So they go by what all know: that this is their first call, or that the step is being run again.
        """
        self._caches.skip()
        if self._may_try_leftovers:
            try_leftovers(call, first, self._leftovers, backward=True, may_fail=False)
        if not self.passed or aside:
            repeat(call.copied(), first, self._trained(), self._leftovers)
        if not self.passed:
            self._probe(call, first, runs=first.tape is not None)
        elif is_new:
            self._conduct = UNKNOWN

    def _probe(self, call: StageCall, first: Watched, *, runs: bool) -> None:
        trail, switches = Trail(), dict(self._switches(call, captured=True) if self._opaque else ())
        if runs:
            probed = examine_backward(call, first, trail, self._leftovers)
            self._tripwires.excuse(probed.changes)
            self._caches.note_backward(call, probed.changes)
            self.communicates |= probed.communicates
            if first.code:
                self._conduct |= probed.conduct
        trail.note_switches(switches.items())
        self._switch_names |= switches.keys()
        self.trail.known |= trail.news()

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps == self._next_review:
            self._next_review += min(self._steps, _LONGEST_GAP)
            self._due, self._budget = True, _MOST_WATCHED

    def _switches(self, call: StageCall, *, captured: bool) -> Iterator[tuple[Hashable, Any]]:
        """With names: the fields of the batch, the leaves of the state, and perhaps what the stages capture."""
        if captured:
            yield from self._tripwires.entries(is_switch)
        if isinstance(call.context.batch, Mapping):
            yield from call.context.batch.items()
        for bound in call.bounds:
            yield from (((bound.number, at), x) for at, x in enumerate(flatten(call.states.get(bound.number))[0]))
