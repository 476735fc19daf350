"""Runs test functions on real processes, which stay up between tests.

`job(2).run(fn, *args)` calls `fn(world, *args)` on every process, inside `fp.connect(**options)`, and returns the list
of results. `fn` must be importable: a function at the top of a test module. An exception comes back as `Raised`.
"""

import atexit
import functools
import multiprocessing
import os
import signal
import socket
import traceback
from typing import NamedTuple

import pytest

# Workers fork from one server that has imported torch already, which saves seconds for each of them.
CONTEXT = multiprocessing.get_context("forkserver")
SLOW_IMPORTS = ["torch._dynamo", "transformers.models.llama.modeling_llama"]
CONTEXT.set_forkserver_preload(["torch", "fpipe.pipeline", "fpipe.worlds.connect", "pytest", *SLOW_IMPORTS])

# torch looks up the name of each address that it connects to. One lost query takes longer than a short timeout.
NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}


class Raised(NamedTuple):
    kind: type
    text: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def heed_interrupts():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def serve(pipe, environment):
    import pickle

    import torch

    import fpipe as fp

    os.environ.update(environment)
    torch.set_num_threads(1)
    heed_interrupts()
    while (request := pipe.recv()) is not None:
        fn, args, options, port = request
        os.environ["MASTER_PORT"] = str(port)
        try:
            if options is None:
                result = fn(*args)
            else:
                with fp.connect(**{"device": "cpu", "timeout": 60, **options}) as world:
                    result = fn(world, *args)
        except BaseException as error:
            result = Raised(type(error), "".join(traceback.format_exception(error)))
        pipe.send_bytes(pickle.dumps(result))


class Job:
    def __init__(self, count, environment=lambda rank: {}):
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1"}
            names |= NO_NAME_SERVER
            settings = {name: str(value) for name, value in (names | environment(rank)).items()}
            process = CONTEXT.Process(target=serve, args=(theirs, settings), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.stop)

    def attempt(self, fn, *args, connect=True, skip=(), **options):
        """Each process's result, a `Raised`, or None if it died. With `connect=False`, `fn` gets no world."""
        port = free_port()
        for pipe in self.pipes:
            pipe.send((fn, args, options if connect else None, port))
        results = []
        for rank, pipe in enumerate(self.pipes):
            if rank not in skip and not pipe.poll(200):
                self.stop()
                pytest.fail(f"Process {rank} hangs in {fn.__name__}.")
            try:
                results.append(None if rank in skip else pipe.recv())
            except (EOFError, ConnectionError):
                results.append(None)
        return results

    def run(self, fn, *args, **options):
        results = self.attempt(fn, *args, **options)
        if failures := [f"process {rank}: {r.text}" for rank, r in enumerate(results) if isinstance(r, Raised)]:
            pytest.fail("\n".join(failures), pytrace=False)
        assert all(process.is_alive() for process in self.processes), "a process died"
        return results

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


@functools.cache
def _jobs():
    return {}


def job(count):
    """The shared job of `count` processes."""
    jobs = _jobs()
    if count not in jobs or not all(process.is_alive() for process in jobs[count].processes):
        jobs[count] = Job(count)
    return jobs[count]
