"""Checks the guess that a sequence in the batch, such as a DataLoader's `[x, y]`, holds fields and not examples.

The values cannot tell, but the model can: it has a fixed number of fields, and takes any number of examples.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from fpipe.core.cutting import WAY_OUT, first_examples, split
from fpipe.core.microbatches import Microbatches
from fpipe.core.paths import Finder
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error

_UNUSABLE = "not an example"


def check_fields(forward: Callable[[Microbatches], object], batch: Tree, count: int, paths: Collection[str]) -> None:
    """Refuse the batch if the model's `forward` reads, and accepts, one more entry in the sequences at `paths`."""
    parts = split(batch, count)

    def accepts(parts: Iterable[Tree]) -> bool:
        try:
            forward(Microbatches(parts))
        except Exception:
            return False
        return True

    def reads_more(chosen: Collection[str]) -> bool:
        refuses_filler = not accepts(_lengthened(part, chosen, [_UNUSABLE]) for part in parts)
        return refuses_filler and accepts(_lengthened(part, chosen, []) for part in parts)

    def divides_by_length(chosen: Collection[str]) -> bool:
        """`torch.cat(batch).chunk(n)` takes another entry only if the rows still divide by `n`."""
        uneven = [first_examples(batch, count, len(Finder(batch).find(min(chosen))) + 1)] * len(parts)
        return accepts(uneven) and not accepts(_lengthened(part, chosen, []) for part in uneven)

    # Sequences side by side, such as images and their targets, must grow together. The batch around them must not.
    for chosen in filter(None, ({""} & set(paths), set(paths) - {""})):
        if reads_more(chosen) and not divides_by_length(chosen):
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
