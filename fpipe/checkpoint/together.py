"""Steps of a save or a load that succeed on all processes, or fail on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from safetensors import SafetensorError

from fpipe.errors import Error

T = TypeVar("T")


def exchange(world: Any, value: T, label: str) -> list[T]:
    """Each process's `value`. Without a world, this process is the only one."""
    return world.exchange(value, label) if world else [value]


def together(world: Any, failure: str, label: str, step: Callable[[], T]) -> list[T]:
    """Each process's result of `step`. If it fails anywhere, all raise one error, which begins with `failure`."""
    result: Any = None
    cause = None
    try:
        result = step()
    except (Error, OSError, SafetensorError) as error:
        cause = error
    results, faults = zip(*exchange(world, (result, cause and str(cause)), label), strict=True)
    for process, fault in enumerate(faults):
        if fault:
            where = f" (process {process})" if len(set(faults)) > 1 else ""
            raise Error(f"{failure}{where}: {fault}") from cause
    return list(results)
