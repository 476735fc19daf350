"""Has stages watched the first time that they run and whenever their graph takes a new size."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from fpipe.stages import internals
from fpipe.stages.breaches import Call, Size, Watched, compare, examine_backward, observe
from fpipe.stages.packets import Packet
from fpipe.stages.probes import UNKNOWN, Conduct, custom_code
from fpipe.stages.tape import Tape

_MOST_WATCHED = 32  # calls; a graph that never repeats must not be watched for ever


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
        self._sizes: set[Size] = set()
        self._unwatched: set[Size] = set()
        self._watched = 0
        self.communicates = False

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
        return not (self.passed and self.communicates)

    def watch(self, call: Call) -> tuple[Packet, Tape | None]:
        """Make the call, and audit it."""
        spare, first = call.copied(), self._observe(call)
        self._watched += 1
        self.communicates |= first.observer.communicates
        self._note(first.code)
        with internals.without_dispatch_modes():
            if first.is_suspect and self._may_run_again():
                compare(first, self._observe(spare.copied()))
            if self.unprobed:
                self.conduct |= examine_backward(spare, first)
                self.unprobed = set()
        self.passed = True
        return first.y, first.tape

    def _observe(self, call: Call) -> Watched:
        watched = observe(call, self._trained)
        self._sizes.add(watched.size)
        self._unwatched.discard(watched.size)
        return watched
