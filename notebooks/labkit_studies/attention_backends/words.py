"""What a reader is told of a run's variants and settings, alike in figures, tables and findings."""

from __future__ import annotations

import re
from collections.abc import Collection

import pandas as pd

from labkit.report import geomean, listed, series_label, shown_series, significant

from .results import MASKED, PHASES, UNCAPPED, Results

_NAMES = {
    "math": "SDPA math",
    "flash": "SDPA flash",
    "efficient": "SDPA efficient",
    "cudnn": "SDPA cuDNN",
    "flex": "FlexAttention",
    "sdpa": "stock SDPA",
    "sdpa_best": "best SDPA",
}
_SUFFIXES = {UNCAPPED: "without the softcap", MASKED: "with a mask"}


def name_of(results: Results, variant: str) -> str:
    """A variant in words, or as the style has renamed it."""
    return series_label(variant, {variant: in_words(results, variant)})


def in_words(results: Results, variant: str) -> str:
    """A name with a suffix follows the name that it extends."""
    stem = "sdpa_best" if variant == "sdpa_masked" else results.stem_of(variant)
    if variant in _NAMES or stem == variant:
        return _NAMES.get(variant, variant)
    suffix = MASKED if results.is_masked(variant) else UNCAPPED
    return f"{name_of(results, stem)} {_SUFFIXES[suffix]}"


def shown(results: Results, *suites: str) -> list[str]:
    """The variants of these suites that the style drops neither by name nor by their stem's."""
    names = results.variants(*suites)
    kept = shown_series(names, {name: in_words(results, name) for name in names})
    return [name for name in kept if shown_series([results.stem_of(name)])]


def wrong_at(results: Results, variant: str) -> str:
    """Such as `wrong at 3 of 7 points`, over the whole run, or nothing if it never was."""
    wrong, tried = results.wrong_points(variant)
    return f"wrong at {wrong} of {tried} point{'s' * (tried > 1)}" if wrong else ""


def flagged_name(results: Results, variant: str) -> str:
    """The name to put beside a speed or an error. It says so if the variant was ever wrong."""
    name, wrong = name_of(results, variant), wrong_at(results, variant)
    return f"{name} ({wrong})" if wrong else name


def peer_name(results: Results, peer: str) -> str:
    """For a sentence. Stock SDPA means little without the version of transformers."""
    name = name_of(results, peer)
    if peer == "sdpa":
        version = results.transformers_version or "(version not recorded)"
        return f"the {name} of transformers {version}"
    return f"the {name}" if peer in ("sdpa_best", "sdpa_masked") else name


def legend_name(results: Results, variant: str, *suites: str) -> str:
    """For a figure, where a contestant is shown with its error, or with how often it was wrong."""
    name = flagged_name(results, variant)
    error = results.worst_error(variant, *suites)
    is_right = not wrong_at(results, variant)
    if variant in results.contestants(*suites) and pd.notna(error) and is_right:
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


def setting(
    results: Results, suites: Collection[str], names: list[str], batch_size: int | None = None
) -> str:
    """The end of a caption: the errors, device and method of the variants `names` in `suites`."""
    batch = f" at batch {batch_size}" if batch_size else ""
    sentences = _errors(results, suites, names)
    sentences.append(f"{_subject(results, suites)}{batch} on {machine(results)}.")
    sentences += conditions(results, suites, names)
    if "labkit" in map(results.stem_of, names):
        sentences += caveats(results)
    return " ".join(sentences)


def model_setting(results: Results) -> list[str]:
    """The end of a table's caption about the whole model."""
    names = results.variants("whole_model")
    sentences = [best_sdpa(results)] if "sdpa_best" in names else []
    if "sdpa" in names:
        sentences += [f"The weaker peer is {peer_name(results, 'sdpa')}.", *copied_heads(results)]
    return [*sentences, setting(results, ["whole_model"], names)]


def copied_heads(results: Results) -> list[str]:
    """What must be said beside a ratio over the stock SDPA of an older transformers."""
    version = [int(part) for part in re.findall(r"\d+", results.transformers_version or "")]
    if version >= [5, 27]:
        return []
    return ["transformers 5.17 copies the KV heads at each step, and 5.27 no longer does."]


def best_sdpa(results: Results) -> str:
    """Define the whole model's strongest peer."""
    return (
        f"The {name_of(results, 'sdpa_best')} is the fastest fused backend that copies no KV "
        "heads. Without a mask it is right only for a full cache, so it shows SDPA at its fastest."
    )


def conditions(results: Results, suites: Collection[str], names: list[str]) -> list[str]:
    """Sentences on the padding, the clock and the caches, for the variants `names`."""
    sentences = []
    if results.parameters["padding"] and "whole_model" not in suites:
        sentences.append(f"Every other row is {results.parameters['padding']:.0%} padding.")
    times = results.run.rows("tpot" if "whole_model" in suites else "latency", suite=list(suites))
    if len(times):
        clock = "device" if times["clock"].iloc[0] == "device" else "wall-clock"
        caches = "a cold L2" if times["cache"].iloc[0] == "cold" else "warm caches"
        sentences.append(f"Times are {clock} medians, with {caches}.")
        ungraphed = times["variant"][times["note"].str.contains("in no CUDA graph")]
        if eager := [name_of(results, name) for name in names if name in set(ungraphed)]:
            sentences.append(f"Some times of {listed(eager)} are not from a CUDA graph.")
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
    model = results.model_name
    if "whole_model" in suites:
        return f"The whole of {model} (random weights) ran"
    if results.is_bare:
        return f"Plain causal attention at the sizes of {model} ran"
    return f"One attention layer of {model} ({own['source'].iloc[0].replace('_', ' ')}) ran"


def machine(results: Results) -> str:
    return f"{results.run.record['device']} in {results.parameters['dtype']}"


def origin(results: Results) -> str:
    """Which layer was timed, and why from that source. `needed` has no other note."""
    return results.run.rows("flops", suite=PHASES, variant="needed")["note"].iloc[0]


def _errors(results: Results, suites: Collection[str], names: list[str]) -> list[str]:
    """A sentence on the contestants' errors, and one on each variant that was ever wrong."""
    worst: dict[str, float] = {}  # a contestant with a mask counts as itself
    for name in results.contestants(*suites):
        error, stem = results.worst_error(name, *suites), results.stem_of(name)
        if name in names and pd.notna(error) and not wrong_at(results, name):
            worst[stem] = max(error, worst.get(stem, 0))
    parts = [f"{error:.2g} for {name_of(results, name)}" for name, error in worst.items()]
    what = "of the logits" if "whole_model" in suites else "against float32"
    sentences = [f"The largest relative error {what} is {listed(parts)}."] if parts else []
    for name in names:
        if results.stem_of(name) == name or results.stem_of(name) not in names:
            sentences += wrongness(results, name)
    return sentences


def wrongness(results: Results, variant: str) -> list[str]:
    """A sentence, if it was ever wrong."""
    if not (wrong := wrong_at(results, variant)):
        return []
    error = results.worst_error(variant, *PHASES, "whole_model")
    by = f", with errors up to {error:.2g}" if pd.notna(error) else ""
    return [f"{name_of(results, variant)} is {wrong}{by}."]
