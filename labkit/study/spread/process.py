"""Start a replica and talk to it, from a Dask worker or from the coordinator's own process.

The replica is not the worker itself. So Dask's threads and its profiler stay out of the timings,
and a point that crashes is recorded as failed, where Dask would try it on one worker after another.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..provenance import PACKAGE

Message = dict[str, Any]
# Dask sets these in its workers. A replica gets the values of whoever started the run.
TUNING = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_",
    "PYTHONHASHSEED",
)  # fmt: skip
_ORPHAN_SECONDS = 120
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop()];"
    "from labkit.study.spread.replica import main; main()"
)
_running: dict[str, _Process] = {}  # by job


class _Process:
    def __init__(self, job: Message) -> None:
        self.heard = time.monotonic()
        self._scratch = tempfile.mkdtemp(prefix="labkit-")
        env = {name: value for name, value in os.environ.items() if name not in TUNING}
        self._child = subprocess.Popen(
            [sys.executable, "-c", _START, self._scratch, str(PACKAGE.parent)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True,
            env=env | job["environment"], cwd=job["cwd"] if os.path.isdir(job["cwd"]) else None,
        )  # fmt: skip
        self._send(job)

    def ask(self, request: Message) -> Message:
        assert self._child.stdout is not None
        self._send(request)
        if (line := self._child.stdout.readline()).endswith("\n"):
            return json.loads(line)
        return {"kind": "died", "message": f"its process ended with status {self._child.wait()}"}

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._child.pid, signal.SIGKILL) if os.name == "posix" else self._child.kill()
        self._child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _send(self, message: Message) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self._child.stdin, flush=True)


def ask(job: Message, request: Message) -> Message:
    """The reply of this process's replica of `job`. A request for stop 0 starts a new one."""
    if request["stop"] == 0:
        close(job["id"])
        _running[job["id"]] = _Process(job)
    if (process := _running.get(job["id"])) is None:
        return {"kind": "lost"}
    return process.ask(request)


def close(job_id: str) -> None:
    if process := _running.pop(job_id, None):
        process.kill()


def keep_alive(job_id: str) -> None:
    """Once this has been called, the replica ends if the calls stop: its coordinator is gone."""

    def expire(process: _Process, heard: float) -> None:
        if process.heard == heard and _running.get(job_id) is process:
            close(job_id)

    if process := _running.get(job_id):
        process.heard = time.monotonic()
        timer = threading.Timer(_ORPHAN_SECONDS, expire, (process, process.heard))
        timer.daemon = True
        timer.start()


class OneWorker:
    """The coordinator's own process as the only worker."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self.environment = {name: os.environ[name] for name in TUNING if name in os.environ}

    def alive(self, job_id: str) -> list[str]:
        return ["this machine"]

    def submit(self, worker: str, job: Message, request: Message) -> Future[Message]:
        return self._pool.submit(ask, job, request)

    def release(self, job_id: str, workers: list[str] | None = None) -> None:
        close(job_id)
