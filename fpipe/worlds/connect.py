"""Joins a torchrun job."""

import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from fpipe.core import internals, keys
from fpipe.errors import Error
from fpipe.runtime.grid import Grid
from fpipe.worlds.distributed import DistributedWorld
from fpipe.worlds.groups import JobSettings, environment
from fpipe.worlds.local import LocalWorld
from fpipe.worlds.rendezvous import absent, meet
from fpipe.worlds.world import TIMEOUT, World

_WAYS_OUT = (
    "Start fewer processes (--nproc-per-node), run all ranks on one GPU with fp.local(ranks, device='cuda'), or use "
    "the CPUs with fp.connect(device='cpu')."
)


@contextmanager
def connect(
    *, replicas: int = 1, mesh: Any = None, device: torch.device | str | None = None, timeout: float = TIMEOUT
) -> Iterator[World]:
    """The world of this torchrun job, or of the initialised process group, or of this process alone.

    Args:
        replicas: The number of data-parallel copies of the pipeline, among which the processes are divided.
        mesh: A `DeviceMesh` that lays the processes out instead. Its dimension "pp" is the pipeline, "dp" the replicas,
            and any others are for the stages' own use, such as tensor parallelism.
        device: "cpu" or "cuda". By default, each process takes a GPU if there are any.
        timeout: The longest, in seconds, that a rank waits for the others to connect, or while none makes progress.

    >>> with connect(device="cpu") as world:
    ...     world.size, world.rank
    (1, 0)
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
        alone = LocalWorld(1, 1, where, timeout)
        with alone.background:
            yield alone
        return
    _allow_open_files(count)
    store, process = _job_store(adopted, timeout)
    meeting = meet(store, process, count, timeout)
    with ExitStack() as stack:
        if not adopted:  # for the user's own collectives
            backend = "cpu:gloo,cuda:nccl" if where.type == "cuda" else "gloo"
            patience = timedelta(seconds=max(timeout, 300))
            with environment(meeting.environment):
                dist.init_process_group(backend, store=meeting.store, rank=process, world_size=count, timeout=patience)
            stack.callback(dist.destroy_process_group)
        settings = JobSettings(grid, process, where, timeout, mesh, meeting.address, meeting.environment, not adopted)
        world = DistributedWorld(meeting.store, settings)
        try:
            layouts, gpus = zip(*world.exchange(((grid, where.type), _gpu(where)), "fp.connect()"), strict=True)
            if where.type == "cuda" and len(set(gpus)) < count:
                raise Error(f"Several ranks have the same GPU, and NCCL needs one for each. {_WAYS_OUT}")
            if other := next((p for p, layout in enumerate(layouts) if layout != layouts[0]), None):
                raise Error(f"Process 0 connects as {layouts[0]}, and process {other} as {layouts[other]}.")
            if where.type == "cuda" and grid.tp_size > 1:
                _prepare_tensor_parallelism(mesh, where)
            with world.background:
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
    if gpus == 1:  # Launchers such as Slurm show each process only its own. `connect` checks that they differ.
        return torch.device("cuda", 0)
    if (here := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))) > gpus:
        raise Error(f"This host has {gpus} GPUs for {here} ranks, and NCCL needs one for each. {_WAYS_OUT}")
    chosen = torch.cuda.current_device() if backend else 0  # the owner of an adopted group may have chosen already
    return torch.device("cuda", chosen or index)


def _job_store(adopted: bool, timeout: float) -> tuple[dist.Store, int]:
    """The job's store, and this process's number."""
    if adopted:
        return dist.group.WORLD.get_group_store(), dist.get_rank()  # type: ignore[union-attr]
    try:
        place = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")]
        return _rendezvous(_Job((os.getpid(), *place), timeout))
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        if "time" not in str(error).lower():
            raise
        raise absent(None, timeout) from error


@dataclass(frozen=True)
class _Job:
    identity: tuple[object, ...]
    timeout: float = field(compare=False)


@lru_cache(1)
def _rendezvous(job: _Job) -> tuple[dist.Store, int]:
    """The first process may host the store. It keeps that, since another may be in its next `connect` already."""
    store, process, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=job.timeout)))
    return store, process


def _allow_open_files(count: int) -> None:
    """Each gloo group has a socket for each of its members, and the usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 512 + 8 * count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _prepare_tensor_parallelism(mesh: Any, device: torch.device) -> None:
    """Do now what torch would do at a stage's first use of the mesh, where other stages cannot take part."""
    with keys.borrowed(device):
        internals.start_dtensor_generator(mesh)
    for name in mesh.mesh_dim_names:
        if name not in ("pp", "dp"):  # NCCL's communicators cannot be aborted while they open.
            dist.all_reduce(torch.zeros(1, device=device), group=mesh.get_group(name))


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
