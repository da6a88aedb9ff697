"""Race some functions from a script or a cell, into an ordinary run folder."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..bench.arguments import Arguments
from ..bench.progress import say
from ..bench.racing import Entry, Rules, race_rows, seed_device
from ..bench.roof_share import Roof
from ..bench.sweep import Measure
from ..errors import Refused, Unsupported, positive_number, whole_number
from ..hardware.device import made_current, resolve_device
from ..paths import new_out
from ..results import Row, Run, read_run
from ..results.races import MARK, SUITE, is_race
from ..results.reader import read_record
from ..results.rows import RECORD
from .contestants import WHOLE_POINT, checked_tolerance
from .endings import conclude
from .executor import Executor, Opening, Sweep
from .fingerprint import functions_hash
from .race_files import draw_race, show_race
from .race_points import RacePoints
from .run_folder import RunFolder
from .run_record import new_record

Amount = float | Callable[..., float] | None


def race(
    functions: Mapping[str, Callable[..., Any]],
    make_inputs: Callable[..., Any],
    points: Iterable[Mapping[str, Any]],
    *,
    out: str | os.PathLike[str] | None = None,
    flops: Amount = None,
    bytes: Amount = None,
    tolerance: float | None = None,
    clock: str = "device",
    cache: str | None = None,
    samples: int | None = None,
    max_seconds: float = 2.0,
    seed: int = 0,
) -> Run:
    """Check each function against the first, time them in turns, draw the results and show them.

    A function that is wrong at a point, or cannot run it, is not timed there. The others go on.

    Args:
        functions: The functions to race, by name. The first is the reference and the baseline.
        make_inputs: Takes a point as keywords, and returns the functions' arguments: a tuple, a
            dict of keywords, or one argument. The race runs on their device.
        points: The points to race at, such as those of `bench.grid`.
        out: The run folder, whose name the race takes. Every call measures afresh, and a race
            that is already there is kept in its `earlier/`. The default is a new one under `runs/`.
        flops, bytes: The work of one call, and the least memory traffic that it needs. Each is a
            number, or takes a point as keywords. Either adds the share of the roof.
        tolerance: The largest relative error that passes, for functions that have no attribute
            `tolerance` of their own. The default suits the dtype.
        clock: "device" or "wall", as in `bench.time_variants`. If a CUDA graph cannot replay one
            of the functions, the wall clock times them all at that point.
        cache: "cold" or "warm". The default is cold on a GPU or with `bytes`, and else warm.
        samples, max_seconds: When to stop sampling a point, as in `bench.time_variants`.
        seed: Seeds torch before each point's inputs are made.
    """
    entries = _entries(functions, tolerance)
    grid = RacePoints(points)
    for point in map(grid.as_given, grid.stored):
        _amount("flops", flops, point)
        _amount("bytes", bytes, point)
    sampling = {
        "samples": None if samples is None else whole_number("samples", samples),
        "max_seconds": positive_number("max_seconds", max_seconds),
    }
    seed = whole_number("seed", seed, least=0)
    if clock not in ("device", "wall") or cache not in (None, "cold", "warm"):
        raise Refused(f"clock is device or wall, and cache cold or warm; not {clock}, {cache}")
    folder = Path(out).expanduser().resolve() if out is not None else new_out() / SUITE
    code_hash = functions_hash([make_inputs, *functions.values()])

    with torch.random.fork_rng(devices=[]):
        device = _device_of(make_inputs, grid)
    cache = cache or ("cold" if device.type == "cuda" or bytes is not None else "warm")
    roof = None if flops is None and bytes is None else Roof(device, **sampling)
    rules = Rules(entries, device, seed, clock, cache, sampling, roof)

    def measure(**stored: Any) -> Iterator[Row]:
        point = grid.as_given(stored)
        seed_device(device, seed)
        arguments = Arguments(make_inputs(**point))
        work = _amount("flops", flops, point), _amount("bytes", bytes, point)
        return race_rows(rules, arguments, *work)

    values = {
        "preset": "none",
        "device": str(device),
        "seed": seed,
        "functions": list(entries),
        "cache": cache,
        "clock": clock if device.type == "cuda" else "wall",
    }
    record = new_record(_study_name(folder), values, (), {}, device)
    tolerances = {name: x.tolerance for name, x in entries.items() if x.tolerance is not None}
    record |= MARK | {"keywords": grid.keywords, "tolerances": tolerances}
    _measure_into(folder, record, Sweep(SUITE, grid.stored, (), code_hash), measure, device)
    run = read_run(folder)
    show_race(run)
    return run


def _entries(functions: Mapping[str, Callable[..., Any]], default: Any) -> dict[str, Entry]:
    if not isinstance(functions, Mapping) or not functions:
        raise Refused('give the functions by name, as in {"torch": f, "mine": g}')
    default = checked_tolerance("the race", default)
    entries = {}
    for name, function in functions.items():
        is_text = isinstance(name, str) and name.isprintable() and name.strip() == name
        if not is_text or name in ("", WHOLE_POINT):
            raise Refused(f"{name!r} cannot name a function; choose another word")
        if not callable(function):
            raise Refused(f"{name} is of type {type(function).__name__}, and not a function")
        own = checked_tolerance(name, getattr(function, "tolerance", None))
        entries[name] = Entry(function, default if own is None else own)
    return entries


def _amount(name: str, amount: Amount, point: Mapping[str, Any]) -> float | None:
    if amount is None:
        return None
    return positive_number(name, amount(**point) if callable(amount) else amount)


def _device_of(make_inputs: Callable[..., Any], grid: RacePoints) -> torch.device:
    """Make the inputs of the first point that has any. A bug in that shows its own traceback."""
    for point in map(grid.as_given, grid.stored):
        try:
            return resolve_device(str(Arguments(make_inputs(**point)).device))
        except (Unsupported, torch.OutOfMemoryError) as error:
            reason = str(error)
    raise Refused(f"make_inputs can make no point's inputs: {reason}")


def _study_name(folder: Path) -> str:
    """The folder's name, with `_` for what cannot be in a study's. A paper's macros start so."""
    return re.sub(r"[^\w.-]+", "_", folder.name).strip("_.-") or SUITE


def _measure_into(
    folder: Path, record: dict[str, Any], sweep: Sweep, measure: Measure, device: torch.device
) -> None:
    """Measure and draw. The caller's random numbers go on afterwards as if nothing had run."""
    executor = Executor()

    def open_run() -> None:
        _keep_earlier_race(folder)
        executor.open(folder, Opening(record, True, [SUITE], None), device)

    run_folder = RunFolder(folder, open_run, measuring=True, overwrite=False)
    accelerators = [] if device.type == "cpu" else [device]
    with run_folder.held():
        with made_current(device), torch.random.fork_rng(accelerators, device_type=device.type):
            executor.sweep(run_folder, sweep, measure)
        conclude(folder)
        draw_race(folder)


def _keep_earlier_race(folder: Path) -> None:
    """Copy the race in `folder` to `earlier/1`, `earlier/2` and so on. Any other run is refused.

    Resuming it is never safe, because a function can change in ways that its source does not show.
    """
    if not (folder / RECORD).exists():
        return
    record = read_record(folder)
    if not is_race(record):
        raise Refused(f"{folder} holds a run of the study {record['study']}; choose another out")
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for file in folder.iterdir():
        if file.is_file():
            shutil.copy2(file, place)
    say(f"The earlier race is kept in {place}")
