"""Own a run folder, hand its points to replicas, and save what they measure and draw."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...bench.progress import Progress, say
from ...results import Row, writer
from ...results.exports import write_exports
from ...results.reader import artifact_names
from ...results.rows import CHOSEN, RECORD, RESULTS, SAMPLES
from ..catalog import Notebook
from ..endings import Ended, how_to_resume
from ..parameters import Refused
from . import parcels
from .process import Message
from .team import Member, Team, Workers

Points = list[dict[str, Any]]
_ATTEMPTS = 2  # of a point whose worker is lost, in case the point is why


def execute_spread(
    notebook: Notebook, parameters: Mapping[str, Any], out: Path, workers: Workers,
    choose: Callable[[str, Points], Points | None] | None = None,
) -> Path:  # fmt: skip
    """Returns the run's folder. `choose(suite, points)` may replace one sweep's points, and the
    run then ends after that sweep.
    """
    job: Message = {"id": uuid.uuid4().hex, "cells": notebook.cells, "parameters": {**parameters}}
    job |= {"cwd": os.getcwd(), "environment": workers.environment}
    job |= {"import_paths": notebook.import_paths()}
    run = _Run(Team(workers, job), notebook.name, out)
    try:
        with _interruptible(), contextlib.ExitStack() as held:
            run.measure(held, choose)
    except _Signalled as signalled:
        message = f"interrupted{how_to_resume(run.folder, 'interrupted')}"
        raise Ended(message, 128 + signalled.args[0]) from None
    except ConnectionError as error:
        raise Ended(f"{error}{how_to_resume(run.folder, 'failed')}") from None
    finally:
        workers.release(job["id"])
    return run.folder


class _Run:
    def __init__(self, team: Team, name: str, out: Path) -> None:
        self.folder, self._team, self._name = out / name, team, name
        self._deadline: float | None = None
        self._seconds = float("inf")

    def measure(
        self, held: contextlib.ExitStack, choose: Callable[[str, Points], Points | None] | None
    ) -> None:
        for stop in itertools.count():
            reply = self._advance(stop)
            if reply["kind"] == "open":
                self._open(reply, held, partial=choose is not None)
            elif reply["kind"] != "sweep":
                return self._end(reply, opened=stop > 0)
            elif choose and (chosen := choose(reply["suite"], reply["points"])):
                self._sweep(stop, reply | {"points": chosen})
                writer.mark(self.folder, "finished")
                return None
            else:
                self._sweep(stop, reply)

    def _advance(self, stop: int) -> Message:
        """What comes next in the notebook, by any one replica."""
        asked: Member | None = None
        while True:
            for member, reply in self._team.replies():
                if stop == 0 or (member is asked and reply["kind"] != "lost"):
                    member.stop = stop if reply["kind"] == "sweep" else member.stop
                    return reply
                asked = None if member is asked else asked
            if stop and asked is None and (idle := self._team.idle()):
                self._team.send(asked := idle[0], self._arrival(stop))

    def _arrival(self, stop: int) -> Message:
        names = [RECORD, RESULTS, SAMPLES, *artifact_names(self.folder)]
        return {"stop": stop, "folder": parcels.pack(self.folder, names)}

    def _open(self, reply: Message, held: contextlib.ExitStack, partial: bool) -> None:
        record = reply["record"]
        if partial:  # so that no full run resumes on top of it
            record = record | {"files": record["files"] | CHOSEN}
        self.folder = self.folder.with_name(record["study"])
        self._seconds = reply["max_seconds"] or self._seconds
        held.enter_context(writer.locked(self.folder))
        stored = writer.open_run(self.folder, record, reply["overwrite"], reply["suites"])
        for line in writer.opening_lines(self.folder, stored):
            say(line)
        self._team.gather()

    def _sweep(self, stop: int, sweep: Message) -> None:
        saver = writer.SuiteWriter(self.folder, sweep["suite"], sweep["points"], sweep["code_hash"])
        parcels.unpack(self.folder, sweep["artifacts"])
        groups: dict[str, deque[Any]] = {}
        for point in saver.missing:
            rest = {name: x for name, x in point.items() if name not in sweep["compared"]}
            groups.setdefault(json.dumps(rest, sort_keys=True), deque()).append(point)
        pending, total = deque(groups.values()), len(sweep["points"])
        owned: dict[Member, deque[Any]] = {}  # points that must follow on the same device
        busy: set[Member] = set()
        losses: Counter[int] = Counter()
        with Progress(saver.suite, total, total - len(saver.missing)) as progress:
            while busy or ((pending or owned) and self._has_time()):
                for member in self._team.idle():
                    # The run's first point is alone, since it may make what the others share.
                    alone = busy and not saver.record["rows"]
                    if alone or not (member in owned or pending) or not self._has_time():
                        continue
                    if member.stop != stop:
                        self._team.send(member, self._arrival(stop))
                    else:
                        point = owned.setdefault(member, owned.get(member) or pending.popleft())[0]
                        self._deadline = self._deadline or time.monotonic() + self._seconds
                        progress.begin(f"{writer.describe(point)} on {member.opening['device_id']}")
                        saver.begin(point)
                        self._team.send(member, {"stop": stop, "point": point})
                    busy.add(member)
                for member, reply in self._team.replies():
                    measuring = member in busy and "point" in member.request
                    busy.discard(member)
                    if measuring:
                        point = owned[member][0]
                        losses[id(point)] += reply["kind"] == "lost"
                        if rows := _rows(reply, losses[id(point)]):
                            parcels.unpack(self.folder, reply.get("artifacts", {}))
                            saver.add(owned[member].popleft(), rows, member.opening["device_id"])
                            progress.advance()
                    elif all(reply.get(name) == sweep[name] for name in ("suite", "code_hash")):
                        member.stop = stop
                    elif reply["kind"] != "lost":
                        self._team.leave_out(member, reply.get("message", "its code differs"))
                    if member in owned and (reply["kind"] != "rows" or not owned[member]):
                        pending.extendleft(filter(None, [owned.pop(member)]))
        saver.sort()

    def _has_time(self) -> bool:
        return self._deadline is None or time.monotonic() < self._deadline

    def _end(self, reply: Message, opened: bool) -> None:
        error, message = reply.get("error"), reply.get("message", "")
        if error == "Refused":
            raise Refused(message)
        failed = bool(error) or reply["kind"] == "died"
        if opened:
            parcels.unpack(self.folder, reply.get("artifacts", {}))
            write_exports(self.folder, parcels.contents(reply.get("exports", {})))
            record = writer.mark(self.folder, "failed" if failed else "finished")
            say(f"Wrote {self.folder}")
            if record["state"] == "stopped":
                say(f"Points are left. To resume, run again with --out {self.folder.parent}")
        elif not failed:
            raise Refused(f"{self._name} has no sweep to hand to a worker")
        if failed:
            cause = f"{error}: {message}" if error not in (None, "RunFailed") else message
            raise Ended(f"{self._name}: {cause}")


def _rows(reply: Message, losses: int) -> list[Row]:
    """Empty for a point that is to be measured again."""
    if reply["kind"] == "rows":
        return [Row(**fields) for fields in reply["rows"]]
    if reply["kind"] == "lost" and losses < _ATTEMPTS:
        return []
    note = reply.get("message", f"its worker was lost {_ATTEMPTS} times")
    return [Row("all", "point", status="failed", note=note)]


class _Signalled(BaseException):
    pass


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    def stop(number: int, _: Any) -> None:
        raise _Signalled(number)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
