"""What runs a pipeline's stages, and what it learns about them from one step to the next."""

import re
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from torch import Tensor

from fpipe.audit.audit import Audit
from fpipe.audit.audited import Audited, Audits, trained_addresses
from fpipe.audit.fills import Fills
from fpipe.audit.leftovers import Leftovers
from fpipe.core import keys
from fpipe.core.fingerprints import any_true
from fpipe.core.packets import Packet
from fpipe.core.pending import arrived, has_arrived, may_be_pending
from fpipe.core.stage import Stage
from fpipe.core.trees import flatten, fresh
from fpipe.vjp.carrying import carrying
from fpipe.vjp.remat import not_repeatable, rematerialised
from fpipe.vjp.segments import Backward, Bound, Compiler, Forward, MicrobatchContext, Segment, States, chained

_WRONG_DEVICE = re.compile("cpu|cuda tensor|is_cuda", re.IGNORECASE)


class Engines:
    """The eager and the traced engine of one pipeline, and the audits of its stages."""

    def __init__(self, stages: Sequence[Stage] = ()) -> None:
        self.leftovers = Leftovers([stage.fn for stage in stages])
        self._fills = Fills(self.leftovers)
        self._undo_reruns: Callable[[], None] | None = None  # in what stages capture, while a step runs again
        self._audits: dict[tuple[int, int], Audits] = {}  # by first and last stage
        self._segments: weakref.WeakSet[Audited] = weakref.WeakSet()  # of this step
        self._read: set[tuple[int, int]] = set()  # (a segment's first stage, the place of a leaf of the batch)
        self._started: set[int] = set()  # the first stages of the segments that have run on a device
        # To seed Python's and NumPy's generators takes as long as a small layer. Once a step has shown that no stage
        # draws from them, later steps only check that.
        self._has_run = self._needs_python_seeded = False
        self._python_state: Any = None  # at the start of a step that does not seed them
        self._verdicts: dict[tuple[int, str], Tensor] = {}  # by stage: whether a rerun differed, on the device

    @property
    def nonlinear(self) -> bool:
        """Becomes True, and stays so, once a stage's backward has been seen not to be linear in its cotangent."""
        return any(audits.training.conduct.nonlinear for audits in self._audits.values())

    def communicate(self) -> bool:
        """Whether a stage has been seen to call collectives of its own."""
        return any(audit.communicates for audits in self._audits.values() for audit in audits)

    def have_all_run(self) -> bool:
        """Whether every stage has been watched once."""
        return all(any(audit.passed for audit in audits) for audits in self._audits.values())

    def begin(self, news: Sequence[bytes] | None = None) -> None:
        """Begin a step. If it is one that runs again, `news` has the leftovers that all processes have found."""
        if news is None:
            self._fills.begin_step()
            self._undo_reruns = None
        elif self._undo_reruns is None:
            backup = self.leftovers.backup(n for first, last in self._audits for n in range(first, last + 1))
            # What the first run has left alone is no log. A signal handler may set it meanwhile.
            self._undo_reruns = partial(backup.restore, only=self.leftovers.changed)
        self._fills.learn(self.leftovers.learn(news or ()))
        self._python_state = keys.python_state() if self._has_run and not self._needs_python_seeded else None
        for audits in self._audits.values():
            for audit in audits:
                audit.begin(is_rerun=news is not None, knows_more=bool(news))

    def finish(self, *, sharded: bool = False) -> bool:
        """End a rank's row, and raise any verdict that was put off. True says that the step must run again.

        Under `fp.local`, other ranks may still be gathering shards or running forwards.
        """
        again = [audit.finish(sharded=sharded) for audits in self._audits.values() for audit in audits]
        verdicts, self._verdicts = self._verdicts, {}
        for stage, differed in verdicts.items():
            if any_true([differed]):
                raise not_repeatable(*stage)
        drew_unseeded = self._python_state not in (None, keys.python_state())
        self._needs_python_seeded |= drew_unseeded or any(
            audit.draws_in_python or audit.has_custom_code for audits in self._audits.values() for audit in audits
        )
        self._has_run = True
        return drew_unseeded or any(again) or bool(self.leftovers.news)

    def conclude(self) -> None:
        """End a step that need not run again. Logs keep what its first run has added, and no more."""
        undo, self._undo_reruns = self._undo_reruns, None
        if undo:
            undo()

    def forward_only(self, stages: Sequence[Bound], *, parents: bool) -> Segment:
        """A segment that runs as in training, where a stage may register hooks or differentiate, and drops its graph.

        The leaves in `trained` need not require grad yet.
        """
        leaves = {id(leaf): leaf.detach().requires_grad_() for bound in stages for leaf in bound.trained}
        swapped = partial(fresh, convert=lambda leaf: leaves.get(id(leaf), leaf))
        bounds = [
            b._replace(params=swapped(b.params), trained=swapped(b.trained), tied=swapped(b.tied)) for b in stages
        ]
        inner = self.segment(bounds, without_backward=True, parents=parents)
        return lambda x, context, states: (inner(x, context._replace(backward=Backward.WHOLE), states)[0], None)

    def segment(
        self, stages: Sequence[Bound], *, without_backward: bool = False, parents: bool = True, recomputes: bool = False
    ) -> Segment:
        """One segment for neighbouring stages, for one step. Each with `remat` or a carry in use stands alone.

        `parents` and `recomputes` say whether any microbatch has a parent, or an R.
        """
        segments = []
        for _, run in groupby(
            stages, lambda b: (b.stage.jit, b.number if b.stage.remat or (parents and b.stage.carry) else None)
        ):
            bounds = list(run)
            segment = self._audited(bounds, without_backward)
            if bounds[0].stage.remat or recomputes:
                stage = bounds[0].number, bounds[0].stage.name
                self._verdicts.pop(stage, None)  # of a step that failed
                segment = partial(rematerialised, segment, partial(self._judge, stage), always=bounds[0].stage.remat)
            segments.append(partial(carrying, segment, bounds[0]) if parents and bounds[0].stage.carry else segment)
        whole = segments[0] if len(segments) == 1 else partial(chained, segments)
        return partial(self._forward, stages[0].number, whole)

    def _forward(self, first: int, inner: Segment, x: Packet, context: MicrobatchContext, states: States) -> Forward:
        if self._python_state is not None:
            context = context._replace(seeds_python=False)
        if may_be_pending(context.generators):
            return self._fetching(first, inner, x, context, states)
        return inner(x, context, states)

    def _fetching(self, first: int, inner: Segment, x: Packet, context: MicrobatchContext, states: States) -> Forward:
        """Run a segment with plain tensors for the leaves of the batch that it has read before."""
        leaves, structure = flatten(context.batch)
        places = {(first, index): leaf for index, leaf in enumerate(leaves)}

        def run(x: Packet, states: States) -> Forward:
            given = [arrived(leaf) if place in self._read else leaf for place, leaf in places.items()]
            return inner(x, context._replace(batch=structure.unflatten(given)), states)

        spare = None if first in self._started else (x.copied(), dict(states))
        self._started.add(first)
        try:
            result = run(x, states)
        except RuntimeError as error:
            if spare is None or not _WRONG_DEVICE.search(str(error)):
                raise
            # TorchScript and C++ extensions take a `Pending` tensor for the host's.
            self._read |= places.keys()
            states.update(spare[1])
            return run(spare[0], states)
        self._read |= {place for place, leaf in places.items() if has_arrived(leaf)}
        return result

    def _judge(self, stage: tuple[int, str], differed: Tensor) -> None:
        """To read a device's tensor now would make the schedule wait for it."""
        if not differed.is_cpu:
            self._verdicts[stage] = differed | self._verdicts.get(stage, differed)
        elif differed:
            raise not_repeatable(*stage)

    def _audited(self, bounds: Sequence[Bound], without_backward: bool) -> Segment:
        if (key := (bounds[0].number, bounds[-1].number)) not in self._audits:
            trained = partial(trained_addresses, self._segments)
            self._audits[key] = Audits(*[Audit(trained, self.leftovers, self._fills) for _ in Audits._fields])
        # A trace with custom code is checked in its backward.
        option = not (without_backward and self._audits[key].training.has_custom_code) and bounds[0].stage.jit
        if option:
            self._needs_python_seeded, self._python_state = True, None
        segment = Audited(bounds, self._audits[key], self._tracer(bounds, option) if option else None)
        self._segments.add(segment)
        return segment

    @cached_property
    def _tracer(self) -> Compiler:
        from fpipe.jit import Tracer  # slow to import, so only a stage that asks for it pays

        return Tracer()
