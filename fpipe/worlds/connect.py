"""Joins a torchrun job."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fpipe.errors import Error
from fpipe.interpreter.grid import Grid
from fpipe.worlds.distributed import DistributedWorld
from fpipe.worlds.links import Settings
from fpipe.worlds.local import LocalWorld
from fpipe.worlds.world import World

_WAYS_OUT = (
    "Start fewer processes (--nproc-per-node), run all ranks on one GPU with fp.local(ranks, device='cuda'), or use "
    "the CPUs with fp.connect(device='cpu')."
)


@contextmanager
def connect(
    *, replicas: int = 1, mesh: Any = None, device: torch.device | str | None = None, timeout: float = 600
) -> Iterator[World]:
    """The world of this torchrun job, or of the initialised process group, or of this process alone.

    The processes form `replicas` pipelines. Or a `DeviceMesh` lays them out: its dimension "pp" is the pipeline, "dp"
    the replicas, and any others are for the stages' own use. `timeout` is the longest, in seconds, that a rank waits
    for another.
    """
    adopted = dist.is_available() and dist.is_initialized()
    count = dist.get_world_size() if adopted else int(os.environ.get("WORLD_SIZE", 1))
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise Error(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    grid = _plain_grid(count, replicas) if mesh is None else _mesh_grid(count, replicas, mesh)
    where = choose_device(device or (mesh and mesh.device_type), dist.get_backend() if adopted else None)
    if where.type == "cuda":
        torch.cuda.set_device(where)
    if count == 1:
        yield LocalWorld(1, 1, where)
        return
    with ExitStack() as stack:
        patience = timedelta(seconds=max(timeout, 300))  # processes start at their own pace
        if adopted:
            store, process = dist.group.WORLD.get_group_store(), dist.get_rank()  # type: ignore[union-attr]
        else:
            store, process, _ = next(dist.rendezvous("env://", timeout=patience))
        store = _fresh(store, process, count, patience)
        if not adopted:
            backend = "cpu:gloo,cuda:nccl" if where.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=process, world_size=count, timeout=patience)
            stack.callback(dist.destroy_process_group)
        world = DistributedWorld(store, Settings(grid, process, where, timeout, mesh, where.type != "cpu"))
        try:
            layouts, gpus = zip(*world.exchange(((grid, where.type), _gpu(where)), "fp.connect()"), strict=True)
            if where.type == "cuda" and len(set(gpus)) < count:
                raise Error(f"Several ranks have the same GPU, and NCCL needs one for each. {_WAYS_OUT}")
            if other := next((p for p, layout in enumerate(layouts) if layout != layouts[0]), None):
                raise Error(f"Process 0 connects as {layouts[0]}, and process {other} as {layouts[other]}.")
            yield world
        except BaseException as error:
            world.leave(None if isinstance(error, SystemExit) and not error.code else error)
            raise
        world.leave(None)


def choose_device(asked: torch.device | str | None, backend: str | None) -> torch.device:
    """The device asked for; else a GPU for each process if there are any, unless an adopted group is gloo's."""
    device = torch.device(asked or ("cuda" if torch.cuda.is_available() and backend != "gloo" else "cpu"))
    if device.type not in ("cpu", "cuda"):
        raise Error(f"fpipe runs on 'cpu' and 'cuda', not on {device.type!r}.")
    if device.type == "cpu" or device.index is not None:
        return device
    gpus, index = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if (here := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))) > gpus:
        raise Error(f"This host has {gpus} GPUs for {here} ranks, and NCCL needs one for each. {_WAYS_OUT}")
    chosen = torch.cuda.current_device() if backend else 0  # the owner of an adopted group may have chosen already
    return torch.device("cuda", chosen or index)


def _gpu(device: torch.device) -> tuple[str | None, str] | None:
    """What NCCL tells GPUs apart by."""
    if device.type != "cuda":
        return None
    return os.environ.get("NCCL_HOSTID"), str(torch.cuda.get_device_properties(device).uuid)


def _plain_grid(count: int, replicas: int) -> Grid:
    if not isinstance(replicas, int) or replicas < 1 or count % replicas:
        raise Error(f"{count} processes do not divide into {replicas!r} replicas. Start a multiple of that number.")
    # A rank's replicas are neighbours, since their collectives move more than the pipeline's transfers do.
    return Grid(count // replicas, replicas, 1, tuple(range(count)))


def _mesh_grid(count: int, replicas: int, mesh: Any) -> Grid:
    names = list(mesh.mesh_dim_names or ())
    if "pp" not in names or mesh.size() != count:
        raise Error(f"The mesh must cover all {count} processes and name its pipeline's dimension 'pp': got {mesh}.")
    first = [names.index(name) for name in ("pp", "dp") if name in names]
    table = mesh.mesh.movedim(first, list(range(len(first))))
    ranks, found = table.shape[0], table.shape[1] if "dp" in names else 1
    if replicas not in (1, found):
        raise Error(f"replicas={replicas}, and the mesh's dimension 'dp' has the size {found}.")
    return Grid(ranks, found, count // (ranks * found), tuple(table.flatten().tolist()))


def _fresh(store: dist.Store, process: int, count: int, patience: timedelta) -> dist.Store:
    """A part of the store that no earlier attempt has used. torchrun keeps its store when it restarts a job."""
    store, token = dist.PrefixStore("fpipe", store), secrets.token_hex(8)
    if process:
        store.set(f"hello{process}", token)
        token = store.get(f"welcome{token}").decode()
        store.add(f"joined{token}", 1)
    else:
        deadline = time.monotonic() + patience.total_seconds()
        while store.add(f"joined{token}", 0) < count - 1:
            if time.monotonic() > deadline:
                raise Error(f"Not all {count} processes called fp.connect() within {patience}.")
            for other in range(1, count):
                store.set(f"welcome{store.get(f'hello{other}').decode()}", token)
            time.sleep(0.005)
    return dist.PrefixStore(token, store)
