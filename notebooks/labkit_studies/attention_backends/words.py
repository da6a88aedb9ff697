"""What a reader is told of a run's variants and settings, alike in figures, tables and findings."""

from __future__ import annotations

from collections.abc import Collection

import pandas as pd

from labkit.report import geomean, listed, series_label, significant

from .results import MASKED, PHASES, UNCAPPED, Results

_NAMES = {
    "math": "SDPA math",
    "flash": "SDPA flash",
    "efficient": "SDPA efficient",
    "cudnn": "SDPA cuDNN",
    "flex": "FlexAttention",
    "sdpa": "stock SDPA",
    "sdpa_best": "best SDPA",
    "sdpa_masked": "best SDPA with a mask",
}
_SUFFIXES = {UNCAPPED: "without the softcap", MASKED: "with a mask"}


def name_of(results: Results, variant: str) -> str:
    """A variant in words, or as the style has renamed it."""
    return series_label(variant, {variant: in_words(results, variant)})


def in_words(results: Results, variant: str) -> str:
    """A name with a suffix follows the name that it extends."""
    stem = results.stem_of(variant)
    if variant in _NAMES or stem == variant:
        return _NAMES.get(variant, variant)
    return f"{name_of(results, stem)} {_SUFFIXES[variant.removeprefix(stem)]}"


def peer_name(results: Results, peer: str) -> str:
    """For a sentence. Stock SDPA means little without the version of transformers."""
    name = name_of(results, peer)
    if peer == "sdpa":
        version = results.transformers_version or "(version not recorded)"
        return f"the {name} of transformers {version}"
    return f"the {name}" if peer in ("sdpa_best", "sdpa_masked") else name


def legend_name(results: Results, variant: str, *suites: str) -> str:
    """For a figure, where a contestant is shown with its error."""
    name = name_of(results, variant)
    error = results.worst_error(variant, *suites)
    if variant in results.contestants(*suites) and pd.notna(error):
        name += f" (error {error:.2g})"
    return f" {name}" if name.startswith("_") else name  # matplotlib would leave it out


def mean_speed(ratios: pd.DataFrame, peer: str, decimals: int = 2) -> str:
    """Such as `1.19× as fast as SDPA (geometric mean of 18 points, 0.999 to 1.64×)`."""
    values = ratios["value"]
    mean, least, most = (
        significant(x, decimals + 1 if x >= 1 else 3)
        for x in (geomean(values), values.min(), values.max())
    )
    speed = f"{mean}× as fast as {peer}"
    if len(values) == 1:
        return speed
    return f"{speed} (geometric mean of {len(values)} points, {least} to {most}×)"


def setting(results: Results, suites: Collection[str], batch_size: int | None = None) -> str:
    """Sentences on what `suites` measured, on which device, and how."""
    batch = f", at batch {batch_size}" if batch_size else ""
    sentences = [f"Measured on {machine(results)}{batch}, for {_subject(results, suites)}."]
    sentences += conditions(results, suites)
    if "labkit" in results.variants(*suites):
        sentences += caveats(results)
    return " ".join(sentences)


def model_setting(results: Results) -> list[str]:
    """The end of a caption about the whole model."""
    sentences = contestant_errors(results, "whole_model")
    if "sdpa_best" in results.variants("whole_model"):
        sentences.append(best_sdpa(results))
    if "sdpa" in results.variants("whole_model"):
        sentences.append(f"The weaker peer is {peer_name(results, 'sdpa')}.")
    return [*sentences, setting(results, ["whole_model"])]


def best_sdpa(results: Results) -> str:
    """Define the whole model's strongest peer."""
    return (
        f"The {name_of(results, 'sdpa_best')} is the fastest fused backend that copies no KV "
        "heads. Without a mask it is right only for a full cache, so it shows SDPA at its fastest."
    )


def conditions(results: Results, suites: Collection[str]) -> list[str]:
    """Sentences on the padding, the clock and the caches."""
    sentences = []
    if results.parameters["padding"] and "whole_model" not in suites:
        sentences.append(f"Every other row is {results.parameters['padding']:.0%} padding.")
    times = results.run.rows("tpot" if "whole_model" in suites else "latency", suite=list(suites))
    if len(times):
        clock = "device" if times["clock"].iloc[0] == "device" else "wall-clock"
        caches = "a cold L2" if times["cache"].iloc[0] == "cold" else "warm caches"
        whose = "whole model's" if "whole_model" in suites else "layer's"
        sentences.append(f"The {whose} times are median {clock} times, with {caches}.")
        for name in times["variant"][times["note"].str.contains("in no CUDA graph")].unique():
            sentences.append(f"Some times of {name_of(results, name)} are not from a CUDA graph.")
    return sentences


def caveats(results: Results) -> list[str]:
    """What must be said wherever labkit's time is given."""
    labkit = name_of(results, "labkit")
    if not results.on_cuda:
        return [f"Off CUDA, {labkit} is its torch path, and not its kernel."]
    return [f"The kernel of {labkit} was tuned on this head layout."] if results.is_tuned_on else []


def _subject(results: Results, suites: Collection[str]) -> str:
    """The model or its layer, and which weights it had."""
    rows = results.run.results
    own = rows[rows["suite"].isin(suites)]
    model = model_name(results)
    if "whole_model" in suites:
        return f"the whole of {model} with random weights"
    if results.is_bare:
        return f"plain causal attention at the sizes of {model}"
    return f"one attention layer of {model} with {own['source'].iloc[0].replace('_', ' ')}"


def machine(results: Results) -> str:
    return f"{results.run.record['device']} in {results.parameters['dtype']}"


def model_name(results: Results) -> str:
    """Without the folder or the owner that the parameter may have."""
    return results.parameters["model"].rstrip("/").rpartition("/")[2]


def origin(results: Results) -> str:
    """Which layer was timed, and why from that source. `needed` has no other note."""
    return results.run.rows("flops", suite=PHASES, variant="needed")["note"].iloc[0]


def contestant_errors(results: Results, *suites: str) -> list[str]:
    """A sentence for a caption, if a contestant ran in these suites."""
    errors = {name: results.worst_error(name, *suites) for name in results.contestants(*suites)}
    parts = [f"{x:.2g} for {name_of(results, name)}" for name, x in errors.items() if pd.notna(x)]
    what = "of the logits" if "whole_model" in suites else "against float32"
    return [f"The largest relative error {what} is {listed(parts)}."] if parts else []
