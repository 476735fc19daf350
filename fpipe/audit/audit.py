"""Has stages watched the first time that they run, and again when they do something new."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from fpipe.audit.breaches import Size, StageCall, Watched, compare, examine_backward, observe
from fpipe.audit.probes import UNKNOWN, Conduct, custom_code
from fpipe.audit.trails import Trail
from fpipe.core import internals, keys
from fpipe.core.packets import Packet
from fpipe.vjp.tape import Tape

_MOST_WATCHED = 32  # calls; a graph that never repeats must not be watched for ever


class Audit:
    """What one pipeline has learnt about some neighbouring stages, either in training or in evaluation.

    A watched call is a real one. Stages run again only to settle a suspicion, or to probe a backward with custom code.
    If such code turns up in a call that was not watched, the step runs again, with each call probed until one has it.
    """

    def __init__(self, trained: Mapping[int, Tensor]) -> None:
        """`trained` has the pipeline's trained leaves in this process, by address."""
        self.conduct = Conduct()
        self.passed = False
        self.trail = Trail()  # of the real backwards
        self.unprobed: set[Hashable] = set()  # custom code and marks of the trail that no probe has met
        self.sizes_under_jit: set[int] = set()  # the numbers of autograd nodes that the traced engine has made
        self.may_write_unseen = False  # whether the code names a way to write that raises no version counter
        self.draws_in_python = False  # from `random` or `np.random`
        self._trained = trained
        self._code: set[Hashable] = set()
        self._sizes: set[Size] = set()
        self._unwatched: set[Size] = set()
        self._watched = 0
        self.communicates = False
        self._probed = self._came_late = False  # in this step

    @property
    def has_custom_code(self) -> bool:
        return bool(self._code)

    @property
    def is_steady(self) -> bool:
        """Whether the next call goes unwatched."""
        return self.passed and not self.unprobed and not (self._unwatched and self._watched < _MOST_WATCHED)

    def begin(self) -> None:
        """Begin a step."""
        self._probed = self._came_late = False

    def finish(self, only_forwards: bool) -> bool:
        """End a step, and say whether it must run again."""
        # Then every call was probed, and none had that code.
        if self._probed and self.unprobed and not self._came_late and not only_forwards:
            self._give_up()
            self._came_late = True
        if self._code:
            self._note_late(self.trail.news())
        return self._came_late

    def run(self, call: StageCall) -> tuple[Packet, Tape | None]:
        """Make the call, and audit it unless the stages are steady."""
        if not self.is_steady:
            return self.watch(call)
        start = internals.nodes_made()
        y, tape = call.record(call.x, call.context, call.states, None)
        if tape and (size := (internals.nodes_made() - start, tape.hooked)) not in self._sizes:
            self._sizes.add(size)
            self._unwatched.add(size)
            self._note_late(self._new(custom_code(tape, tape.survey(tape.roots))))
        return y, tape

    def watch(self, call: StageCall) -> tuple[Packet, Tape | None]:
        """Make the call, and audit it."""
        with keys.python_borrowed():
            return self._watch(call._replace(context=call.context._replace(seeds_python=True)))

    def _watch(self, call: StageCall) -> tuple[Packet, Tape | None]:
        spare, first = call.copied(), self._observe(call)
        self._watched += 1
        self.communicates |= first.observer.communicates
        self.draws_in_python |= first.observer.python_drew()
        self.may_write_unseen |= first.may_write_unseen
        self._note(self._new(first.code))
        with internals.without_dispatch_modes():
            if first.is_suspect and self._may_run_again():
                compare(first, self._observe(spare.copied()))
            self._probed |= bool(self.unprobed)
            if self.unprobed and first.code:
                self.conduct |= examine_backward(spare, first, trail := Trail())
                self.trail.known |= (marks := trail.news())
                self.unprobed -= first.code | marks
        self.passed = True
        return first.y, first.tape

    def _new(self, code: set[Hashable]) -> set[Hashable]:
        new = code - self._code
        self._code |= new
        return new

    def _note(self, news: set[Hashable]) -> None:
        if self.conduct != UNKNOWN:
            self.unprobed |= news
        if self.unprobed and not self._may_run_again():
            self._give_up()

    def _note_late(self, news: set[Hashable]) -> None:
        self._came_late |= bool(news) and self.conduct != UNKNOWN
        self._note(news)

    def _give_up(self) -> None:
        """Assume the worst of the code that has not been probed."""
        self.conduct, self.unprobed = UNKNOWN, set()

    def _may_run_again(self) -> bool:
        """Stages that call collectives may only in their first call, when their partners do the same."""
        return not (self.passed and self.communicates)

    def _observe(self, call: StageCall) -> Watched:
        watched = observe(call, self._trained)
        self._sizes.add(watched.size)
        self._unwatched.discard(watched.size)
        return watched
