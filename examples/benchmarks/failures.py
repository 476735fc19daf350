"""How soon the other ranks learn that one of four has raised or been killed, on loopback."""

import multiprocessing
import os
import signal
import socket
import time
from contextlib import suppress

import torch
from common import block, problem

import fpipe as fp

RANKS, CULPRIT = 4, 1


def rank_main(rank, port, kill, moments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)

    def failing(p, h, batch):
        if len(h) == 1:  # only the last microbatch
            moments[rank] = time.time()
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("on purpose")
        return block(p, h)

    stages, params, batch = problem(256, RANKS, 128, 15)
    stages[CULPRIT] = fp.Stage(failing, str(CULPRIT))
    with suppress(ValueError), fp.connect(device="cpu") as world:
        pipe = fp.Pipeline(stages, fp.schedules.zb_h1(RANKS, 8), world)
        try:
            pipe.value_and_grad(pipe.shard(params), batch)
        except fp.Error:
            moments[rank] = time.time()


if __name__ == "__main__":  # Not under torchrun, which would end the others itself.
    context = multiprocessing.get_context("spawn")
    for kill in (False, True):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        moments = context.Array("d", RANKS, lock=False)
        ranks = [context.Process(target=rank_main, args=(rank, port, kill, moments)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert all(moments), "a rank did not fail"
        print(f"{'a kill' if kill else 'an exception'}: all knew after {max(moments) - moments[CULPRIT]:.2f} s")
