"""Two ranks times two replicas with sharded parameters, beside the peer with FSDP2."""

import argparse

import optree
from common import device_for, launch, our_step, peer_step, problem, race
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fpipe as fp


def resident_bytes(world, stages, params, batch, sharded):
    """Parameters and AdamW's state after a step."""
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 2), world, sharded=sharded)
    own, optimizer = pipe.shard(params), fp.optim.adamw(1e-3)
    leaves = optree.tree_leaves(optimizer.update(pipe.value_and_grad(own, batch)[1], optimizer.init(own), own))
    storages = [leaf.untyped_storage() for leaf in leaves if hasattr(leaf, "untyped_storage")]
    return max(world.exchange(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=["64,8,32,8", "256,8,128,4"], metavar="WIDTH,LAYERS,TOKENS,MICROBATCHES"
    )
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    launch(4)
    mesh = init_device_mesh(device_for(4), (2, 2), mesh_dim_names=("pp", "dp"))
    with fp.connect(mesh=mesh) as world:
        for size in options.sizes:
            width, layers, tokens, count = map(int, size.split(","))
            stages, params, batch = problem(width, layers, tokens, count, world.device)
            runners = {}
            for name in ("one_f_one_b", "interleaved", "zbv"):
                runners["peer", name] = peer_step(
                    *(name, params, batch, world, count, mesh.get_group("pp")),
                    lambda module: fully_shard(module, mesh=mesh["dp"], reshard_after_forward=False),
                )
                runners["fpipe", name] = our_step(name, stages, params, batch, world, count, sharded=True)
            times = race(runners, options.seconds, warm=1)
            whole, share = (resident_bytes(world, stages, params, batch, sharded) for sharded in (False, True))
            if world.process == 0:
                peer, ours = (min(t for (side, _), t in times.items() if side == which) for which in ("peer", "fpipe"))
                print(f"{size}: best of the peer over ours {peer / ours:.2f}; bytes {share / whole:.3f} of unsharded")
                print("  " + ", ".join(f"{side} {name} {t * 1e3:.0f} ms" for (side, name), t in times.items()))
