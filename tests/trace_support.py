"""Traces that are written by hand."""

import json

H100 = "NVIDIA H100 80GB HBM3"
BF16 = "c10::BFloat16"


def event(cat, name, start, length, correlation=None, **args):
    lane = {"pid": 0, "tid": 7} if cat in ("kernel", "gpu_memcpy") else {"pid": 50, "tid": 1}
    fields = {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": length, **lane}
    return fields | {"args": {"correlation": correlation, **args}}


class Program:
    """A host that launches kernels, and a GPU that runs them in order."""

    def __init__(self):
        self.events, self.host, self.gpu = [], 0.0, 0.0

    def call(self, operator, shapes, kernel_us, *, kernel="a_kernel", host_us=4, dtype=BF16):
        """A number among `shapes` is a scalar argument."""
        scalars = [not isinstance(shape, list) for shape in shapes]
        pairs = list(zip(shapes, scalars, strict=True))
        inputs = {
            "Input type": ["Scalar" if scalar else dtype for scalar in scalars],
            "Input Dims": [[] if scalar else shape for shape, scalar in pairs],
            "Concrete Inputs": [str(shape) if scalar else "" for shape, scalar in pairs],
        }
        number = len(self.events) + 1
        self.events.append(event("cpu_op", f"aten::{operator}", self.host, host_us, **inputs))
        self.host += host_us
        self.events.append(event("cuda_runtime", "cudaLaunchKernel", self.host - 2, 1, number))
        start = max(self.gpu, self.host)
        self.events.append(event("kernel", kernel, start, kernel_us, number))
        self.gpu = start + kernel_us
        return self

    def item(self):
        waited = self.gpu - self.host + 2
        self.events.append(event("cpu_op", "aten::item", self.host, waited))
        self.events.append(
            event("cuda_runtime", "cudaStreamSynchronize", self.host + 1, waited - 2)
        )
        self.host += waited
        return self

    def save(self, path):
        gpus = [{"id": 0, "name": H100}]
        path.write_text(json.dumps({"deviceProperties": gpus, "traceEvents": self.events}))
        return path
