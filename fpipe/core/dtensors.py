"""DTensor support. Importing DTensor is slow, so it waits until one has to be made."""

from typing import Any, NamedTuple

from torch import Size, Tensor


class Spread(NamedTuple):
    """How a DTensor lies on a mesh, in terms that hold on every rank of a pipeline."""

    dimensions: tuple[str, ...] | None
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def is_dtensor(x: Any) -> bool:
    return type(x) is not Tensor and isinstance(x, Tensor) and hasattr(x, "placements")


def local(x: Any) -> Tensor:
    """This process's part of a DTensor, sharing its memory; any other tensor as it is."""
    return x.to_local() if is_dtensor(x) else x  # type: ignore[no-any-return]


def whole(x: Any) -> Any:
    """A DTensor gathered into a plain tensor; anything else as it is."""
    return settled(x.full_tensor() if is_dtensor(x) else x)


def settled(x: Any) -> Any:
    """The plain tensor behind the result of an asynchronous collective."""
    return x.wait() if type(x).__name__ == "AsyncCollectiveTensor" and not x.requires_grad else x


def placed_like(x: Any, like: Any) -> Any:
    """A gradient with its leaf's placements, so that partial sums are reduced."""
    return x.redistribute(placements=like.placements) if is_dtensor(like) else settled(x)


def from_local(part: Tensor, like: Any) -> Any:
    """The inverse of `local`."""
    return join(part, spread_of(like), like.device_mesh) if is_dtensor(like) else part


def spread_of(x: Any) -> Spread:
    return Spread(x.device_mesh.mesh_dim_names, tuple(x.placements), tuple(x.shape), x.stride())


def join(part: Tensor, spread: Spread, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor

    if mesh.mesh_dim_names != spread.dimensions:
        mesh = mesh[spread.dimensions]
    return DTensor.from_local(part, mesh, spread.placements, shape=Size(spread.shape), stride=spread.stride)
