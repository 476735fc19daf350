"""From the example's calls and the cuts: the stage of each call, and the leaves of each stage."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from torch import nn

from fpipe.errors import Error
from fpipe.modules.calls import FORWARD
from fpipe.modules.copies import Blueprint
from fpipe.modules.example import LayerCall
from fpipe.modules.tape import Route, Site


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


class ModuleLayout:
    """Puts every module on the example's time line, also those that it did not call, and cuts that line.

    A position is a tick and, to order modules that share one, a rank in `named_modules()`.
    """

    def __init__(self, blueprint: Blueprint, calls: Sequence[LayerCall], reads: Mapping[str, set[int]], cuts: set[str]):
        self.submodules, self.reads, self.calls_and_pieces = blueprint.submodules, reads, calls
        self.calls = [call for call in calls if not call.piece]
        self.rank = {name: rank for rank, name in enumerate(self.submodules)}
        self.spans = self._spans()
        for call in self.calls:
            if call.name in cuts and call.in_function:
                raise Error(
                    f"The cut {call.name!r} lies within an autograd.Function. "
                    "If that is gradient checkpointing, pass use_reentrant=False to it."
                )
        starts = sorted((start, self.rank[name], name) for name in cuts for start, _ in self.spans[name])
        if starts and not any(tick < starts[0][0] for ticks in reads.values() for tick in ticks):
            starts.pop(0)  # nothing to hold before the first cut, so it begins stage 0
        self.names = ["start", *(name for *_, name in starts)]
        self.bounds = [(tick, rank) for tick, rank, _ in starts]

    def _spans(self) -> dict[str, list[tuple[int, int]]]:
        """A module's calls; else its descendants' first calls, as one; else the moment after its elder siblings."""
        spans = defaultdict(list)
        for call in self.calls:
            spans[call.name].append((call.start, call.end))
        firsts: dict[str, list[int]] = defaultdict(list)
        for name, (first, *_) in spans.items():
            while name:
                name = _parent(name)
                firsts[name] += first
        latest: dict[str, int] = {}
        for name in self.submodules:
            if not spans[name]:
                ticks = firsts[name] or [latest.get(_parent(name), 0)]
                spans[name] = [(min(ticks), max(ticks))]
            latest[name] = spans[name][0][0]
            if name:
                latest[_parent(name)] = max(latest[_parent(name)], spans[name][0][1])
        return dict(spans)

    def _stages(self, name: str) -> list[tuple[int, int]]:
        """The stages in which each of a module's calls begins and ends."""
        rank, last = self.rank[name], max(self.rank[inner] for inner in self.submodules[name].within)
        return [
            (bisect_right(self.bounds, (start, rank)), bisect_right(self.bounds, (end, last if start == end else -1)))
            for start, end in self.spans[name]
        ]

    def leaves(self, state: set[str]) -> list[set[str]]:
        """For each stage, the leaves that it read, and those of its modules, which another batch may read."""
        held: list[set[str]] = [set() for _ in self.names]
        called = {call.name for call in self.calls}
        for name, node in self.submodules.items():
            for first, last in self._stages(name):
                if first == last and name in called:
                    held[first] |= node.all_leaves
                else:  # An uncalled module is held where it would run, so that another loss_fn finds the same layout.
                    held[first].update(leaf for leaf in node.leaves if name not in called or not self.reads[leaf])
        used_state = {leaf for leaf in state if self.reads[leaf]}  # it lives only where it is read
        held = [leaves - used_state for leaves in held]
        for leaf, ticks in self.reads.items():
            for tick in ticks:
                held[self.stage_at(tick)].add(leaf)
        return held

    def stage_at(self, tick: int) -> int:
        return bisect_right(self.bounds, (tick, len(self.rank)))

    def route(self, may_skip: Callable[[str], bool], replayed: Container[str]) -> Route:
        """The route whose units are the largest modules that lie within one stage and that `may_skip` accepts.

        The hooks in `replayed` are no units, and lie in none.
        """
        calls = self.calls_and_pieces
        unfit = {(x.name, x.piece) for x in calls if not x.skippable or any(hook in replayed for hook in x.hooks)}
        stages = {name: self._stages(name) for name in self.submodules}
        whole = {name for name in self.submodules if all(a == b for a, b in stages[name]) and may_skip(name)}
        unfit |= {(name, piece) for name in self.submodules.keys() - whole for piece in ("", FORWARD)}
        unfit |= {(x.name, x.piece) for x in calls if x.piece and self.stage_at(x.start) != self.stage_at(x.end - 1)}
        pieces = {(x.name, x.piece): (x.name, x.piece) not in unfit for x in calls if x.piece}
        units = {name for name in self.submodules if (name, "") not in unfit}
        units -= {name for name in self.submodules if type(self.submodules[name].module).forward is nn.Module.forward}
        seen, ends, counts, hidden_until = defaultdict(list), dict[Site, int](), Counter[Any](), 0
        for call in calls:
            if call.start > hidden_until:
                if not call.piece:
                    seen[call.name].append(bisect_right(self.bounds, (call.start, self.rank[call.name])))
                key = (call.name, call.piece) if call.piece else call.name
                if pieces.get((call.name, call.piece), call.name in units):
                    hidden_until = call.end
                else:
                    ends[key, counts[key]] = self.stage_at(call.end - 1)
                counts[key] += 1
        ticks = {tick for tick, _ in self.bounds}
        openers = {name for name in seen if any(start in ticks for start, _ in self.spans[name])}
        hidden = {inner for name in units for inner in self.submodules[name].within[1:]}
        others = {name: [first for first, _ in stages[name]] for name in self.submodules if name not in hidden}
        patterns = {name: (re.sub(r"\d+", "*", name), self.rank[name]) for name in units}
        in_order = {name: tuple(each) for name, each in (others | seen).items()}
        hooked = {call.name for call in calls if call.has_added_hooks}
        return Route(len(self.names), in_order, openers, patterns, pieces, ends, hooked)
