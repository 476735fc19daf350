"""Pipeline-parallel training for PyTorch, in the style of JAX.

Names load on first use, so that schedules and the command line work without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fpipe import hf as hf
    from fpipe import layers as layers
    from fpipe import optim as optim
    from fpipe import schedules as schedules
    from fpipe import tree as tree
    from fpipe.checkpoint import load as load
    from fpipe.checkpoint import save as save
    from fpipe.core.cutting import Shared as Shared
    from fpipe.core.leaves import Elsewhere as Elsewhere
    from fpipe.core.leaves import Shard as Shard
    from fpipe.core.microbatches import Microbatches as Microbatches
    from fpipe.core.reducers import Concat as Concat
    from fpipe.core.reducers import Max as Max
    from fpipe.core.reducers import Mean as Mean
    from fpipe.core.reducers import Min as Min
    from fpipe.core.reducers import Sum as Sum
    from fpipe.core.stage import Stage as Stage
    from fpipe.errors import Error as Error
    from fpipe.modules import from_module as from_module
    from fpipe.modules import meta_parameters as meta_parameters
    from fpipe.packing import pack as pack
    from fpipe.pipeline import Pipeline as Pipeline
    from fpipe.pipeline.sequential import sequential as sequential
    from fpipe.planner import Hardware as Hardware
    from fpipe.planner import Plan as Plan
    from fpipe.planner import plan as plan
    from fpipe.programs import passes as passes
    from fpipe.programs import pictures as pictures
    from fpipe.programs.kinds import ActionKind as ActionKind
    from fpipe.programs.schedule import Schedule as Schedule
    from fpipe.programs.simulate import Costs as Costs
    from fpipe.programs.simulate import simulate as simulate
    from fpipe.programs.timeline import Timeline as Timeline
    from fpipe.runtime import effects as effects
    from fpipe.runtime.contexts import ActionContext as ActionContext
    from fpipe.vjp.split import split_vjp as split_vjp
    from fpipe.worlds.connect import connect as connect
    from fpipe.worlds.local import local as local
    from fpipe.worlds.world import World as World

_MODULES = {
    "effects": "runtime.effects",
    "hf": "hf",
    "layers": "layers",
    "optim": "optim",
    "passes": "programs.passes",
    "pictures": "programs.pictures",
    "schedules": "schedules",
    "tree": "tree",
}
_HOMES = {
    "ActionContext": "runtime.contexts",
    "ActionKind": "programs.kinds",
    "Concat": "core.reducers",
    "Costs": "programs.simulate",
    "Elsewhere": "core.leaves",
    "Error": "errors",
    "Hardware": "planner",
    "Max": "core.reducers",
    "Mean": "core.reducers",
    "Microbatches": "core.microbatches",
    "Min": "core.reducers",
    "Pipeline": "pipeline",
    "Plan": "planner",
    "Schedule": "programs.schedule",
    "Shard": "core.leaves",
    "Shared": "core.cutting",
    "Stage": "core.stage",
    "Sum": "core.reducers",
    "Timeline": "programs.timeline",
    "World": "worlds.world",
    "connect": "worlds.connect",
    "from_module": "modules",
    "load": "checkpoint",
    "local": "worlds.local",
    "meta_parameters": "modules",
    "pack": "packing",
    "plan": "planner",
    "save": "checkpoint",
    "sequential": "pipeline.sequential",
    "simulate": "programs.simulate",
    "split_vjp": "vjp.split",
}
__all__ = sorted({*_MODULES, *_HOMES} - {"hf"})  # which needs an extra


def __getattr__(name: str) -> Any:
    if name not in _MODULES | _HOMES:
        raise AttributeError(f"module 'fpipe' has no attribute {name!r}")
    module = import_module(f"fpipe.{_MODULES.get(name) or _HOMES[name]}")
    value = globals()[name] = module if name in _MODULES else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__
