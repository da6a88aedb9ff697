"""Read torch.profiler's Chrome trace, and keep only what attribution needs."""

from __future__ import annotations

import gzip
import json
import math
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import is_number

UNPROFILED = "labkit_unprofiled_us"  # a key of the traces that labkit saves
LIMIT_GIB = 2  # of JSON, which holds about five million events
HOW_TO_RECORD = (
    "To record a trace, run a few steps inside `with torch.profiler.profile(activities="
    "[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True, with_stack=True) as p:`, "
    'and then call `p.export_chrome_trace("step.json.gz")`'
)
PYTHON_MODULE = "nn.Module: "  # how `with_stack=True` marks the call of a module
_GZIP_MAGIC = b"\x1f\x8b"
# The kind of span, by the trace's category. The second name in a line is that of older traces.
_KINDS = {
    "cpu_op": "operator", "operator": "operator",
    "cuda_runtime": "launch", "runtime": "launch", "cuda_driver": "launch",
    "user_annotation": "mark", "python_function": "mark",
    "kernel": "kernel",
    "gpu_memcpy": "copy", "memcpy": "copy",
    "gpu_memset": "copy", "memset": "copy",
}  # fmt: skip
_INPUT_KEYS = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs")
Lane = tuple[str, str]  # the process and thread, or the GPU and stream


@dataclass(slots=True, eq=False)
class Span:
    """One event that has a length. Times are in microseconds."""

    kind: str  # on the host: operator, launch or mark; on the GPU: kernel or copy
    name: str
    start: float
    length: float
    lane: Lane
    correlation: int | None = None  # which a launch shares with what it launched
    sequence: int | None = None  # which an operator shares with its backward pass
    forward_thread: int | None = None  # in a backward pass, the profiler's number for that thread
    inputs: str | None = None  # an operator's types, shapes, strides and values, as JSON
    children: list[Span] | None = None  # the operators that an operator called

    @property
    def end(self) -> float:
        return self.start + self.length

    def descendants(self) -> Iterator[Span]:
        waiting = list(self.children or ())
        while waiting:
            yield (span := waiting.pop())
            waiting += span.children or ()


class Trace(NamedTuple):
    spans: list[Span]
    device_name: str | None  # of the GPU that ran its kernels, if it says
    unprofiled_us: float | None  # which only labkit's own traces have


def read_events(path: Path) -> Trace:
    """Read a trace file, which may be compressed. A `ValueError` says why one cannot be read."""
    try:
        return parse_events(_text_of(path))
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from None
    except (EOFError, zlib.error):
        raise ValueError(f"{path} is cut short or damaged. {HOW_TO_RECORD}") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}. {HOW_TO_RECORD}") from None


def parse_events(text: str) -> Trace:
    """Each event becomes a small `Span` as soon as it is parsed, so that no dict of it is kept."""
    try:
        document = json.loads(text, object_hook=_shrunk, strict=False)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith(("{", "[")):
            raise ValueError("is not JSON") from None
        raise ValueError(f"is cut short or damaged, at line {error.lineno}") from None
    except RecursionError:
        raise ValueError("is JSON, but not a trace") from None
    if isinstance(document, list):  # the format allows a bare list of events
        document = {"traceEvents": document}
    events = document.get("traceEvents") if isinstance(document, dict) else None
    if not isinstance(events, list):
        raise ValueError("is JSON, but not a trace: it has no traceEvents")
    spans = [event for event in events if isinstance(event, Span)]
    if not any(span.kind in ("operator", "kernel") for span in spans):
        raise ValueError("has no operators and no kernels, so it is not torch.profiler's trace")
    unprofiled_us = document.get(UNPROFILED)
    is_a_time = is_number(unprofiled_us) and 0 < unprofiled_us < math.inf
    return Trace(spans, _device_name(document, spans), unprofiled_us if is_a_time else None)


def _text_of(path: Path) -> str:
    limit = int(LIMIT_GIB * 2**30)
    too_large = ValueError(f"holds more than the limit of {LIMIT_GIB} GiB of JSON")
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP_MAGIC
    if path.stat().st_size > limit:
        raise too_large
    if not is_compressed:
        content = path.read_bytes()
    else:
        with gzip.open(path) as unpacked:
            unpacked.seek(limit)  # this stops at the end, and keeps nothing in memory
            if unpacked.read(1):
                raise too_large
            unpacked.rewind()
            content = unpacked.read()
    return content.decode(json.detect_encoding(content), "replace")


def _shrunk(found: dict[str, Any]) -> Any:
    """Return an event's `Span`, None for an event of no use, and any other object as it is."""
    if "ph" not in found:
        return found
    category = str(found.get("cat")).lower()
    if found["ph"] != "X" or category not in _KINDS:
        return None
    try:
        name = sys.intern(found["name"])
        if category == "python_function" and not name.startswith(PYTHON_MODULE):
            return None
        start, length = float(found["ts"]), float(found["dur"])
        if not (math.isfinite(start) and 0 <= length < math.inf):
            raise ValueError
        lane = sys.intern(str(found.get("pid"))), sys.intern(str(found.get("tid")))
        span = Span(_KINDS[category], name, start, length, lane)
        args = found.get("args") or {}
        if span.kind != "operator":
            span.correlation = _whole(args.get("correlation"))
            return span
        span.sequence = _whole(args.get("Sequence number"))
        span.forward_thread = _whole(args.get("Fwd thread id"))
        if "Input Dims" in args:
            span.inputs = sys.intern(json.dumps([args.get(key) for key in _INPUT_KEYS]))
        return span
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise ValueError(f"has a damaged event: {str(found)[:120]}") from None


def _whole(value: Any) -> int | None:
    return None if value is None else int(value)


def _device_name(document: dict[str, Any], spans: list[Span]) -> str | None:
    """A kernel's process is the number of its GPU. GPUs of several kinds give no one name."""
    used = {span.lane[0] for span in spans if span.kind == "kernel"}
    listed = document.get("deviceProperties")
    gpus = [gpu for gpu in listed if isinstance(gpu, dict)] if isinstance(listed, list) else []
    names = {str(gpu.get("name", "")) for gpu in gpus if str(gpu.get("id")) in used}
    return names.pop() or None if len(names) == 1 else None
