"""Jobs whose processes each have a GPU, or the stand-in for one."""

import functools
import os
import sys

import pytest
import torch
from launch import Job

ON_STANDIN = "libcuda.so.1" in os.environ.get("LD_PRELOAD", "")
needs_standin = pytest.mark.skipif(not ON_STANDIN, reason="asks the stand-in what happened")
needs_hardware = pytest.mark.skipif(ON_STANDIN, reason="the stand-in has no Triton and no CUDA graphs")


def environment(count, rank):
    """With too few GPUs, processes share them, and each poses as another host so that NCCL accepts that."""
    torchrun = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1, "LOCAL_WORLD_SIZE": count}
    if (gpus := torch.cuda.device_count()) >= count:
        return torchrun
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    posing = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "LOCAL_RANK": 0}
    return torchrun | posing | {"CUDA_VISIBLE_DEVICES": visible[rank % gpus]}


class GpuJob(Job):
    def __init__(self, count, **settings):
        """`settings` are environment variables. A list has a value for each process."""

        def own(rank):
            return {name: value[rank] if isinstance(value, list) else value for name, value in settings.items()}

        super().__init__(count, lambda rank: environment(count, rank) | own(rank))

    def attempt(self, fn, *args, **options):
        return super().attempt(fn, *args, **{"device": "cuda", **options})


_job = functools.cache(GpuJob)


def gpus(count):
    """The shared job of `count` processes."""
    if not all(process.is_alive() for process in _job(count).processes):
        _job.cache_clear()
    return _job(count)


def torchrun(count, *words):
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}", *words]
