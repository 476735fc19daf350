"""Runs one rank's row of a lowered program."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from fpipe.interpreter.effects import Compute, Effects, Recv, Send, Wait
from fpipe.interpreter.recovery import Recovery
from fpipe.interpreter.seeds import Seeds
from fpipe.interpreter.weights import Resident, Sharded
from fpipe.programs.actions import COMPUTES, RECEIVES, SENDS, WAITS, Action, B, F, I, Kind, W
from fpipe.stages import internals
from fpipe.stages.packets import Packet, pack
from fpipe.stages.reducers import Tally
from fpipe.stages.segments import Backward, Segment, States, Turn
from fpipe.stages.tape import InputPass, WeightPass
from fpipe.stages.trees import Tree

_FORWARD_TRANSFERS = frozenset({Kind.SEND_F, Kind.RECV_F, Kind.WAIT_F})
_MEANING = {F: "forward", B: "backward", I: "input gradient", W: "weight gradient"}

# Whether a value flows forward, the slot that consumes it, and its microbatch.
Address = tuple[bool, int, Any]


class Task(NamedTuple):
    """One rank's part in one step."""

    row: Sequence[Action]
    hosts: Sequence[int]  # the process of each slot
    segments: Mapping[int, Segment]
    batches: Sequence[Tree]
    generators: tuple[torch.Generator, ...]
    key: int
    replica: int
    seeds: Seeds
    describe: Callable[[int], str]  # a slot, for messages
    timer: Callable[[Action], AbstractContextManager[Any]] | None


def interpret(task: Task, weights: Resident, states: States, recovery: Recovery) -> Effects[Tally | None]:
    """Run the row, to its end even if the step fails. Gradients go to `weights`. The last slot's rank has a tally."""
    machine = _Machine(task, weights, states, recovery)
    sharded = weights if isinstance(weights, Sharded) else None
    receives: dict[Address, Any] = {}
    sends: dict[Address, Any] = {}
    last = len(task.hosts) - 1
    for action in task.row:
        slot, kind, microbatch = action
        if kind in COMPUTES:
            if kind is not W and (address := (kind is F, slot, microbatch)) in receives:
                machine.accept(address, (yield from recovery.attempt(Wait(receives.pop(address), action), None)))
            if sharded:
                yield from sharded.ready(action)
            if slot == last and kind is not F:
                yield from task.seeds.prepare(machine.tally, recovery)
            if not recovery.failed:
                yield Compute(action)
                machine.compute(action)
        elif microbatch is not None:
            forward = kind in _FORWARD_TRANSFERS
            step = 1 if forward else -1
            address = forward, slot + step, microbatch
            if kind in RECEIVES:
                receive = Recv(task.hosts[slot - step], action)
                receives[forward, slot, microbatch] = yield from recovery.attempt(receive, receive)
            elif kind in SENDS:
                peer = task.hosts[slot + step]
                sends[address] = yield from recovery.attempt(
                    Send(peer, None if recovery.failed else machine.values.pop(address), action),
                    Send(peer, None, action),
                )
            elif kind in WAITS:
                yield from recovery.attempt(Wait(sends.pop(address), action), None)
        elif kind is Kind.REDUCE_GRAD:
            yield from weights.reduce(action)
        elif sharded and kind is Kind.UNSHARD:
            yield from sharded.unshard(action)
        elif sharded:
            sharded.reshard(action)
    return machine.tally


class _Machine:
    """The values between computes. Each is popped by its one consumer, so nothing outlives its last use."""

    def __init__(self, task: Task, weights: Resident, states: States, recovery: Recovery) -> None:
        self.values: dict[Address, Packet] = recovery.store()
        self.tally: Tally | None = None
        self._task, self._weights, self._states, self._recovery = task, weights, states, recovery
        self._input_passes: dict[tuple[int, Any], tuple[InputPass, int]] = recovery.store()
        self._weight_passes: dict[tuple[int, Any], WeightPass] = recovery.store()
        self._backward = {(a.stage, a.microbatch): a.kind for a in task.row if a.kind is B or a.kind is I}
        self._watched = task.timer is not None or internals.profiling()
        self._nothing = pack(None)

    def accept(self, address: Address, packet: Packet | None) -> None:
        if packet is None:
            self._recovery.fail(None)
        elif not self._recovery.failed:
            self.values[address] = packet

    def compute(self, action: Action) -> None:
        try:
            if self._watched:
                timer = self._task.timer(action) if self._task.timer else nullcontext()
                with torch.profiler.record_function(str(action)), timer:
                    self._compute(*action)
            else:
                self._compute(*action)
        except Exception as error:
            error.add_note(
                f"fpipe: raised in action {action}, the {_MEANING[action.kind]} of microbatch {action.microbatch} "
                f"through {self._task.describe(action.stage)}."
            )
            self._recovery.fail(error)

    def _compute(self, slot: int, kind: Kind, microbatch: Any) -> None:
        if kind is F:
            self._forward(slot, microbatch)
        elif kind is W:
            self._weight_passes.pop((slot, microbatch))(self._weights.sums)
        else:
            self._input_gradient(slot, microbatch)
            if kind is B:
                self._compute(slot, W, microbatch)

    def _forward(self, slot: int, microbatch: int) -> None:
        task = self._task
        kind = self._backward.get((slot, microbatch))
        backward = Backward.NONE if kind is None else Backward.WHOLE if kind is B else Backward.SPLIT
        turn = Turn(task.batches[microbatch], backward, task.generators, (task.key, task.replica, microbatch))
        x = self.values.pop((True, slot, microbatch)) if slot else self._nothing
        y, input_pass = task.segments[slot](x, turn, self._states)
        if isinstance(self._weights, Sharded):
            y = self._weights.outliving(slot, y)
        if input_pass is not None:
            self._input_passes[slot, microbatch] = input_pass, len(y.wanted)
        if slot + 1 < len(task.hosts):
            self.values[True, slot + 1, microbatch] = y
            return
        tally = Tally.of(y.tree(), (task.replica, microbatch))
        self.tally = tally if self.tally is None else self.tally.merge(tally)
        if input_pass is not None:
            task.seeds.note(microbatch, y)

    def _input_gradient(self, slot: int, microbatch: int) -> None:
        """A packet of cotangents has those that are not zero, and `wanted` says which they are."""
        input_pass, count = self._input_passes.pop((slot, microbatch))
        is_last = slot + 1 == len(self._task.hosts)
        packet = self._task.seeds.cotangents(microbatch) if is_last else self.values.pop((False, slot, microbatch))
        given = dict(zip(packet.wanted, packet.tensors, strict=True))
        dx, self._weight_passes[slot, microbatch] = input_pass(
            [given.get(at) for at in range(count)], self._weights.sums
        )
        if slot:
            found = {at: grad.to_dense() if grad.is_sparse else grad for at, grad in enumerate(dx) if grad is not None}
            self.values[False, slot - 1, microbatch] = Packet(tuple(found.values()), None, tuple(found))
