"""How the processes of a job find each other, through its store. Every wait here ends at the timeout."""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from fpipe.errors import Error
from fpipe.worlds.groups import JobSettings

_INTERFACE = "GLOO_SOCKET_IFNAME"
_POLL_SECONDS = 0.005


class Meeting(NamedTuple):
    store: dist.Store  # a part that no earlier attempt has used
    address: str
    environment: Mapping[str, str]  # what makes gloo use that address


def absent(processes: Sequence[int] | None, timeout: float) -> Error:
    who = "Not every process came to" if processes is None else f"{_listed(processes)} did not come to"
    return Error(f"{who} fp.connect() within the timeout of {timeout:g} s. Look at its output, or raise `timeout`.")


def meet(store: dist.Store, process: int, count: int, timeout: float) -> Meeting:
    """Wait for all processes. torchrun keeps its store when it restarts a job, so they agree on a fresh prefix."""
    deadline, token = time.monotonic() + timeout, secrets.token_hex(8)
    store = dist.PrefixStore("fpipe", store)
    store.set(f"hello{process}", token)
    if process:
        if _missing(store, [f"welcome{token}"], deadline):
            raise absent([0], timeout)
        token = store.get(f"welcome{token}").decode()
    fresh, keys = dist.PrefixStore(token, store), [f"address{other}" for other in range(count)]
    fresh.set(keys[process], _own_address(os.environ.get("MASTER_ADDR") or socket.gethostname()))
    unwelcomed = [] if process else list(range(1, count))
    while unwelcomed and time.monotonic() < deadline:
        for other in unwelcomed:  # A greeting may be left from an earlier attempt, so each is answered until it works.
            if store.check([f"hello{other}"]):
                store.set(f"welcome{store.get(f'hello{other}').decode()}", token)
        time.sleep(_POLL_SECONDS)
        unwelcomed = [other for other in unwelcomed if not fresh.check([keys[other]])]
    if missing := _missing(fresh, keys, deadline):
        raise absent(missing, timeout)
    addresses = [address.decode() for address in fresh.multi_get(keys)]
    address = addresses[process]
    # The first host's own name often stands for its loopback address, which the others cannot reach.
    if _is_loopback(address) and (remote := [other for other in addresses if not _is_loopback(other)]):
        address = _own_address(remote[0])
    names = [name for name in psutil.net_if_addrs() if address in _addresses_of(name)]
    return Meeting(fresh, address, {_INTERFACE: names[0]} if names and not os.environ.get(_INTERFACE) else {})


def join_ring(store: dist.Store, settings: JobSettings) -> tuple[socket.socket, socket.socket]:
    """Sockets that are connected to the previous process and to the next."""
    count, timeout = len(settings.grid.processes), settings.timeout
    before, after = (settings.process - 1) % count, (settings.process + 1) % count
    token, family = secrets.token_hex(16), socket.AF_INET6 if ":" in settings.address else socket.AF_INET
    with socket.create_server((settings.address, 0), family=family) as server:
        store.set(f"ring{settings.process}", f"{settings.address} {server.getsockname()[1]} {token}")
        if _missing(store, [f"ring{after}"], time.monotonic() + timeout):
            raise absent([after], timeout)
        address, port, password = store.get(f"ring{after}").decode().split()
        try:
            to_next = socket.create_connection((address, int(port)), timeout)
            to_next.sendall(password.encode())
            to_previous = _accept(server, token.encode(), timeout)
        except OSError as error:
            raise Error(
                f"Process {settings.process}, at {settings.address}, cannot connect to the processes {before} and "
                f"{after} ({error}). Set {_INTERFACE} to the network interface that joins the hosts."
            ) from error
    for neighbour in (to_previous, to_next):
        neighbour.settimeout(1)  # A frozen neighbour must not block a send.
        neighbour.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return to_previous, to_next


def _accept(server: socket.socket, token: bytes, timeout: float) -> socket.socket:
    """The first connection that knows the token. A port scan, for one, does not."""
    deadline = time.monotonic() + timeout
    while True:
        server.settimeout(max(deadline - time.monotonic(), _POLL_SECONDS))
        connection = server.accept()[0]
        connection.settimeout(min(timeout, 10))
        with suppress(OSError):
            if connection.recv(len(token), socket.MSG_WAITALL) == token:
                return connection
        connection.close()


def _missing(store: dist.Store, keys: list[str], deadline: float) -> list[int]:
    """The places of the keys that nobody has set by the deadline."""
    with suppress(dist.DistStoreError):
        store.wait(keys, timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
        return []
    return [index for index, key in enumerate(keys) if not store.check([key])]


def _own_address(host: str) -> str:
    """The address of the interface that the user chose, or else of the one that leads to `host`."""
    if chosen := os.environ.get(_INTERFACE):
        if not (addresses := _addresses_of(chosen.split(",")[0])):
            raise Error(f"{_INTERFACE} is {chosen!r}, and this host's interfaces are {list(psutil.net_if_addrs())}.")
        return addresses[0]
    try:
        family, *_, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This chooses a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:  # such as a container whose name does not resolve
        return "127.0.0.1"


def _addresses_of(interface: str) -> list[str]:
    entries = psutil.net_if_addrs().get(interface, [])
    return [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _listed(processes: Sequence[int]) -> str:
    names = ", ".join(f"rank {process}" for process in processes[:8])
    return f"The process of {names}{f' and {len(processes) - 8} more' * (len(processes) > 8)}"
