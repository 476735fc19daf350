"""The public face: checks a call, has the ranks agree on it, and runs it in the world."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fpipe import checkpoint
from fpipe.core.hooks import copy_hooks
from fpipe.core.internals import never_compiled
from fpipe.core.leaves import Elsewhere, Shard
from fpipe.core.paths import Finder
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline import functions, spread
from fpipe.pipeline.agreement import agree, describe_tree, digest
from fpipe.pipeline.calls import MethodCall, requiring_grad
from fpipe.pipeline.constants import check_constants
from fpipe.pipeline.iteration import iterate
from fpipe.pipeline.layout import check_distinct
from fpipe.pipeline.metering import Meter
from fpipe.pipeline.norms import global_norm
from fpipe.pipeline.originals import guard_optimizers
from fpipe.pipeline.runner import Runner
from fpipe.pipeline.slots import fit
from fpipe.pipeline.sources import mark_holders
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs
from fpipe.programs.timeline import Timeline
from fpipe.worlds.world import World

Path = str | os.PathLike[str]
Count = float | Tensor | Sequence[float | Tensor] | None


class Pipeline:
    """Runs a model's stages on several ranks. Every method is collective: all ranks call it, in the same order.

    Args:
        stages: The model, as `Stage`s in order.
        schedule: What each rank does, and when. Its own stages are called slots here. A batch with another number of
            microbatches, or with other parents, gets an order with the same placement, backwards and memory.
        world: The ranks, from `fp.connect` or `fp.local`.
        frozen: Paths of parameters that get no gradient.
        sharded: Whether to spread the parameters over the data-parallel replicas, FSDP-style.
        jit: True to trace the stages; "inductor" or "cudagraphs" to compile them too.
        cuts: The stages at which the slots after the first begin. By default, slots get equal numbers of stages.
        costs: The times of each slot. They time the transfers, and let microbatches of different sizes steer the order.

    >>> import fpipe as fp
    >>> stages = [fp.Stage(lambda w, _, x: w * x, "a"), fp.Stage(lambda w, h, x: fp.Mean((w * h).sum(), len(x)), "b")]
    >>> with fp.local(2) as world:
    ...     pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(world.size, microbatches=2), world)
    ...     params = pipe.shard({"a": torch.tensor(2.0), "b": torch.tensor(3.0)})
    ...     pipe.value_and_grad(params, torch.ones(4))
    (tensor(6.), {'a': tensor(3.), 'b': tensor(2.)})
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        schedule: Schedule,
        world: World,
        *,
        frozen: Sequence[str] = (),
        sharded: bool = False,
        jit: bool | str = False,
        cuts: Sequence[int] | None = None,
        costs: Costs | None = None,
    ) -> None:
        self.stages, self.schedule, self.world, self.costs = tuple(stages), schedule, world, costs
        self._slots = fit(self.stages, schedule, world, cuts)
        self.cuts = tuple(slot.start for slot in self._slots[1:])
        self._step = Runner(self.stages, self._slots, schedule, world, frozen, sharded, jit, costs)
        self.sharded = self._step.sharded
        self._snapshot: dict[str, Tensor] = {}  # the host's memory for saves in the background
        self._summaries = checkpoint.Summaries()

    def __repr__(self) -> str:
        slots = zip(self._slots, self.schedule.placement, strict=True)
        places = ", ".join(f"{slot.start}{f'-{slot[-1]}' * (len(slot) > 1)} on rank {rank}" for slot, rank in slots)
        return f"<Pipeline of stages {places}; {self.schedule.microbatches} microbatches>"

    @never_compiled
    def value_and_grad(
        self,
        params: Tree,
        batch: Tree,
        *,
        key: int | None = None,
        state: Tree = None,
        count: Count = None,
        loss_scale: float = 1.0,
    ) -> tuple[Any, ...]:
        """One training step: `(value, grads)`, and the new state after them if `state` is given.

        `value` is what the last stage returns, reduced over the batch. `grads` mirrors `params`.

        Args:
            params: This rank's part of the parameters, as `shard`, `init` or `load` returned it.
            batch: A pytree to cut along dimension 0, or `Microbatches`. All ranks of a replica pass the same.
            key: An integer that sets the stages' random numbers, such as the step's number.
            state: The tree that stages with `state=` read and return.
            count: The loss's count over all microbatches and replicas, or a list with one for each `Mean`. Most models
                do not need it; for the others, it saves running the forwards twice.
            loss_scale: A factor on the loss for the backward, by which `grads` are divided again.
        """
        result = self._step(MethodCall("value_and_grad", key, count, loss_scale), params, batch, state)
        return result[:2] if state is None else result[:3]

    @never_compiled
    def __call__(self, params: Tree, batch: Tree, *, key: int | None = None, state: Tree = None) -> Any:
        """What `apply` returns, differentiable by autograd and `torch.func`.

        The call runs the forwards and keeps no activations. Its backward is a whole step, with the same random numbers.

        Args:
            params: This rank's part of the parameters. Leaves that require grad get gradients, unless they are frozen.
            batch: As in `value_and_grad`. Its leaves may require grad too.
            key, state: As in `value_and_grad`. The state is not differentiated.

        >>> import fpipe as fp
        >>> stages = [fp.Stage(lambda w, _, x: w * x, "w"), fp.Stage(lambda _, h, x: fp.Concat(h))]
        >>> with fp.local(2) as world:
        ...     pipe = fp.Pipeline(stages, fp.schedules.one_f_one_b(world.size, microbatches=2), world)
        ...     torch.func.grad(lambda params: pipe(params, torch.ones(3)).prod())({"w": torch.tensor(2.0)})
        {'w': tensor(12.)}
        """
        value, new_state = functions.call(self._step, self.world, key, params, batch, state)
        return value if state is None else (value, new_state)

    @never_compiled
    def apply(self, params: Tree, batch: Tree, *, key: int | None = None, state: Tree = None) -> Any:
        """The forwards alone, without a graph: `value`, or `(value, state)` if `state` is given.

        Args:
            params, batch, key, state: As in `value_and_grad`. The last stage may return any tree of reducers.
        """
        result = self._step(MethodCall("apply", key), params, batch, state)
        return result.value if state is None else (result.value, result.state)

    @never_compiled
    def iterate(self, params: Tree, batch: Tree, *, rounds: int, key: int | None = None) -> list[list[Tree]]:
        """Run the forwards again and again. Returns, for each microbatch of `batch`, the output of each of its rounds.

        The last stage returns `(output, next microbatch)`, or `(output, None)` to end that microbatch. A stage with
        `carry=True` gets what it returned in the microbatch's last round, and may change that in place.

        Args:
            params, batch, key: As in `value_and_grad`. Each round has its own random numbers.
            rounds: The most that a microbatch runs.

        >>> import fpipe as fp
        >>> stages = [fp.Stage(lambda _, __, n: 2 * n), fp.Stage(lambda _, h, n: (h, h if h < 10 else None))]
        >>> with fp.local(2) as world:
        ...     fp.Pipeline(stages, fp.schedules.gpipe(2, 2), world).iterate({}, fp.Microbatches([1, 3]), rounds=3)
        [[2, 4, 8], [6, 12]]
        """
        return iterate(self._step, self.world, params, batch, rounds, key)

    @never_compiled
    def loss(
        self,
        params: Tree,
        batch: Tree,
        *,
        key: int | None = None,
        state: Tree = None,
        count: Count = None,
        loss_scale: float = 1.0,
        metrics: bool = False,
    ) -> Any:
        """The last stage's loss, differentiable by the parameters and the batch. The call runs the whole step.

        With `metrics` or `state`, the result is `(loss, aux)`, where `aux` is the one of them, or `(metrics, state)`.

        Args:
            params, batch, key, state, count, loss_scale: As in `value_and_grad`.
            metrics: Whether to return the last stage's metrics too, which are not differentiated.
        """
        call = MethodCall("loss", key, count, loss_scale)
        loss, (found, new_state) = functions.loss(self._step, call, params, batch, state)
        if state is None:
            return (loss, found) if metrics else loss
        return loss, (found, new_state) if metrics else new_state

    @never_compiled
    def replicated(self, tree: Tree) -> Tree:
        """`tree` itself, whose gradient the backward sums over the replicas.

        Args:
            tree: Tensors that all processes have alike, and that each replica uses for a batch of its own, such as the
                parameters of a module before the pipeline.
        """
        return functions.replicated(self.world, tree)

    @never_compiled
    def record(
        self, params: Tree, batch: Tree, *, key: int | None = None, state: Tree = None, memory: bool = False
    ) -> Timeline:
        """Run `value_and_grad`, and return when each compute of each rank ran, in seconds.

        Args:
            params: As in `value_and_grad`.
            batch: As in `value_and_grad`.
            key: As in `value_and_grad`.
            state: As in `value_and_grad`.
            memory: Whether to measure each rank's bytes by kind too, as the result's `usage`. That slows the step.
        """
        meter = Meter(self.world) if memory else None
        with meter.allocations if meter else nullcontext():
            timeline = self._step(MethodCall("record", key, meter=meter), params, batch, state).timeline
        assert timeline is not None
        leaves, _, layout = self._step.parameters(params)
        return replace(timeline(), usage=meter.usage(leaves, layout) if meter else ())

    @never_compiled
    def shard(self, tree: Tree) -> Tree:
        """This rank's part of `tree`, on the world's device. It is the whole parameters, or contains trees like them.

        A leaf of another rank becomes `Elsewhere()`. Copies of a leaf, tied or replicated, get the first one's values.
        The result shares no memory with `tree`. State needs no sharding.
        """
        return self._shard(tree)[0]

    def _shard(self, tree: Tree) -> tuple[Tree, list[tuple[int, ...]]]:
        """This rank's part, and the ranks of each leaf."""
        with self.world.guard(), torch.inference_mode(False):
            leaves, structure = flatten(tree)
            paths = structure.paths()
            if split := [index for index, leaf in enumerate(leaves) if isinstance(leaf, Elsewhere | Shard)]:
                raise Error(f"shard() takes a whole tree, and {paths[split[0]]!r} is not whole. Gather it.")
            holders = self._holders(tree)
            placed = [leaf for leaf, ranks in zip(leaves, holders, strict=True) if ranks and isinstance(leaf, Tensor)]
            shapes = digest([(leaf.shape, leaf.dtype, leaf.is_meta) for leaf in placed])
            self._agree("shard", self._step.facts | {"leaves' shapes": shapes}, paths)
            check_constants(self.world, self.stages, self._step.stage_ranks, paths)
            own = spread.keep_own(self.world, leaves, holders, self._step.sharded)
            mark_holders(own, holders)
            guard_optimizers(leaves, own, paths)
            copy_hooks(leaves, own, paths, self.stages)
            checkpoint.mark_buffers(own, paths, self.stages)
            return structure.unflatten(own), holders

    @never_compiled
    def gather(self, tree: Tree, *, to: int | None = None) -> Tree:
        """The whole of a tree that is spread over the ranks, on every rank's device.

        Args:
            tree: This rank's part of any tree, such as the parameters or their gradients.
            to: A process. It alone gets the tree, on its host, and the others get None. The tree travels leaf by leaf,
                so no device needs room for it.
        """
        with self.world.guard():
            if to is not None and (type(to) is not int or to not in self.world.grid.processes):
                raise Error(f"`to` must be a process, from 0 to {len(self.world.grid.processes) - 1}, not {to!r}.")
            leaves, structure = flatten(tree)
            self._agree("gather", {"destination": str(to)}, paths := structure.paths())
            wholes = spread.gather(self.world, leaves, paths, to)
            self.world.exchange(None, "the end of gather")  # All have found the memory to join the parts.
            computed = [leaf for leaf in requiring_grad(leaves).values() if leaf.grad_fn]
            return None if wholes is None else self._step.underived.refusing(structure.unflatten(wholes), computed)

    @never_compiled
    def global_norm(self, grads: Tree) -> Tensor:
        """The 2-norm of the whole of a tree, the same on every rank. A leaf that several ranks hold counts once.

        Args:
            grads: This rank's part of the gradients. It may also have those of other pipelines and modules.
        """
        with self.world.guard():
            leaves, structure = flatten(grads)
            norm = global_norm(self.world, leaves, structure.paths())
            return self._step.underived.refusing(norm, list(requiring_grad(leaves).values()))

    @never_compiled
    def init(
        self,
        shapes: Tree,
        source: Any,
        *,
        key: int = 0,
        rename: Callable[[str], str] | None = None,
        ignore: str | Sequence[str] = (),
    ) -> Tree:
        """This rank's part of the parameters, made without the rest.

        Args:
            shapes: The whole tree, of meta tensors or `torch.Size`s. For a module with state, it may be
                `(split.params, split.state)`.
            source: An initialiser `fn(path, tensor)`, safetensors files, or a list of these. A model of
                `transformers` gets what `from_pretrained` would give it, also from a name on the hub.
            key: An integer that sets the initialiser's random numbers.
            rename: Maps a name in the files to a path.
            ignore: Patterns for names in the files that are left out on purpose.
        """
        like, holders = self._shard(checkpoint.template(shapes, self.stages))
        with self._together("init", {"key": str(key)}):
            is_first = self.world.process == 0
            own = checkpoint.initialise(like, source, key, self.world.device, rename, self.stages, ignore, is_first)
            mark_holders(flatten(own)[0], holders)
            return own

    @never_compiled
    def save(
        self, path: Path, tree: Tree, *, omit_frozen: bool = False, background: bool = False
    ) -> checkpoint.BackgroundSave | None:
        """Write `tree`, each rank its own part. It replaces a checkpoint only once whole.

        Args:
            path: A folder, which is made if need be.
            tree: This rank's part of any tree of tensors, numbers, strings and None.
            omit_frozen: Leaves out the frozen parameters. `load` then takes them from its `like`.
            background: Returns once this rank's part is copied to the host, with a handle that has `wait()`. The next
                save or load waits too, and so does the end of the world.
        """
        facts = {"options": f"omit_frozen={omit_frozen}, background={background}"}
        with self.world.guard(), ExitStack() as claim:
            agree(self.world, "save", facts)
            self.world.background.close()
            left_out = checkpoint.bases(tree, self._frozen(tree), self._summaries, self.world) if omit_frozen else {}
            draft = checkpoint.begin(path, tree, self.world, left_out, claim)
            if background:  # No exchange follows: it would wait for a core that another rank's thread has taken.
                handle = checkpoint.BackgroundSave(draft, self._snapshot)
                self.world.background.push(handle.close)
                return handle
            draft.save()
            claim.close()
            self.world.exchange(None, "the end of save")
            return None

    @never_compiled
    def load(self, path: Path, like: Tree) -> Tree:
        """The leaves that `like`, this rank's tree, has, from the folder `path`. Any layout may have saved them."""
        with self._together("load", {}):
            self.world.background.close()
            return checkpoint.load(path, like, self.world, self.stages)

    def _agree(self, call: str, facts: Mapping[str, str], paths: Sequence[str]) -> None:
        agree(self.world, call, {**facts, "tree": describe_tree(paths)}, None, paths)

    @contextmanager
    def _together(self, call: str, facts: Mapping[str, str]) -> Iterator[None]:
        with self.world.guard():
            agree(self.world, call, facts)
            yield
            self.world.exchange(None, f"the end of {call}")

    def _holders(self, tree: Tree) -> list[tuple[int, ...]]:
        """The ranks of each leaf; none for a leaf outside the trees like the parameters, which all ranks keep."""
        parts = [(part, self._is_like_params(part)) for part in flatten(tree, self._is_like_params)[0]]
        if not any(alike for _, alike in parts):
            parts = [(tree, True)]  # resolving it says what is missing
        holders: list[tuple[int, ...]] = []
        for part, alike in parts:
            if alike:
                leaves, _, layout = self._step.parameters(part)
                check_distinct(layout, leaves)
                self._step.latest_paths = self._step.latest_paths or layout.paths
            holders += layout.holders if alike else [()]
        return holders

    def _frozen(self, tree: Tree) -> list[list[int]]:
        """For each frozen leaf, its positions in the trees like the parameters. An optimizer's slots have no base."""
        if self._step.latest_paths is None:
            raise Error("The pipeline has not seen its parameters, so omit_frozen cannot find them. Call shard first.")
        frozen, start, known = defaultdict(list), 0, set(self._step.latest_paths)

        def is_params(node: Tree) -> bool:
            """If the stages name "0" and "1", any pair has those too."""
            return self._is_like_params(node) and known.issubset(flatten(node)[1].paths())

        for part in flatten(tree, lambda node: checkpoint.is_optimizer_state(node) or is_params(node))[0]:
            structure = flatten(part)[1]
            if is_params(part):
                layout = self._step.layout("params", structure)
                for index in sorted(layout.frozen.difference(layout.unnamed)):
                    frozen[layout.paths[index]].append(start + index)
            start += structure.size
        return list(frozen.values())

    def _is_like_params(self, tree: Tree) -> bool:
        finder = Finder(tree)
        try:
            named = [finder.find(path) for stage in self.stages for path in flatten(stage.params)[0] if path]
        except (KeyError, AttributeError):
            return False
        return not any(map(checkpoint.is_optimizer_state, flatten(named, checkpoint.is_optimizer_state)[0]))
