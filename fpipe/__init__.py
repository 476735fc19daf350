"""Pipeline-parallel training for PyTorch, in the style of JAX.

Names load on first use, so that schedules and the command line work without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fpipe import optim as optim
    from fpipe import schedules as schedules
    from fpipe.errors import Error as Error
    from fpipe.interpreter import effects as effects
    from fpipe.interpreter.contexts import ActionContext as ActionContext
    from fpipe.modules import from_module as from_module
    from fpipe.modules import meta_parameters as meta_parameters
    from fpipe.pipeline import Pipeline as Pipeline
    from fpipe.planner import Plan as Plan
    from fpipe.planner import plan as plan
    from fpipe.programs import passes as passes
    from fpipe.programs import pictures as pictures
    from fpipe.programs.kinds import ActionKind as ActionKind
    from fpipe.programs.schedule import Schedule as Schedule
    from fpipe.programs.simulate import Costs as Costs
    from fpipe.programs.simulate import simulate as simulate
    from fpipe.programs.timeline import Timeline as Timeline
    from fpipe.stages.microbatches import Microbatches as Microbatches
    from fpipe.stages.microbatches import Shared as Shared
    from fpipe.stages.reducers import Concat as Concat
    from fpipe.stages.reducers import Mean as Mean
    from fpipe.stages.reducers import Sum as Sum
    from fpipe.stages.sequential import sequential as sequential
    from fpipe.stages.split import split_vjp as split_vjp
    from fpipe.stages.stage import Stage as Stage
    from fpipe.stages.trees import Elsewhere as Elsewhere
    from fpipe.stages.trees import Shard as Shard
    from fpipe.storage import load as load
    from fpipe.storage import save as save
    from fpipe.worlds.connect import connect as connect
    from fpipe.worlds.local import local as local
    from fpipe.worlds.world import World as World

_MODULES = {
    "effects": "interpreter.effects",
    "optim": "optim",
    "passes": "programs.passes",
    "pictures": "programs.pictures",
    "schedules": "schedules",
}
_HOMES = {
    "ActionContext": "interpreter.contexts",
    "ActionKind": "programs.kinds",
    "Concat": "stages.reducers",
    "Costs": "programs.simulate",
    "Elsewhere": "stages.trees",
    "Error": "errors",
    "Mean": "stages.reducers",
    "Microbatches": "stages.microbatches",
    "Pipeline": "pipeline",
    "Plan": "planner",
    "Schedule": "programs.schedule",
    "Shard": "stages.trees",
    "Shared": "stages.microbatches",
    "Stage": "stages.stage",
    "Sum": "stages.reducers",
    "Timeline": "programs.timeline",
    "World": "worlds.world",
    "connect": "worlds.connect",
    "from_module": "modules",
    "load": "storage",
    "local": "worlds.local",
    "meta_parameters": "modules",
    "plan": "planner",
    "save": "storage",
    "sequential": "stages.sequential",
    "simulate": "programs.simulate",
    "split_vjp": "stages.split",
}
__all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fpipe' has no attribute {name!r}")
    module = import_module(f"fpipe.{_MODULES.get(name) or _HOMES[name]}")
    value = globals()[name] = module if name in _MODULES else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__
