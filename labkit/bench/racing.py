"""One point of a race: check each function against the first, and time those that pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..errors import Refused, Unsupported
from ..hardware.device import synchronize
from ..results import Row
from ..results.races import DTYPE_NOTE, EAGER_NOTE, IN_PLACE_NOTE
from .arguments import Arguments
from .nested import leaves
from .outcomes import failure_row, unsupported_on_error
from .reference import BeyondTolerance, Reference
from .replaying import replays_correctly
from .roof_share import Roof, uses_tf32
from .samplers import now_us
from .timing import Timing, ratio_row, time_variants


class Entry(NamedTuple):
    function: Callable[..., Any]
    tolerance: float | None  # None stands for that of the output's dtype


@dataclass(frozen=True)
class Rules:
    """What every point of a race shares. `clock`, `cache` and `sampling` go to `time_variants`."""

    entries: Mapping[str, Entry]  # the first is the reference
    device: torch.device
    seed: int
    clock: str
    cache: str
    sampling: Mapping[str, Any]
    roof: Roof | None


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` takes a millisecond over the other kinds."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


def race_rows(
    rules: Rules, arguments: Arguments, flops: float | None, moved_bytes: float | None
) -> Iterator[Row]:
    """Yield the rows of one point. A function that is not timed gets a `latency` that says why."""
    _check_device("an input", arguments.device, rules.device)
    referee = _Referee(rules, arguments)
    for name in rules.entries:
        yield from referee.check(name)
    if not referee.passed:
        return
    timings = referee.time()
    first = next(iter(rules.entries))
    for name, timing in timings.items():
        yield timing.row(name, "latency")
        if name != first:
            yield ratio_row(name, "speedup", timings[first], timing, note=first)
        if others := [other for other in timings if other != name]:
            peer = min(others, key=lambda other: timings[other].median_us)
            lead = ratio_row(name, "speedup_over_best", timings[peer], timing, note=peer)
            yield replace(lead, better="neither")  # it falls when another function improves
        if rules.roof:
            yield from rules.roof.rows(name, timing, flops, moved_bytes, arguments.dtype)


class _Referee:
    """Calls the functions on one set of arguments, and puts those back after every call."""

    def __init__(self, rules: Rules, arguments: Arguments) -> None:
        self.passed: list[str] = []
        self._rules = rules
        self._arguments = arguments
        self._first = next(iter(rules.entries))
        self._works = {name: arguments.given_to(x.function) for name, x in rules.entries.items()}
        self._reference: Reference | None = None
        self._written: list[str] = []  # the inputs that are the result, if the first returns None
        self._in_place: set[str] = set()  # the functions that change their inputs
        # Were these freed, a function that fills none of its output could get the memory of one.
        self._right_outputs: list[Any] = []

    def check(self, name: str) -> list[Row]:
        """Call a function twice, since one that keeps state can be right only the first time."""
        if name != self._first and self._first not in self.passed:
            reason = f"it cannot be checked, because {self._first} has no result here"
            return [failure_row(name, "latency", Unsupported(reason))]
        try:
            output, seconds = self._call(name)
            if name == self._first:
                self._take_as_reference(output)
                first_error = (0.0, 0.0)
            else:
                first_error = self._error_of(name, output)
            self._right_outputs.append(output)
            error, tolerance = max(first_error, self._error_of(name, self._call(name)[0]))
        except Refused:  # which concerns the whole point
            raise
        except Exception as fault:
            rows = [failure_row(name, "latency", fault)]
            if isinstance(fault, BeyondTolerance) and math.isfinite(fault.error):
                rows.append(_error_row(name, fault.error, fault.tolerance))
            return rows
        self.passed.append(name)
        first_call = Row(name, "first_call", seconds, "s", clock="wall", better="neither")
        return [_error_row(name, error, tolerance), first_call]

    def time(self) -> dict[str, Timing]:
        """Time those that passed, all by one method."""
        rules = self._rules
        self._right_outputs.clear()
        eager = []
        if rules.device.type == "cuda" and rules.clock == "device":
            eager = [name for name in self.passed if not self._replays(name)]
        self._arguments.restore()
        timings = time_variants(
            {name: self._works[name] for name in self.passed},
            rules.device,
            clock="wall" if eager else rules.clock,
            cache=rules.cache,
            reset=self._arguments.restore if self._in_place else None,
            **rules.sampling,
        )
        for name, timing in timings.items():
            notes = [timing.note]
            if self._arguments.dtype:
                notes.append(DTYPE_NOTE + str(self._arguments.dtype).removeprefix("torch."))
            if name in self._in_place:
                notes.append(IN_PLACE_NOTE)
            if name in eager:
                notes.append(EAGER_NOTE)
            timings[name] = replace(timing, note="; ".join(notes))
        return timings

    def _call(self, name: str) -> tuple[Any, float]:
        """Return a function's output, and the seconds that it took."""
        self._reset()
        synchronize(self._rules.device)
        start = now_us()
        try:
            with unsupported_on_error(self._rules.device):
                output = self._works[name]()
            seconds = (now_us() - start) / 1e6
        finally:
            changed = self._arguments.find_changed()  # also by a call that failed halfway
        if changed:
            self._in_place.add(name)
        if name == self._first and output is None:
            self._written = changed
        for part in leaves(output, "").values():
            if isinstance(part, torch.Tensor):
                _check_device(f"the output of {name}", part.device, self._rules.device)
        return output, seconds

    def _reset(self) -> None:
        """So every call sees the same inputs, and draws the same random numbers."""
        self._arguments.restore()
        seed_device(self._rules.device, self._rules.seed + 1)

    def _result(self, output: Any) -> Any:
        if self._written:
            return {name: self._arguments.tensors[name] for name in self._written}
        return output

    def _take_as_reference(self, output: Any) -> None:
        dtypes = {tensor.dtype for tensor in self._arguments.tensors.values()}
        if torch.float32 in dtypes and uses_tf32(self._rules.device):
            dtypes.add(torch.float16)  # which has as many digits
        try:
            self._reference = Reference(self._result(output), dtypes)
            self._arguments.restore()  # which may change `output`, but not the reference's copy
            tolerances = [entry.tolerance for entry in self._rules.entries.values()]
            if len(tolerances) > 1:  # a lone function has nobody to let through
                self._reference.refuse_passing_input(self._arguments.tensors, tolerances[1:])
        except Refused as why:
            raise Refused(f"nothing can be checked against {self._first}: {why}") from None

    def _error_of(self, name: str, output: Any) -> tuple[float, float]:
        assert self._reference is not None
        return self._reference.error_of(self._result(output), self._rules.entries[name].tolerance)

    def _replays(self, name: str) -> bool:
        check = functools.partial(self._error_of, name)
        return replays_correctly(self._works[name], check, self._reset, self._rules.device)


def _error_row(name: str, error: float, tolerance: float) -> Row:
    return Row(name, "error", error, note=f"tolerance {tolerance:g}", better="neither")


def _check_device(what: str, found: torch.device, device: torch.device) -> None:
    """The clock waits only for `device`, so work on another accelerator would go untimed."""
    if found.type != "cpu" and found != device:
        raise Refused(
            f"{what} is on {found}, but the first point's inputs put the race on {device}; "
            "have make_inputs return tensors on the one device"
        )
