"""Dask's workers, as the coordinator sees them: an existing cluster, or one for some GPUs."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..parameters import Refused
from . import process
from .process import TUNING, Message

_HOST, _CONNECT_SECONDS, _HEARTBEAT_SECONDS = "127.0.0.1", 15, 20


class DaskWorkers:
    def __init__(self, client: Any, environment: dict[str, str], wait_seconds: float) -> None:
        self.environment = environment
        self._client, self._wait_seconds = client, wait_seconds
        self._beat = self._seen = time.monotonic()

    def alive(self, job_id: str) -> list[str]:
        if self._client.status != "running":
            raise ConnectionError("the connection to Dask's scheduler was lost")
        workers, now = sorted(self._client.nthreads()), time.monotonic()
        if workers:
            self._seen = now
        elif now - self._seen > self._wait_seconds:
            raise ConnectionError(f"the cluster has had no worker for {self._wait_seconds:g} s")
        if now - self._beat > _HEARTBEAT_SECONDS:
            self._beat = now
            self._client.run(process.keep_alive, job_id, on_error="ignore")
        return workers

    def submit(self, worker: str, job: Message, request: Message) -> Any:
        """Never merged with a like call, and never moved to another worker."""
        options = {"workers": [worker], "allow_other_workers": False, "pure": False, "retries": 0}
        return self._client.submit(_ask, _Opaque(job), _Opaque(request), **options)

    def release(self, job_id: str, workers: list[str] | None = None) -> None:
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.run(process.close, job_id, workers=workers, on_error="ignore")


class _Opaque:
    """Dask looks inside a task's lists and dicts for keys and further tasks."""

    def __init__(self, message: Message) -> None:
        self.message = message


def _ask(job: _Opaque, request: _Opaque) -> Message:
    reply = process.ask(job.message, request.message)
    if request.message["stop"] == 0:
        process.keep_alive(job.message["id"])
    return reply


def parse_gpus(text: str) -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES names it. An index counts the GPUs that this process sees."""
    if not re.fullmatch(r"\d+(,\d+)*", text := text.replace(" ", "")):
        raise Refused(f"--gpus takes indices with commas, such as 0,1,2,3; not {text!r}")
    indices = list(dict.fromkeys(map(int, text.split(","))))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(map(str, indices))
    names = list(filter(None, visible.replace(" ", "").split(",")))
    if max(indices) >= len(names):
        raise Refused(f"--gpus {text}, but CUDA_VISIBLE_DEVICES lists {len(names)} GPUs")
    return [names[index] for index in indices]


def _check_address(address: str) -> None:
    """Dask waits out its timeout on some that it could never use, such as its dashboard's."""
    found = re.fullmatch(r"(?:(\w+)://)?[^/\s]+:(\d{1,5})/?", address)
    if not found or (found[1] or "").startswith("http") or not 0 < int(found[2]) < 2**16:
        raise Refused(f"--scheduler takes an address like tcp://127.0.0.1:8786; not {address!r}")


@contextlib.contextmanager
def dask_workers(
    scheduler: str | None, gpus: Sequence[str], wait_seconds: float
) -> Iterator[DaskWorkers]:
    if scheduler is not None:
        _check_address(scheduler)
    try:
        import distributed
    except ImportError:
        advice = "install labkit with its extra, as in: pip install '.[dask]'"
        raise Refused(f"--gpus and --scheduler need Dask; {advice}") from None
    environment = {name: os.environ[name] for name in TUNING if name in os.environ}
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with contextlib.ExitStack() as stack:
        stack.callback(_restore, dict(os.environ))  # starting workers sets their variables here too
        target = scheduler or stack.enter_context(_local_cluster(distributed, gpus))
        try:
            client = distributed.Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except OSError:
            raise Refused(f"no Dask scheduler answers at {scheduler}") from None
        except (ValueError, TypeError, RuntimeError) as error:
            raise Refused(f"Dask cannot use {scheduler}: {error}") from None
        stack.callback(client.close)
        yield DaskWorkers(client, environment, wait_seconds)


def _restore(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def _local_cluster(distributed: Any, gpus: Sequence[str]) -> Any:
    """On loopback, with keys of its own, so that no other user of the machine can send it work."""
    security = distributed.Security.temporary()
    shared = {"host": _HOST, "protocol": "tls://", "security": security}
    shared |= {"dashboard": False, "dashboard_address": f"{_HOST}:0"}
    worker = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL, **shared}
    return distributed.SpecCluster(
        scheduler={"cls": distributed.Scheduler, "options": {"port": 0, **shared}},
        workers={
            f"gpu-{gpu}": {
                "cls": distributed.Nanny,
                "options": {"env": {"CUDA_VISIBLE_DEVICES": gpu}, **worker},
            }
            for gpu in gpus
        },
        security=security,
        silence_logs=logging.CRITICAL,
    )
