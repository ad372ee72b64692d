"""Joining a Ray cluster that the user has started, and asking it for resources."""

import logging
import math
import os
import re
import signal
import socket
from collections.abc import Mapping
from typing import Any

from canter._errors import UsageError, require
from canter._trees import Options

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
_ANSWER_WITHIN = 10.0  # seconds
_HTTP2_HELLO, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
_HOW = "start one with `ray start --head`, and give the address that it prints"
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def checked_address(address: str) -> str:
    """Ray takes others too, of which some start a cluster."""
    found = _ADDRESS.fullmatch(address)
    if address != "auto" and not (found and 0 < int(found[3]) < 2**16):
        raise UsageError(
            f'a Ray address is "auto" or the head\'s HOST:PORT, not {address!r:.60}; '
            "run on a machine of a cluster that you have started"
        )
    return address


def join(address: str) -> Any:
    """The module `ray`, connected to that cluster. No cluster is ever started."""
    checked_address(address)
    ray = require("ray", "ray")
    if ray.is_initialized():
        context = ray.get_runtime_context()
        if address != "auto" and not _same(address, joined := context.gcs_address):
            raise UsageError(f"this process has joined the Ray at {joined}, so not {address}")
        return ray
    if address == "auto":
        address = checked_address(os.environ.get("RAY_ADDRESS") or "auto")
    try:
        if address == "auto":
            address = ray._private.services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise UsageError(f"no Ray cluster runs on this machine; {_HOW}") from None
    _knock(address)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"cannot join the Ray cluster at {address}: {cause}") from error
    finally:
        if on_sigterm is not None and signal.getsignal(signal.SIGTERM) is not on_sigterm:
            signal.signal(signal.SIGTERM, on_sigterm)
    return ray


def _parts(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _same(given: str, joined: str) -> bool:
    """Only numbers can be told apart: a machine has many names, and Ray changes "127.0.0.1"."""
    (host, port), (other, other_port) = _parts(given), _parts(joined)
    are_numbers = re.fullmatch(r"[\d.]+", host + other) and not host.startswith("127.")
    return port == other_port and (host == other or not are_numbers)


def _knock(address: str) -> None:
    """Where no head answers, Ray itself would go on trying for many minutes."""
    try:
        with socket.create_connection(_parts(address), _ANSWER_WITHIN) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_HELLO)
            if connection.recv(4, socket.MSG_WAITALL)[3:] == _HTTP2_SETTINGS:
                return
        cause = "another kind of server is there; the head's port is usually 6379"
    except OSError as error:
        cause = str(error.strerror or error).lower()
    raise UsageError(f"there is no Ray cluster at {address} ({cause}); {_HOW}")


def checked_resources(resources: Mapping[str, float]) -> dict[str, float]:
    """Names are those that `ray status` shows."""
    for name, amount in resources.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float):
            raise UsageError(f"the amount of {name} must be a number, not {amount!r:.40}")
        if not 0 <= amount < math.inf or (amount > 1 and amount % 1):
            raise UsageError(f"the amount of {name} must be from 0 to 1, or whole; got {amount}")
        for known, option in _OPTIONS.items():
            if name != known and name.lower() in (known.lower(), f"{known.lower()}s", option):
                raise UsageError(f'Ray calls that resource "{known}", not "{name}"')
    return dict(resources)


def as_options(resources: Mapping[str, float]) -> Options:
    """Ray's own restarts and retries stay off: they would run a call twice."""
    options = {_OPTIONS[name]: x for name, x in resources.items() if name in _OPTIONS}
    others = {name: x for name, x in resources.items() if name not in _OPTIONS}
    return options | {"resources": others, "max_restarts": 0, "max_task_retries": 0}


def shortage(ray: Any, resources: Mapping[str, float], count: int) -> str:
    """What `count` actors ask for, beside what the cluster has."""
    total, free = ray.cluster_resources(), ray.available_resources()
    return "; ".join(
        f"{count} x {amount:g} {name} is needed, and the cluster has {total.get(name, 0):g}, "
        f"of which {free.get(name, 0):g} is free"
        for name, amount in resources.items()
        if amount
    )
