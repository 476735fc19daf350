"""Checks the guess that a sequence in the batch, such as a DataLoader's `[x, y]`, holds fields and not examples.

The values cannot tell, but the model can: it has a fixed number of fields, and takes any number of examples.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from fpipe.core.cutting import WAY_OUT, split
from fpipe.core.microbatches import Microbatches
from fpipe.core.paths import Finder
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

_UNUSABLE = "not an example"


def check_fields(forward: Callable[[Microbatches], object], batch: Tree, count: int, paths: Collection[str]) -> None:
    """Refuse the batch if the model's `forward` reads, and accepts, one more entry in the sequences at `paths`."""
    parts = split(batch, count)

    def accepts(chosen: Collection[str], filler: Sequence[Any]) -> bool:
        try:
            forward(Microbatches(_lengthened(part, chosen, filler) for part in parts))
        except Exception:
            return False
        return True

    # Sequences side by side, such as images and their targets, must grow together. The batch around them must not.
    for chosen in filter(None, ({""} & set(paths), set(paths) - {""})):
        if not accepts(chosen, [_UNUSABLE]) and accepts(chosen, []):
            raise Error(
                f"The entries at {min(chosen) or 'the top'!r} of the batch could be examples or fields: they are of "
                "one kind, and the stages take any number of them. Stack examples into one tensor. Put fields in a "
                f"dict, or unpack them in a stage, as in `a, b = batch`. {WAY_OUT}"
            )


def _lengthened(tree: Tree, paths: Collection[str], filler: Sequence[Any]) -> Tree:
    """Each chosen sequence gets `filler`, and then its last entry again, so that `[-1]` finds what it did before."""
    finder = Finder(tree)
    chosen = {id(finder.find(path)) for path in paths}
    nodes, structure = flatten(tree, lambda node: id(node) in chosen)
    return structure.unflatten([type(x)([*x, *filler, x[-1]]) if id(x) in chosen else x for x in nodes])
