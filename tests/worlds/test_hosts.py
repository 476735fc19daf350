"""Whole torchrun jobs: restarts, Ctrl-C, and two hosts whose link is cut."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import resumable
from launch import NO_NAME_SERVER, heed_interrupts

import fpipe as fp

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def start(*command):
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | NO_NAME_SERVER,
        start_new_session=True,
        preexec_fn=heed_interrupts,
    )


def until_paused(job):
    """The process id of the next rank that pauses."""
    seen = []
    for line in job.stdout:
        if line.startswith("paused"):
            return int(line.split()[1])
        seen.append(line)
    pytest.fail("".join(seen))


@pytest.fixture
def uninterrupted(tmp_path):
    with fp.local(2) as world:
        return resumable.train(world, tmp_path / "oracle", 6)


@pytest.mark.multiprocess
def test_a_job_whose_rank_was_killed_resumes_by_itself(tmp_path, uninterrupted):
    options = "--standalone", "--nproc-per-node=2", "--max-restarts=1"
    job = start(*TORCHRUN, *options, resumable.__file__, tmp_path / "run", 6, "die")
    output = job.communicate(timeout=200)[0]
    assert job.returncode == 0 and output.count(f"resumed=True {uninterrupted}") == 2, output


@pytest.mark.multiprocess
def test_ctrl_c_leaves_no_process_behind(tmp_path):
    job = start(*TORCHRUN, "--standalone", "--nproc-per-node=2", resumable.__file__, tmp_path / "run", 10**6, "pause")
    ranks = until_paused(job), until_paused(job)
    time.sleep(2.5)  # into the steps that follow
    os.killpg(job.pid, signal.SIGINT)
    job.communicate(timeout=20)  # torchrun would kill its workers only after 30 s
    for pid in ranks:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert fp.load(tmp_path / "run")["opt"]["step"] >= 3


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, check=True)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a link whose ends are both named `link0`."""
    names = [f"fpipe-{secrets.token_hex(4)}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("may not make network namespaces here")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.99.0.{number}/24", "dev", "link0")
            ip("-n", name, "link", "set", "link0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in filter(lambda name: Path("/run/netns", name).exists(), names):
            for pid in ip("netns", "pids", name).stdout.split():
                os.kill(int(pid), signal.SIGKILL)
            ip("netns", "delete", name)


@pytest.mark.multiprocess
def test_two_hosts_train_fail_when_their_link_is_cut_and_resume(hosts, tmp_path, uninterrupted):
    def nodes(port):
        options = "--nnodes=2", "--nproc-per-node=1", "--master-addr=10.99.0.1", f"--master-port={port}"
        script = resumable.__file__, tmp_path / "run", 6, "pause"
        return [
            start(
                *("ip", "netns", "exec", host, *TORCHRUN, *options, f"--node-rank={number}", *script),
            )
            for number, host in enumerate(hosts)
        ]

    jobs = nodes(29500)
    for job in jobs:
        until_paused(job)
    ip("-n", hosts[0], "link", "set", "link0", "down")
    for job in jobs:
        output = job.communicate(timeout=25)[0]  # the script's pause, its timeout and its exit
        assert job.returncode != 0 and "The timeout of 6 s passed" in output, output
    ip("-n", hosts[0], "link", "set", "link0", "up")
    for job in nodes(29501):
        output = job.communicate(timeout=200)[0]
        assert job.returncode == 0 and f"resumed=True {uninterrupted}" in output, output
