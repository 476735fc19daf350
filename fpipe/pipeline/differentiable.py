"""A step as a node in an outer autograd graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.errors import Error


@dataclass(frozen=True)
class Conditions:
    """What a backward through the step must meet."""

    tracked: bool  # whether a parameter of any rank requires grad
    cotangents: tuple[float, ...] | None  # the only ones that the gradients hold for; None for any


# Takes the parameters' tensors, and returns the loss and a gradient or None for each.
ValueAndGrad = Callable[[Sequence[Tensor]], tuple[Tensor, Sequence[Tensor | None], Conditions]]


def differentiable_loss(step: ValueAndGrad, params: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor:
    """`step` gets `params` and then `others`, as plain tensors even under `torch.func`."""
    anchor = torch.empty(0, requires_grad=True)  # so that `backward` works on a rank that has nothing to train
    loss: Tensor = _Loss.apply(step, anchor, *params, *others)[0]  # type: ignore[no-untyped-call]
    return loss


class _Loss(torch.autograd.Function):
    """The forward runs the whole step, since the schedule interleaves forwards and backwards."""

    @staticmethod
    def forward(step: ValueAndGrad, anchor: Tensor, *tensors: Tensor) -> tuple[Any, ...]:
        with internals.saved_tensor_hooks_allowed():  # no transform sees the step's own graphs
            loss, grads, conditions = step(tensors)
        return loss, *grads, conditions

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.conditions = output[-1]
        ctx.mark_non_differentiable(*(grad for grad in output[1:-1] if grad is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output[:-1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        loss, *grads = ctx.saved_tensors
        if any(ctx.needs_input_grad[2 + len(grads) :]):
            raise Error("pipe.loss has gradients for the parameters only, and a tensor of the batch requires one.")
        if not ctx.conditions.tracked:
            raise Error(
                "No leaf that pipe.loss was given requires grad, so nothing would be trained. Give it the tensors that "
                "the optimizer has, as in pipe.shard(dict(module.named_parameters()))."
            )
        allowed = ctx.conditions.cotangents
        if allowed and cotangent is not None and float(cotangent) not in allowed:
            raise Error(
                "A stage's backward is not linear in its cotangent, so the gradients of pipe.loss cannot be multiplied "
                f"by {float(cotangent):g} afterwards. Put the factor into the loss that the last stage returns."
            )
        present = [grad for grad in grads if grad is not None]
        scaled = iter(_Scale.apply(cotangent, loss, *present) if cotangent is not None else ())  # type: ignore[no-untyped-call]
        results = [None if grad is None else next(scaled, None) for grad in grads]
        return None, None, *results, *[None] * (len(ctx.needs_input_grad) - 2 - len(grads))

    @staticmethod
    def jvp(*_: Any) -> Any:
        raise Error("pipe.loss has no forward-mode derivative. Use torch.func.grad or vjp.")

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise Error("pipe.loss cannot run under vmap. Call it in a loop.")


class _Scale(torch.autograd.Function):
    """Takes the loss too, so that a second derivative comes here and is refused, rather than being zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(cotangent: Tensor, loss: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple((grad * cotangent).to(grad.dtype) for grad in grads)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> Any:
        raise Error("pipe.loss has no second derivative: a pipeline frees its graphs as it goes.")
