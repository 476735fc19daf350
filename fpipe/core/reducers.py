"""How values combine over microbatches and replicas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import dtensors
from fpipe.core.leaves import differentiable, wide
from fpipe.core.packets import Packet
from fpipe.core.trees import Structure, Tree, flatten, is_strings, tree_map
from fpipe.errors import Error

# Those of the tensors in a `MetricAccumulator`'s parts, by the keys that lead to each.
ResultCotangents = Mapping[tuple[Any, ...], Tensor]


class _Arithmetic:
    """Means and sums add to each other, and multiply by scalars, as in `Mean(a, n) + 0.3 * Mean(b, k)`."""

    __slots__ = ()
    __array_ufunc__ = None  # or a NumPy scalar would take these for sequences

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int | float) and other == 0:  # where `sum` starts
            return self
        if not isinstance(other, _Arithmetic):
            raise Error(f"Cannot add {_describe(other)} to a loss. Say how it combines: wrap it in fp.Mean or fp.Sum.")
        return Terms((*_terms(self), *_terms(other)))

    def __mul__(self, factor: Any) -> Any:
        if isinstance(factor, _Arithmetic):
            raise Error("A product of means or sums cannot be taken microbatch by microbatch. Return both as metrics.")
        terms = tuple(term._replace(total=term.total * factor) for term in _terms(self))
        return Terms(terms) if isinstance(self, Terms) else terms[0]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __truediv__(self, divisor: Any) -> Any:
        return self * (divisor if isinstance(divisor, _Arithmetic) else 1 / divisor)


class Mean(_Arithmetic, NamedTuple("Mean", [("total", Any), ("count", Any)])):
    """The sum of all microbatches' totals over the sum of their counts. Means and sums can be scaled and added.

    Args:
        total: The sum over this microbatch. In a loss, it is a scalar tensor.
        count: How many terms that sum has, such as the labels that are not masked.

    >>> import fpipe as fp
    >>> stage = fp.Stage(lambda w, _, x: fp.Mean((w * x).sum(), len(x)), "w")
    >>> fp.sequential([stage], {"w": torch.tensor(1.0)}, torch.tensor([1.0, 2.0, 6.0]), microbatches=2)
    (tensor(3.), {'w': tensor(3.)})
    """

    __slots__ = ()


class Sum(_Arithmetic, NamedTuple("Sum", [("total", Any)])):
    """The sum of all microbatches' totals.

    Args:
        total: The sum over this microbatch. In a loss, it is a scalar tensor.
    """

    __slots__ = ()


class Terms(_Arithmetic, NamedTuple("Terms", [("terms", tuple[Any, ...])])):
    """Means and sums that are each reduced over the batch, and then added."""

    __slots__ = ()


class Concat(NamedTuple):
    """All microbatches' values, joined along dimension 0 in the batch's order.

    Args:
        x: A tensor, an array or a list, with an entry for each example; or a pytree of these.

    >>> import fpipe as fp
    >>> stage = fp.Stage(lambda w, _, x: (fp.Sum((w * x).sum()), fp.Concat(x > 1)), "w")
    >>> fp.sequential([stage], {"w": torch.tensor(1.0)}, torch.tensor([1.0, 2.0, 6.0]), microbatches=2)[0]
    (tensor(9.), tensor([False,  True,  True]))
    """

    x: Any


class Max(NamedTuple):
    """The largest of all microbatches' values, element by element.

    Args:
        x: The maximum over this microbatch, as a tensor or a number.

    >>> import fpipe as fp
    >>> stage = fp.Stage(lambda w, _, x: (fp.Sum((w * x).sum()), fp.Max(x.max())), "w")
    >>> fp.sequential([stage], {"w": torch.tensor(1.0)}, torch.tensor([1.0, 6.0, 2.0]), microbatches=2)[0]
    (tensor(9.), tensor(6.))
    """

    x: Any


class Min(NamedTuple):
    """The smallest of all microbatches' values, element by element.

    Args:
        x: The minimum over this microbatch, as a tensor or a number.
    """

    x: Any


_BY_POSITION = Concat, Max, Min  # They keep each microbatch's value until the step ends.
_FORMS = (
    "Return fp.Mean(total, count), with the summed loss and the number of terms in it, or fp.Sum(total). "
    "A mean of the microbatches' means is not the batch's mean."
)


def terms_of(value: Tree) -> tuple[Mean | Sum, ...]:
    """The terms of the loss in what a last stage returns for training."""
    loss = value[0] if type(value) is tuple and len(value) == 2 else value
    if not isinstance(loss, _Arithmetic):
        found = "a bare tensor" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise Error(f"The last stage must return a loss or (loss, metrics), and its loss is {found}. {_FORMS}")
    return _terms(loss)


def _terms(loss: Any) -> tuple[Any, ...]:
    return loss.terms if type(loss) is Terms else (loss,)


def only_loss_differentiable(value: Tree) -> Tree:
    """The last stage's result, checked, with no graph behind anything but the loss's totals."""
    terms = tuple(map(_checked, terms_of(value)))
    loss = Terms(terms) if len(terms) > 1 else terms[0]
    if isinstance(value, _Arithmetic):
        return loss
    return loss, tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, value[1])


def _checked(term: Any) -> Any:
    if not isinstance(term.total, Tensor) or term.total.ndim or not term.total.is_floating_point():
        raise Error(f"The loss's total must be a real scalar tensor, not {_describe(term.total)}. Sum it.")
    if type(term) is Mean and isinstance(count := term[1], Tensor):
        if count.requires_grad:
            raise Error("The loss's count depends on the parameters. Detach it: it is not differentiated.")
        if count.ndim:
            raise Error(f"The loss's count must be a scalar, not {_describe(count)}. Sum it.")
    return term if type(term.total) is Tensor else term._replace(total=dtensors.whole(term.total))


class MetricAccumulator(NamedTuple):
    """A tree of reducers, part-way combined. A `Concat`, `Max` or `Min` holds a dictionary of values by position."""

    parts: tuple[Any, ...]
    structure: Structure

    @staticmethod
    def of(value: Tree, position: tuple[int, int]) -> "MetricAccumulator":
        """What one microbatch contributes. Its position is (replica, microbatch)."""
        leaves, structure = flatten(value, _is_reducer)
        parts: list[Any] = []
        for index, leaf in enumerate(leaves):
            if type(leaf) is Concat:
                parts.append(Concat({position: tree_map(_own, leaf.x)}))
            elif type(leaf) in (Max, Min):
                parts.append(type(leaf)({position: _own(_number(leaf.x))}))
            elif type(leaf) is Sum:
                parts.append(Sum(_number(leaf.total)))
            elif type(leaf) is Mean:
                total, count = map(_number, leaf)
                parts.append(Mean(_zero_if_empty(total, count), count))
            elif leaf is None:
                parts.append(None)
            else:
                path = structure.paths()[index]
                raise Error(
                    f"The last stage returned {_describe(leaf)}{f' at {path!r}' if path else ''}. Say how it combines "
                    "over microbatches: fp.Mean(total, count), fp.Sum(total), fp.Concat(x), fp.Max(x) or fp.Min(x)."
                )
        return MetricAccumulator(tuple(parts), structure)

    def merge(self, other: "MetricAccumulator") -> "MetricAccumulator":
        if self.structure != other.structure or list(map(type, self.parts)) != list(map(type, other.parts)):
            raise Error(
                f"The last stage returned {self._outline()} for one microbatch and {other._outline()} for another."
            )
        return MetricAccumulator(tuple(map(self._add, range(len(self.parts)), self.parts, other.parts)), self.structure)

    def result(self) -> Tree:
        tree = self.structure.unflatten([self._finish(index, part) for index, part in enumerate(self.parts)])
        leaves, structure = flatten(tree, lambda node: type(node) is Terms)
        return structure.unflatten([sum(leaf.terms) if type(leaf) is Terms else leaf for leaf in leaves])

    def pull_back(self, cotangents: Sequence[Tensor | None]) -> ResultCotangents:
        """From one for each tensor of `result`, or None for zero."""
        leaves, structure = flatten(self.parts)
        leaves = [leaf.detach().requires_grad_() if differentiable(leaf) else leaf for leaf in leaves]
        with torch.enable_grad():
            result = self._replace(parts=structure.unflatten(leaves)).result()
        inputs = {keys: leaf for keys, leaf in zip(structure.keys(), leaves, strict=True) if differentiable(leaf)}
        outputs = [leaf for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
        grads = _vjp(zip(outputs, cotangents, strict=True), list(inputs.values()))
        return {keys: grad for keys, grad in zip(inputs, grads, strict=True) if grad is not None}

    def loss_terms(self) -> tuple[Mean | Sum, ...]:
        return terms_of(self.structure.unflatten(self.parts))

    def counts(self) -> list[Any]:
        """The count of each Mean in the loss."""
        return [term[1] for term in self.loss_terms() if type(term) is Mean]

    def _outline(self) -> Tree:
        return self.structure.unflatten([type(part).__name__ for part in self.parts])

    def _add(self, index: int, ours: Any, theirs: Any) -> Any:
        if ours is None:
            return None
        if type(ours) in _BY_POSITION:
            return type(ours)(ours.x | theirs.x)
        for a, b in zip(ours, theirs, strict=True):
            if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape != b.shape:
                raise Error(
                    f"Cannot add shapes {tuple(a.shape)} and {tuple(b.shape)} of the last stage's result "
                    f"{self.structure.paths()[index]!r}. Use fp.Concat for a value per example."
                )
        return type(ours)(*(a + b for a, b in zip(ours, theirs, strict=True)))

    def _finish(self, index: int, part: Any) -> Any:
        if type(part) in _BY_POSITION:
            values = [part.x[position] for position in sorted(part.x)]
            try:
                return _join(values) if type(part) is Concat else _extreme(type(part), values)
            except (RuntimeError, TypeError, ValueError) as error:
                name, path = type(part).__name__, self.structure.paths()[index]
                raise Error(f"The microbatches' values for fp.{name} at {path!r} do not join: {error}") from error
        if part is None:
            return None
        return _mean(*part) if type(part) is Mean else _copied(torch.as_tensor(part.total))


def pull_back_to(y: Packet, position: tuple[int, int], cotangents: ResultCotangents) -> list[Tensor | None]:
    """The cotangents of `y.wanted`, in memory of their own, where `y` is the last stage's result at `position`."""
    tensors = tuple(x.detach().requires_grad_(index in y.wanted) for index, x in enumerate(y.tensors))
    with torch.enable_grad():
        leaves, structure = flatten(MetricAccumulator.of(y._replace(tensors=tensors).tree(), position).parts)
    grads = _vjp(zip(leaves, map(cotangents.get, structure.keys()), strict=True), [tensors[n] for n in y.wanted])
    return [None if grad is None else grad.clone(memory_format=torch.contiguous_format) for grad in grads]


def replica_of(keys: tuple[Any, ...]) -> int | None:
    """The replica whose microbatch gave the part that has these keys in `ResultCotangents`; None for a sum over all."""
    return keys[2][0] if keys[1] == "x" else None


def empty_means(value: Tree) -> list[Tensor]:
    """For each Mean in a microbatch's result, whether it is NaN for want of terms."""
    means = [leaf for leaf in flatten(value, _is_reducer)[0] if type(leaf) is Mean and differentiable(leaf.total)]
    return [(_number(total).isnan() & (_number(count) == 0)).any() for total, count in means]


def _vjp(pairs: Iterable[tuple[Any, Tensor | None]], inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """The gradients of `inputs`, from outputs that each come with a cotangent or None."""
    if not (roots := [(y, dy) for y, dy in pairs if dy is not None and getattr(y, "requires_grad", False)]):
        return [None] * len(inputs)
    return torch.autograd.grad([y for y, _ in roots], inputs, [dy for _, dy in roots], allow_unused=True)


def _is_reducer(node: Any) -> bool:
    return type(node) in (Mean, Sum, *_BY_POSITION)


def _mean(total: Any, count: Any) -> Tensor:
    """A mean over nothing has zero gradient."""
    total, count = (
        torch.where(_is_zero(count, x.device), x.detach(), x) if getattr(x, "requires_grad", False) else x
        for x in (total, count)
    )
    mean: Tensor = torch.as_tensor(total) / count
    return mean


def _extreme(reducer: type, values: Sequence[Any]) -> Tensor:
    device = next((value.device for value in values if isinstance(value, Tensor)), None)
    rows = torch.stack([torch.as_tensor(value, device=device) for value in values])
    return rows.amax(0) if reducer is Max else rows.amin(0)


def _number(x: Any) -> Any:
    """A total or count in a type that can be added many times without rounding or overflow."""
    if not isinstance(x, Tensor):
        if not isinstance(x, int | float | complex) and not hasattr(x, "__array__"):
            raise Error(f"fp.Mean, fp.Sum, fp.Max and fp.Min take tensors and numbers, not {_describe(x)}.")
        return x
    x = dtensors.whole(x)
    return x.to(wide(x.dtype) if x.is_floating_point() or x.is_complex() else torch.int64)


def _zero_if_empty(total: Any, count: Any) -> Any:
    """A library's mean over nothing is NaN, and stays so when multiplied by its count."""
    if not isinstance(total, Tensor):
        return total
    if isinstance(count, int | float):
        return total if count else total.nan_to_num()
    return torch.where(_is_zero(count, total.device), total.nan_to_num(), total)


def _is_zero(count: Any, device: torch.device) -> Tensor:
    return (torch.as_tensor(count) == 0).to(device, non_blocking=device.type == "cuda")


def _own(leaf: Any) -> Any:
    """A slice would keep all that it was cut from alive until the end of the step."""
    if not isinstance(leaf, Tensor):
        return leaf
    leaf = dtensors.whole(leaf)
    return leaf.clone() if leaf.untyped_storage().nbytes() > leaf.nbytes else leaf


def _copied(leaf: Any) -> Any:
    """A stage may return a parameter itself, which a donated update overwrites."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _is_sequence(node: Any) -> bool:
    """Within a `Concat`, a list has an item for each example, and so has a tuple of strings."""
    return type(node) is list or is_strings(node)


def _join(values: Iterable[Tree]) -> Tree:
    flat = [flatten(value, _is_sequence) for value in values]
    if any(structure != flat[0][1] for _, structure in flat):
        raise ValueError("their structures differ")
    joined: list[Any] = []
    for column in zip(*(leaves for leaves, _ in flat), strict=True):
        if isinstance(column[0], Tensor):
            joined.append(torch.cat(torch.atleast_1d(column)))
        elif isinstance(column[0], np.ndarray):
            joined.append(np.concatenate([np.atleast_1d(part) for part in column]))
        elif all(item is None for item in column):
            joined.append(None)
        else:
            items = [item for part in column for item in (part if _is_sequence(part) else [part])]
            joined.append(tree_map(_copied, items))
    return flat[0][1].unflatten(joined)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
