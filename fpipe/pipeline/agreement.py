"""The exchange that opens every collective call, in which ranks make sure that they mean the same thing."""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fpipe.core.stage import Stage
from fpipe.errors import Error
from fpipe.worlds.world import World

SAME_BATCH = " All ranks of a replica must pass the same batch: seed the shuffle, and pick data by world.replica."


def agree(world: World, call: str, facts: Mapping[str, str], extra: Any = None, paths: Sequence[str] = ()) -> list[Any]:
    """Raise on every rank unless all have the same facts. Returns each process's `extra`.

    The fact "batch" is compared only within a replica. `paths` are those of the call's tree, to say where it differs.
    """
    said = world.exchange((facts, extra), call)
    faults: dict[str, str] = {}
    for process, (theirs, _) in enumerate(said):
        if theirs == said[0][0] and world.replicas == 1:
            continue
        head = world.grid.process(0, world.grid.member(process).replica, 0)
        for name, value in theirs.items():
            other = head if name == "batch" else 0
            if (expected := said[other][0].get(name)) != value:
                found = f"{world.grid.name(other)} has {expected}, and {world.grid.name(process)} has {value}"
                faults.setdefault(name, f"The ranks disagree on the {name}: {found}.{SAME_BATCH * (name == 'batch')}")
    if faults:
        trees = [set(theirs) for theirs in world.exchange(paths, call)]
        if odd := sorted(set.union(*trees) - set.intersection(*trees)):
            faults["paths"] = f"Only some ranks have {odd[0]!r}. All need the same paths; a leaf may be fp.Elsewhere()."
        raise Error("\n".join(faults.values()))
    return [extra for _, extra in said]


def digest(value: Any) -> str:
    return f"checksum {zlib.crc32(repr(value).encode()):08x}"


def describe_tree(paths: Sequence[str]) -> str:
    return f"{len(paths)} leaves, {digest(paths)}"


def describe_stages(stages: Sequence[Stage]) -> str:
    def identity(stage: Stage) -> tuple[Any, ...]:
        fn, bound = stage.fn, []
        while isinstance(fn, partial):  # integers and strings may rightly name a rank or a device
            bound += [value for value in (*fn.args, *fn.keywords.values()) if isinstance(value, bool | float)]
            fn = fn.func
        code = getattr(fn, "__code__", None)
        source = code and (code.co_firstlineno, code.co_names)
        return stage.name, source, bound, stage.params, stage.state, stage.combine, stage.carry

    return f"{len(stages)} stages, {digest(list(map(identity, stages)))}"
