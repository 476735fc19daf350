"""Steps of a save or a load that succeed on all processes, or fail on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from safetensors import SafetensorError

from fpipe.errors import Error

T = TypeVar("T")


def exchange(world: Any, value: T, label: str) -> list[T]:
    """Each process's `value`. Without a world, this process is the only one."""
    return world.exchange(value, label) if world else [value]


def together(
    world: Any, failure: str, label: str, step: Callable[[], T], tell: Callable[[T], Any] = lambda result: result
) -> tuple[T, list[Any]]:
    """The result of `step`, and what each process has to `tell` of its own.

    If it fails anywhere, all raise one error, which begins with `failure`.
    """
    told, cause = None, None
    try:
        told = tell(result := step())
    except (Error, OSError, SafetensorError) as error:
        cause = error
    answers, faults = zip(*exchange(world, (told, cause and str(cause)), label), strict=True)
    for process, fault in enumerate(faults):
        if fault:
            where = f" (process {process})" if len(set(faults)) > 1 else ""
            raise Error(f"{failure}{where}: {fault}") from cause
    return result, list(answers)
