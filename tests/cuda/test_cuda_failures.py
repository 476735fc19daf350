"""Wherever a rank raises, dies or stalls, every rank gets the right result or an error, and none hangs."""

import os
import signal
import threading
import time

import pytest
import test_failures
import torch
import torch.distributed as dist
from gpus import GpuJob, gpus, needs_standin
from launch import Raised
from models import close, head, model, tokens
from torch.utils._python_dispatch import TorchDispatchMode

import fpipe as fp


class Tripwire(TorchDispatchMode):
    """Counts the operations that allocate on the device, and calls `trouble` at the one with this number."""

    def __init__(self, number=None, trouble=None):
        super().__init__()
        self.number, self.trouble, self.count = number, trouble, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        allocates = not func.is_view and not func._schema.is_mutable
        if allocates and type(result) is torch.Tensor and result.is_cuda and result.numel():
            self.count += 1
            if self.count - 1 == self.number:
                self.trouble()
        return result


def out_of_memory():
    raise torch.OutOfMemoryError("no room")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stall():
    time.sleep(4)


def calls(world, folder):
    """Each kind of call, on a model with a tied leaf, a leaf too large for an exchange, and a large result."""
    stages, params = model(2)
    stages[-1] = fp.Stage(lambda p, h, b: (head(p[0], h, b), fp.Concat(p[1] * 2)), ["wte", "large"])
    params["large"] = torch.arange(20_000.0).view(2, -1).T
    pipe = fp.Pipeline(stages, fp.schedules.zb_h1(world.size, 2), world, sharded=True)
    own, batch = pipe.shard(params), tokens(4)
    pipe.save(folder / "saved", own)
    return {
        "value_and_grad": lambda: pipe.value_and_grad(own, batch),
        "apply": lambda: pipe.apply(own, batch),
        "shard": lambda: pipe.shard(params),
        "gather": lambda: pipe.gather(own),
        "gather to one": lambda: pipe.gather(own, to=0),
        "global_norm": lambda: pipe.global_norm(own),
        "init": lambda: pipe.init(params, lambda path, tensor: tensor.normal_()),
        "save": lambda: pipe.save(folder / "again", own),
        "load": lambda: pipe.load(folder / "saved", own),
        "plan": lambda: fp.plan(stages, params, batch, world, microbatches=2).schedule.microbatches,
    }


CALLS = [
    *("value_and_grad", "apply", "shard", "gather", "gather to one"),
    *("global_norm", "init", "save", "load", "plan"),
]


def in_one_job(fn, *args):
    """Lets `fn` connect several times, through the store of one process group."""
    dist.init_process_group("gloo")
    try:
        return fn(*args)
    finally:
        dist.destroy_process_group()


def run_out_of_memory_everywhere(name, folder, replicas, culprit):
    """The fate of the job after a failure at each allocation in turn: "." if it goes on, and "x" if it ends."""
    fates, numbers = "", None
    while numbers != []:
        try:
            with fp.connect(device="cuda", replicas=replicas, timeout=30) as world:
                call = calls(world, folder)[name]
                call()
                with Tripwire() as dry_run:
                    expected = call()
                count = world.exchange(dry_run.count)[culprit]
                numbers = list(range(0, count, -(-count // (4 if name == "plan" else 40)) or 1))[len(fates) :]
                while numbers:
                    fates += "x"
                    number, result = numbers.pop(0), expected
                    try:
                        with Tripwire(number if world.process == culprit else None, out_of_memory):
                            result = call()
                    except (torch.OutOfMemoryError, fp.Error) as error:
                        assert "no room" in str(error)
                    close(result, expected)
                    close(call(), expected)
                    fates = fates[:-1] + "."
        except fp.Error as error:
            assert "no room" in str(error)
    return fates


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("replicas", "culprit"), [(1, 0), (1, 1), (2, 1)])
def test_running_out_of_memory(name, replicas, culprit, tmp_path):
    fates = gpus(2).run(in_one_job, run_out_of_memory_everywhere, name, tmp_path, replicas, culprit, connect=False)
    assert fates[0] == fates[1]
    # global_norm moves one number to the device after its only exchange, when the other ranks have returned.
    assert fates[0].count("x") == (name == "global_norm")


def meet_trouble(world, name, folder, trouble):
    call = calls(world, folder)[name]
    with Tripwire() as dry_run:
        call()
    if world.process == 1 and not dry_run.count:
        trouble()
    with Tripwire(dry_run.count // 2 if world.process == 1 else None, trouble):
        call()
    world.exchange(None)


@pytest.mark.parametrize("name", CALLS)
def test_a_killed_rank(name, tmp_path):
    job = GpuJob(2)
    survivor, dead = job.attempt(meet_trouble, name, tmp_path, die)
    assert dead is None and "rank 1 ended or was killed" in survivor.text and job.processes[0].is_alive()
    job.stop()


def meet_a_stall(name, folder):
    with fp.connect(device="cuda", timeout=30) as world:  # Loading kernels takes time, which is not at issue here.
        calls(world, folder)[name]()
    with fp.connect(device="cuda", timeout=2) as world:
        meet_trouble(world, name, folder, stall)


@pytest.mark.parametrize("name", CALLS)
def test_a_stalled_rank(name, tmp_path):
    for result in gpus(2).attempt(in_one_job, meet_a_stall, name, tmp_path, connect=False):
        assert issubclass(result.kind, fp.Error) and "timeout of 2 s" in result.text


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("replicas", [1, 2])
def test_training_goes_on_after_an_exception(replicas, backward):
    results = gpus(4).run(test_failures.raise_and_go_on, "zbv", backward, replicas=replicas)
    assert all("boom" in text for _, text in results)


def count_aborts(world):
    import standin

    before = standin.counts()
    test_failures.raise_and_go_on(world, "zbv", True)
    return standin.counts(before)["aborted"]


@needs_standin
def test_an_exception_aborts_no_communicator():
    assert gpus(2).run(count_aborts) == [0, 0]


def die_while_communicators_open(world):
    if world.process == 1:
        dist.ProcessGroupNCCL.eager_connect_single_device = lambda *_: time.sleep(0.5) or die()
    pipe, _, own = test_failures.troubled(world, "zbv", None)
    pipe.value_and_grad(own, tokens())


def test_a_death_while_communicators_open():
    job = GpuJob(2)
    assert "rank 1 ended or was killed" in job.attempt(die_while_communicators_open)[0].text
    job.stop()


def die_with_a_send_queued(world):
    """The header has left, so the receiver's host goes on while its device waits."""
    import standin

    def first(w, _, x):
        h = x @ w
        standin.occupy(60)
        threading.Timer(1, die).start()
        return h

    stages = [fp.Stage(first, "a"), fp.Stage(lambda w, h, x: fp.Concat(h @ w), "b")]
    pipe = fp.Pipeline(stages, fp.schedules.gpipe(2, 1), world)
    return pipe.apply(pipe.shard({name: torch.ones(2, 2) for name in "ab"}), torch.ones(2, 2))


@needs_standin
@pytest.mark.parametrize("network", [0, 1])
def test_a_result_that_a_death_left_unfilled_is_not_returned(network):
    job = GpuJob(2, STANDIN_NETWORK=network, STANDIN_CLOSE_SECONDS=0.3)
    result = job.attempt(die_with_a_send_queued)[1]
    assert isinstance(result, Raised) and "rank 0 ended or was killed" in result.text
    time.sleep(0.5)  # for NCCL's watchdog, which must not end the process
    assert job.processes[1].is_alive()
    job.stop()
