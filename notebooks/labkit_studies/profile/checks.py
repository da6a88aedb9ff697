"""Refuse parameters that the study cannot run on, before anything is measured."""

from __future__ import annotations

from labkit import bench
from labkit.hardware import find_device
from labkit.study import Study

from .models import find_model_files, is_built_in

_OF_A_MODEL = ("phase", "batch_size", "length", "graph")


def checked_dtype(study: Study) -> str:
    """Check the parameters, and return the name of the dtype to run in."""
    p = study.parameters
    if p.model and p.trace:
        raise ValueError("give either model or trace, and not both")
    if not p.model and (unused := [name for name in _OF_A_MODEL if name in study.given]):
        raise ValueError(f"{unused[0]} applies only to a model that is given by `model`")
    if (p.model or p.trace) and (unused := sorted(study.given & {"workloads", "fixed"})):
        raise ValueError(f"{unused[0]} chooses among the study's own workloads; leave it unset")
    if p.graph and study.device.type != "cuda":
        raise ValueError(f"graph needs a CUDA device, and the device is {study.device}")
    if p.model and not is_built_in(p.model):
        study.track("config", find_model_files(p.model).config_path)
    if p.hardware:
        try:
            find_device(p.hardware)
        except LookupError as error:
            raise ValueError(f"hardware: {error}") from None
    spec, _ = bench.present_spec(study.device, None)
    return p.dtype or str(spec.inference_dtype).removeprefix("torch.")
