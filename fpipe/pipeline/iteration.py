"""`pipe.iterate`: checks the call, has the ranks agree on it, and runs the ring."""

import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.pending import arrived
from fpipe.core.trees import Tree, flatten, fresh
from fpipe.errors import Error
from fpipe.pipeline.agreement import agree
from fpipe.pipeline.batches import describe_batch
from fpipe.pipeline.calls import integer_key
from fpipe.pipeline.layout import check_held
from fpipe.pipeline.runner import Runner
from fpipe.programs.forests import has_parents
from fpipe.runtime.ring import Iteration, Ring
from fpipe.runtime.step import Inputs
from fpipe.worlds.world import World


def iterate(runner: Runner, world: World, params: Tree, batch: Tree, rounds: int, key: int | None) -> list[list[Tree]]:
    with world.guard(), torch.inference_mode(False), torch.no_grad():
        if type(rounds) is not int or rounds < 1:
            raise Error(f"`rounds` must be a positive integer, not {rounds!r}.")
        leaves, _, layout = runner.parameters(params)
        ranks = frozenset(member.rank for member in world.members)
        check_held(layout, leaves, ranks, sharded=runner.sharded and world.processes > 1, exactly=False)
        if stateful := [number for number, stage in enumerate(runner.stages) if stage.state is not None]:
            raise Error(f"Stage {stateful[0]} has state, which pipe.iterate does not take. Make it a carry or a leaf.")
        device = world.target or next((x.device for x in leaves if isinstance(x, Tensor)), world.device)
        batches = dict(zip(world.own_replicas, runner.deal(batch, device), strict=True))
        if any(has_parents(own.parents) for own in batches.values()):
            raise Error("pipe.iterate takes microbatches without parents: a past is that of the round before.")

        facts = {"parameters": layout.description, "rounds": str(rounds), "key": str(key := integer_key(key))}
        facts |= {"batch": describe_batch(batch)} if world.processes > 1 else {}
        key = agree(world, "iterate", runner.facts | facts, keys.fresh_key() if key is None else key, layout.paths)[0]
        inputs = {
            replica: Inputs(
                world.share_of(leaves, replica) if runner.sharded else leaves, fresh(own.parts, arrived), ()
            )
            for replica, own in batches.items()
        }
        assignment = runner.assignment(layout, runner.layout("state", flatten(None)[1]), None)
        with keys.borrowed(device) as generators:
            iteration = Iteration(assignment, rounds, key, device, generators)
            outputs = world.run([Ring(iteration, me, inputs[me.replica]).run() for me in world.members])[0]
        return [outputs[replica, number] for replica, own in batches.items() for number in range(len(own.parts))]
