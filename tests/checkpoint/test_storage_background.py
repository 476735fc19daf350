"""A save in the background keeps the promises of a blocking one."""

import os
import resource
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

import launch
import pytest
import torch

import fpipe as fp
from fpipe.checkpoint import background, files

STAGES = [fp.Stage(lambda w, _, x: w * x, "a"), fp.Stage(lambda w, h, x: fp.Sum((w * h).sum()), "b")]


def start(world, **options):
    pipe = fp.Pipeline(STAGES, fp.schedules.gpipe(world.size, 1), world, **options)
    return pipe, pipe.shard({"a": torch.ones(50), "b": torch.ones(50)})


@contextmanager
def slow_disk():
    """Nothing is written until the event is set."""
    go, write = threading.Event(), files.write
    with mock.patch.object(files, "write", lambda *args: go.wait(60) and write(*args)):
        yield go


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def train_during_saves(world, folder):
    pipe, params = start(world, sharded=True)
    opt = fp.optim.sgd(0.125, donate=True)
    run = {"params": params, "opt": opt.init(params), "losses": []}
    pipe.save(folder, run)
    for step in (1, 2):  # the second save fills the first one's memory
        run["step"], expected = step, pipe.gather(run | {"step": step})
        with slow_disk() as go:
            handle = pipe.save(folder, run, background=True)
            loss, grads = pipe.value_and_grad(run["params"], torch.ones(world.replicas // len(world.own_replicas), 50))
            run["params"], run["opt"] = opt.update(grads, run["opt"], run["params"])
            run["losses"].append(loss)
            assert fp.load(folder).get("step", 0) == step - 1
            world.exchange(None)
            go.set()
            until(lambda step=step: fp.load(folder).get("step") == step)  # with no wait
        torch.testing.assert_close(fp.load(folder), expected, rtol=0, atol=0)
    handle.wait(), handle.wait()
    pipe.save(folder, "loaded", background=True)
    assert pipe.load(folder, "") == "loaded"
    pipe.save(folder, (run["params"], "last"), background=True)


def assert_holds(folder, label):
    assert fp.load(folder)[1] == label
    assert len(list(folder.iterdir())) == 2 and {file.suffix for file in folder.glob("*/*")} == {".safetensors"}


def test_a_snapshot_is_committed_while_training_goes_on(tmp_path):
    with fp.local(2) as world:
        train_during_saves(world, tmp_path)
    assert_holds(tmp_path, "last")


@pytest.mark.multiprocess
def test_a_snapshot_is_committed_while_processes_train(tmp_path):
    launch.job(4).run(train_during_saves, tmp_path, replicas=2)
    assert_holds(tmp_path, "last")


def fill_a_disk(world, folder, culprit, then):
    pipe, params = start(world)
    pipe.save(folder, (params, "old"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]) if world.process == culprit else limits)
    try:
        handle = pipe.save(folder, (params, "new"), background=True)
        until(lambda: "fpipe save" not in [thread.name for thread in threading.enumerate()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if then != "leave":
        for call in (handle.wait if then == "wait" else lambda: pipe.save(folder, (params, "newer")), handle.wait):
            with pytest.raises(fp.Error, match=rf"process {culprit}.*too large"):
                call()
        pipe.save(folder.with_name("next"), (params, "next"), background=True)


@pytest.mark.multiprocess
@pytest.mark.parametrize(("culprit", "then"), [(0, "wait"), (1, "save"), (1, "leave")])
def test_a_failure_on_one_rank_is_raised_on_all(tmp_path, culprit, then):
    results = launch.job(2).attempt(fill_a_disk, tmp_path / "run", culprit, then)
    assert_holds(tmp_path / "run", "old")
    if then == "leave":
        assert all(result.kind is fp.Error and "too large" in result.text for result in results)
    else:
        assert results == [None, None]
        assert_holds(tmp_path / "next", "next")


def raise_during_a_save(world, folder, culprit):
    pipe, params = start(world)
    pipe.save(folder, (params, "new"), background=True)
    if world.process == culprit:
        raise KeyError("the data ran out")
    pipe.gather(params)


@pytest.mark.multiprocess
@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_that_ends_the_job_lets_the_save_finish(tmp_path, culprit):
    assert all("the data ran out" in x.text for x in launch.job(2).attempt(raise_during_a_save, tmp_path, culprit))
    assert_holds(tmp_path, "new")


def die_while_writing(world, folder, culprit):
    pipe, params = start(world)
    pipe.save(folder, (params, "old"))
    background.PATIENCE_SECONDS, go = 0.1, threading.Event()
    if world.process == culprit:
        files.sync = lambda path: go.wait() and os.kill(os.getpid(), signal.SIGKILL)
    handle = pipe.save(folder, (params, "new"), background=True)
    go.set()
    handle.wait()


@pytest.mark.multiprocess
@pytest.mark.parametrize("culprit", [0, 1])
def test_the_previous_checkpoint_survives_a_kill(tmp_path, culprit):
    job = launch.Job(2)
    assert issubclass(job.attempt(die_while_writing, tmp_path, culprit)[1 - culprit].kind, fp.Error)
    job.stop()
    assert fp.load(tmp_path)[1] == "old"
    fp.save(tmp_path, (torch.ones(1), "next"))
    assert_holds(tmp_path, "next")


def exit_during_a_save(folder):
    sys.context = fp.local(2)  # which is never left
    pipe, params = start(sys.context.__enter__())
    write = files.write
    files.write = lambda *args: threading.main_thread().join() or write(*args)
    pipe.save(folder, (params, "new"), background=True)


@pytest.mark.multiprocess
def test_a_process_that_exits_finishes_its_save(tmp_path):
    (process := launch.CONTEXT.Process(target=exit_during_a_save, args=(tmp_path,))).start()
    process.join(60)
    assert_holds(tmp_path, "new")


def fork_during_a_save(world, folder):
    pipe, params = start(world)
    with slow_disk() as go:
        pipe.save(folder, (params, "old"), background=True)
        if not (child := os.fork()):  # as a DataLoader's worker is
            time.sleep(60)
            os._exit(0)
        go.set()
        pipe.save(folder, (params, "new"))
    outlived = os.waitpid(child, os.WNOHANG) == (0, 0)
    os.kill(child, signal.SIGKILL), os.waitpid(child, 0)
    return outlived


@pytest.mark.multiprocess
def test_a_worker_that_is_forked_during_a_save_does_not_keep_the_folder_locked(tmp_path):
    assert launch.job(2).run(fork_during_a_save, tmp_path) == [True, True]
    assert_holds(tmp_path, "new")


def raise_after_the_last_save(folder, culprit):
    """The other process has left its block before any file is written."""
    write = files.write
    with (
        mock.patch.object(files, "write", lambda *args: time.sleep(0.5) or write(*args)),
        fp.connect(device="cpu") as world,
    ):
        pipe, params = start(world)
        pipe.save(folder, (params, "new"), background=True)
        if world.process == culprit:
            raise KeyError("the report failed")


@pytest.mark.multiprocess
@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_on_one_rank_after_the_last_save_lets_it_finish(tmp_path, culprit):
    results = launch.job(2).attempt(raise_after_the_last_save, tmp_path, culprit, connect=False)
    assert results[culprit].kind is KeyError
    assert_holds(tmp_path, "new")


def die_beside_a_worker(world, folder):
    pipe, params = start(world)
    with slow_disk():
        pipe.save(folder, (params, "lost"), background=True)
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        folder.with_name("worker").write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.multiprocess
def test_the_worker_of_a_killed_job_does_not_keep_the_folder_locked(tmp_path):
    job = launch.Job(1)
    job.attempt(die_beside_a_worker, tmp_path / "run", skip=[0])
    job.processes[0].join(60)
    try:
        began = time.monotonic()
        fp.save(tmp_path / "run", (torch.ones(1), "next"))
        assert time.monotonic() - began < 30
    finally:
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)
    assert_holds(tmp_path / "run", "next")


def save_briefly(world, folder):
    pipe, params = start(world)
    pipe.save(folder, (params, "second"))


@pytest.mark.multiprocess
@pytest.mark.parametrize("count", [1, 2])
def test_the_wait_for_another_jobs_save_ends_at_the_timeout(tmp_path, count):
    launch.job(count).run(save_briefly, tmp_path)
    with fp.local(2) as world, slow_disk() as go:
        pipe, params = start(world)
        pipe.save(tmp_path, (params, "first"), background=True)
        results = launch.job(count).attempt(save_briefly, tmp_path, timeout=4)
        go.set()
        pipe.load(tmp_path, None)
    assert all("Another job has been saving there" in result.text for result in results)
    assert_holds(tmp_path, "first")


def work_alone_after_the_last_save(world, folder):
    pipe, params = start(world)
    pipe.save(folder, (params, "last"), background=True)
    time.sleep(0 if world.process else 5)  # as for an upload


@pytest.mark.multiprocess
def test_a_complete_save_does_not_fail_the_ranks_that_leave_long_before_the_first(tmp_path):
    launch.job(2).run(save_briefly, tmp_path)
    launch.job(2).run(work_alone_after_the_last_save, tmp_path, timeout=3)
    assert_holds(tmp_path, "last")


def test_a_folder_that_is_removed_during_a_save_is_named(tmp_path):
    with fp.local(2) as world, slow_disk() as go:
        pipe, params = start(world)
        handle = pipe.save(tmp_path / "run", params, background=True)
        shutil.rmtree(tmp_path / "run")
        go.set()
        with pytest.raises(fp.Error, match=r"in the background.*run"):
            handle.wait()
