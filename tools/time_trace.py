"""Time `read_trace` on a real trace that is repeated to 100,000 and to a million events.

python tools/time_trace.py step.json.gz
"""

from __future__ import annotations

import gzip
import json
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SIZES = (10**5, 10**6)
_NUMBERED = ("correlation", "Sequence number")
_NUMBERS_A_COPY = 10**8


def write_repeated(source: Path, events: int, target: Path) -> None:
    """Each copy comes after the last, and has numbers of its own."""
    with gzip.open(source) if source.suffix == ".gz" else source.open("rb") as file:
        document = json.load(file)
    original = document["traceEvents"]
    times = [event["ts"] for event in original]
    period = 2 * (max(times) - min(times))
    with gzip.open(target, "wt", compresslevel=1) as out:
        gpus = json.dumps(document.get("deviceProperties", []))
        out.write(f'{{"deviceProperties": {gpus}, "traceEvents": [\n')
        for index in range(events):
            copy, at = divmod(index, len(original))
            args = dict(original[at].get("args", {}))
            for key in args.keys() & _NUMBERED:
                args[key] += copy * _NUMBERS_A_COPY
            event = original[at] | {"ts": times[at] + copy * period, "args": args}
            out.write(("," if index else "") + json.dumps(event) + "\n")
        out.write("]}")


def read(trace: Path) -> tuple[float, float]:
    """Return the seconds for the tables and the findings, and the process's peak memory in GB."""
    from labkit.cost import read_trace

    warnings.simplefilter("ignore")
    start = time.perf_counter()
    read_trace(trace).findings()
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main(source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "repeated.json.gz")
        for events in SIZES:
            write_repeated(source, events, trace)
            with ProcessPoolExecutor(1) as fresh_process:
                seconds, gigabytes = fresh_process.submit(read, trace).result()
            print(f"{events:,} events: {seconds:.1f} s and {gigabytes:.2f} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
