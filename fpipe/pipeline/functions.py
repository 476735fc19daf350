"""The calls that autograd can differentiate, each as a function and its pullback."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.func import debug_unwrap

from fpipe.core import internals
from fpipe.core.fingerprints import any_differs, any_true, fingerprint, tolerance
from fpipe.core.leaves import FROZEN, data_of, differentiable, has_data, mark
from fpipe.core.reducers import ResultCotangents, replica_of
from fpipe.core.settings import settings
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline.agreement import agree, digest
from fpipe.pipeline.calls import BACKWARD, CALL, MethodCall, Result
from fpipe.pipeline.differentiable import Evaluation, custom_vjp, next_pullbacks
from fpipe.pipeline.gradients import summed
from fpipe.pipeline.runner import Runner
from fpipe.pipeline.sources import sources_of
from fpipe.worlds.world import World

Pairs = list[tuple[Tensor, Tensor]]  # tensors with their gradients


def call(run: Runner, world: World, key: int | None, *args: Tree) -> tuple[Tree, Tree]:
    """The forwards alone. The backward is a whole step, whose last stage starts from the cotangents."""
    method = _prepared(run, MethodCall(CALL, key), *args)

    def rule(position: str, key: int | None, params: Tree, batch: Tree, state: Tree) -> Evaluation:
        first = run(method._replace(position=position, key=key), params, batch, state)
        if not first.tracked.anywhere:
            return Evaluation(first.value, first.state, None)
        _note_composition(first, args[1])
        again = MethodCall(BACKWARD, first.key, tracked=first.tracked)
        return Evaluation(first.value, first.state, _SecondPass(run, world, again, first, params, batch, state))

    result = custom_vjp(CALL, rule, key, *args)
    _mark_sources(run, args[0])
    return result


class _SecondPass:
    """The pullback of a call. It holds the arguments, and what is needed to run the same forwards again."""

    def __init__(self, run: Runner, world: World, again: MethodCall, first: Result, *args: Tree) -> None:
        self._run, self._world, self._again, self._args = run, world, again, args
        self._metrics, self._settings, self._device = first.metrics, settings(), torch.get_default_device()
        self.passed_on_alike = False  # whether all replicas gave another pipeline the same values from the result
        self._versions = _versions(args)
        values = _tensors(first.value)
        self._fingerprints = [fingerprint(x if differentiable(x) else None) for x in values]
        self._tolerance = tolerance([*(x.dtype for x in values), *self._settings.autocast.values()])

    def __call__(self, cotangents: Sequence[Tensor | None], position: str) -> Pairs:
        with self._world.guard():
            if any(x is not None and internals.is_batched_by_autograd(x) for x in cotangents):
                raise Error(f"{CALL} does not take is_grads_batched or vectorize=True. Use torch.func.jacrev.")
            self._check_unchanged()
            parts = self._metrics.pull_back(cotangents)
            self._check_agreement(cotangents, parts, position)
        device = nullcontext() if self._device == torch.get_default_device() else self._device
        with self._settings.restored(), device:
            second = self._run(self._again._replace(cotangents=parts), *self._args)
        used = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
        found = _tensors(second.value)
        if len(found) != len(cotangents) or any_differs(
            [self._fingerprints[i] for i in used], [fingerprint(found[i]) for i in used], 10 * self._tolerance
        ):
            raise Error(
                f"The backward of {CALL} ran the stages again, and they gave another result. Something that they read "
                "has changed since the call, such as a captured value. Change it after the backward."
            )
        return _pairs(self._args[0], second)

    def _check_unchanged(self) -> None:
        for index, (before, now) in enumerate(zip(self._versions, _versions(self._args), strict=True)):
            if before != now:
                tree, *keys = flatten(self._args)[1].keys()[index]
                where = f" at {'.'.join(map(str, keys))!r}" if keys else ""
                raise Error(
                    f"Something changed the {('parameters', 'batch', 'state')[tree]}{where} in place between {CALL} "
                    "and its backward, which runs the stages again. Change a clone, or wait until after the backward."
                )

    def _check_agreement(self, cotangents: Sequence[Tensor | None], parts: ResultCotangents, position: str) -> None:
        """All processes must differentiate one loss, or else each replica a loss of its own rows."""
        world = self._world
        if world.processes == 1:
            return
        own = [fingerprint(cotangent).cpu() for cotangent in cotangents]
        facts = {"element under vmap": position or "none"}
        said, passed_on_alike = zip(*agree(world, BACKWARD, facts, (own, self.passed_on_alike)), strict=True)

        def differ(a: int, b: int) -> bool:
            return any_differs(said[a], said[b], self._tolerance)

        for process in range(len(said)):
            if differ(first := world.grid.process(0, world.grid.member(process).replica, 0), process):
                raise Error(
                    f"The ranks disagree on the loss after {CALL}: {world.grid.name(first)} and "
                    f"{world.grid.name(process)} send other gradients back into it. All must run the same code on its "
                    "result, with the same weights and, for dropout, the same torch.manual_seed."
                )
        if not any(passed_on_alike) and not any(differ(0, process) for process in range(len(said))):
            return
        foreign = any_true(part.any() for keys, part in parts.items() if replica_of(keys) != world.replica)
        if not any(world.exchange(foreign, BACKWARD)):
            return
        if any(passed_on_alike):  # Each sends only its share of the gradient back, which would pass for the whole.
            raise Error(
                "Every replica has passed on the whole result of a pipeline, which is the joined batch's, to another. "
                "Give each its own rows, as in `result.chunk(world.replicas)[world.replica]`."
            )
        raise Error(
            f"The replicas disagree on the loss after {CALL}, whose result is the joined batch's. Compute one loss "
            "from it, with the same weights and, for dropout, the same torch.manual_seed. Where a replica takes its "
            "own rows for a term or a second pipeline, take them from pipe.replicated(result). Leave the terms that "
            "all replicas have alike on the result itself, or each replica would add them once."
        )


def loss(run: Runner, method: MethodCall, *args: Tree) -> tuple[Tensor, tuple[Tree, Tree]]:
    """The loss, and the metrics and state. The call is the whole step, so its backward only multiplies."""
    method = _prepared(run, method, *args)

    def rule(position: str, key: int | None, params: Tree, batch: Tree, state: Tree) -> Evaluation:
        result = run(method._replace(position=position, key=key), params, batch, state)
        value, metrics = result.value if type(result.value) is tuple else (result.value, {})
        if method.name == "apply":
            return Evaluation(value, (metrics, result.state), None)
        _note_composition(result, args[1])
        pairs, tracked = _pairs(params, result), result.tracked.anywhere
        factors = (1.0, float(method.loss_scale)) if result.nonlinear else None

        def pullback(cotangents: Sequence[Tensor | None], _: str) -> Pairs:
            if not tracked:
                raise Error(
                    "No leaf that pipe.loss was given requires grad, so nothing would be trained. Give it the tensors "
                    "that the optimizer has, as in pipe.shard(dict(module.named_parameters()))."
                )
            if (cotangent := cotangents[0]) is None:
                return []
            if factors and float(cotangent) not in factors:
                raise Error(
                    "A stage's backward is not linear in its cotangent, so the gradients of pipe.loss cannot be "
                    f"multiplied by {float(cotangent):g} afterwards. Put the factor into the loss that the last stage "
                    f"returns, or use {CALL}."
                )
            return [(leaf, grad * cotangent) for leaf, grad in pairs if leaf.requires_grad]

        return Evaluation(value, (metrics, result.state), pullback)

    result = custom_vjp("pipe.loss", rule, method.key, *args)
    _mark_sources(run, args[0])
    return result


def replicated(world: World, tree: Tree) -> Tree:
    """The identity, whose backward sums over the replicas."""
    if len(world.own_replicas) == world.replicas:
        return tree
    me = world.members[0]
    group = world.grid.group([me.rank], range(world.replicas), [me.tp_rank])

    def rule(_: str, tree: Tree) -> Evaluation:
        tensors = _tensors(tree)

        def pullback(cotangents: Sequence[Tensor | None], position: str) -> Pairs:
            wanted = [pair for pair in zip(tensors, cotangents, strict=True) if pair[0].requires_grad]
            with world.guard():
                terms = [torch.zeros(x.shape, dtype=x.dtype, device=world.device) for x, _ in wanted]
                for term, (_, cotangent) in zip(terms, wanted, strict=True):
                    if cotangent is not None:
                        term.copy_(cotangent.to_dense())
                facts = {"tensors that require grad": digest([(term.shape, term.dtype) for term in terms])}
                facts["element under vmap"] = position or "none"
                own = [at for at, (_, cotangent) in enumerate(wanted) if cotangent is not None]
                used = sorted(set().union(*agree(world, "the backward of pipe.replicated", facts, own)))
                sums = summed(world, group, [terms[at] for at in used])  # Zeros would let an unused weight decay.
                return [(wanted[at][0], total) for at, total in zip(used, sums, strict=True)]

        return Evaluation(tree, None, pullback if any(x.requires_grad for x in tensors) else None)

    return custom_vjp("pipe.replicated", rule, tree)[0]


def _prepared(run: Runner, method: MethodCall, params: Tree, batch: Tree, _: Tree) -> MethodCall:
    """Read the arguments' graph, which a rule cannot see under `torch.func`."""
    if not torch.is_grad_enabled():
        return method._replace(name="apply")
    if internals.under_transform():
        tracked = [internals.differentiated(x) for x in _tensors((params, batch))]
        method = method._replace(transformed=any(x is not None and debug_unwrap(x) is not x for x in tracked))
    return method._replace(sources=run.sources.find(params, batch))


def _mark_sources(run: Runner, params: Tree) -> None:
    """A tensor is frozen if all parameters that come from it are. This follows the call, which marks their memory."""
    if not torch.is_grad_enabled():
        return
    leaves, structure = flatten(params)
    frozen, sources = run.layout("params", structure).frozen, sources_of(dict(enumerate(leaves)))
    with internals.outside_transforms(), torch.no_grad():  # or a DTensor's `to_local` is recorded
        for tensor, places in sources:
            mark(tensor, FROZEN, frozen.issuperset(places))


def _note_composition(result: Result, batch: Tree) -> None:
    """Tell an earlier pipeline if the replicas have passed on the same values from its result."""
    if result.replicas_share_a_batch and result.tracked.batch:
        for pullback in next_pullbacks(batch):
            if isinstance(pullback, _SecondPass):
                pullback.passed_on_alike = True


def _tensors(tree: Tree) -> list[Tensor]:
    return [data_of(leaf) for leaf in flatten(tree)[0] if has_data(leaf)]


def _versions(tree: Tree) -> list[int]:
    return [internals.version(data_of(leaf)) if has_data(leaf) else 0 for leaf in flatten(tree)[0]]


def _pairs(params: Tree, result: Result) -> Pairs:
    both = zip(flatten(params)[0], flatten(result.grads)[0], strict=True)
    return [(data_of(leaf), data_of(grad)) for leaf, grad in both if has_data(grad)] + result.batch_grads
