"""The findings of the attention backends study, as sentences and as numbers for a paper."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from labkit.report import geomean, listed, significant, span_of, tally

from . import leaders, words
from .results import MODEL_VARIANTS, PHASES, ModelRatio, Results
from .words import flagged_name, mean_speed, name_of, peer_name


def paragraphs(results: Results) -> Iterator[str]:
    """The answer, the contestants, the whole model and the prefill; then the details."""
    ours = [ratio for ratio in results.model_ratios if ratio.variant in MODEL_VARIANTS]
    contestants = results.contestants(*PHASES, "whole_model")
    whole_model = _whole_model(results, ours)
    has_layer = bool(results.layer_batch_sizes)
    groups = [
        _answer(results) if has_layer else whole_model,
        *(_contestant(results, name) for name in contestants if results.stem_of(name) == name),
        whole_model if has_layer else iter(()),
        _choices(results),
        *(_phase(results, x, size) for x in PHASES for size in results.batch_sizes(x)),
        _longest_steps(results, ours),
        _step_memory(results),
        _scope(results),
    ]
    texts = [text for sentences in groups if (text := " ".join(sentences))]
    yield from texts or ["This run timed no backend, so it recommends none."]


def numbers(results: Results) -> dict[str, Any]:
    """The headline numbers, by the name of their macro. A contestant's begin with its name."""
    found: dict[str, Any] = {}
    for variant, peer, rows in results.model_ratios:
        owner = "" if variant in MODEL_VARIANTS else f"{variant}_"
        found[f"{owner}speedup_over_{peer}"] = f"{geomean(rows['value']):.3f}"
        found[f"{owner}least_speedup_over_{peer}"] = f"{rows['value'].min():.3f}"
    found["transformers_version"] = results.transformers_version  # to cite beside a ratio over sdpa
    if len(ratios := _speedups(results, "decode", "labkit")):
        found["decode_attention_speedup"] = geomean(ratios["value"])
    for phase in PHASES:
        for name in results.contestants(phase):
            for metric in ("attention_speedup", "attention_speedup_over_labkit"):
                if len(ratios := _speedups(results, phase, name, metric)):
                    found[f"{name}_{phase}_{metric}"] = geomean(ratios["value"])
            found[f"{name}_{phase}_error"] = results.worst_error(name, phase)
    for name in results.contestants("whole_model"):
        found[f"{name}_logit_error"] = results.worst_error(name, "whole_model")
    for name in results.contestants(*PHASES, "whole_model"):
        if results.stem_of(name) == name:
            wrong, tried = results.wrong_points(name)
            found |= {f"{name}_points_wrong": wrong, f"{name}_points_tried": tried}
    return found


def _speedups(
    results: Results, phase: str, variant: str, metric: str = "attention_speedup"
) -> pd.DataFrame:
    return results.run.rows(metric, suite=phase, variant=variant)


def _answer(results: Results) -> Iterator[str]:
    """What to use in each phase, and how labkit stands against its strongest peer."""
    phases_of: dict[str, list[str]] = {}
    for phase in filter(results.batch_sizes, PHASES):
        best = leaders.recommended(results, phase)
        phases_of.setdefault(name_of(results, best) if best else "no backend", []).append(phase)
    advice = [f"{name} for {listed(phases)}" for name, phases in phases_of.items()]
    among = leaders.among(results, *PHASES)
    yield f"For {results.model_name} on {words.machine(results)}, use {listed(advice)}{among}."
    if len(_speedups(results, "decode", "labkit")):
        yield from _against_the_best(results, "decode", "labkit")
        yield from words.caveats(results)
    if results.is_bare:
        yield (
            "The model's own layer did not run. Any bias, sink, softcap or window of it is left "
            "out, so this may be a different computation, which not every backend can do for it."
        )


def _against_the_best(results: Results, phase: str, variant: str) -> Iterator[str]:
    """A variant's attention over that of each point's best other built-in backend, by name."""
    ratios = _speedups(results, phase, variant)
    if ratios.empty:
        return
    peers = ratios["note"].str.extract(r"^over ([^;]+)")[0].value_counts()
    peer = "the best other backend"
    if variant not in results.all_backends:
        peer = "the best built-in backend"
    elif results.contestants(phase):
        peer = "the best other built-in backend"
    if len(peers) == 1:
        peer += f", {name_of(results, peers.index[0])}"
    elif len(peers):
        peer += f" at each point, most often {name_of(results, peers.index[0])}"
    name = flagged_name(results, variant)
    yield f"In {phase} attention alone, {name} is {mean_speed(ratios, peer)}."
    yield f"It is {tally(ratios)}."


def _choices(results: Results) -> Iterator[str]:
    """Why each phase's backend is recommended. labkit's decode is in the answer already."""
    for phase in PHASES:
        if best := leaders.recommended(results, phase):
            if (phase, best) != ("decode", "labkit"):
                yield from _against_the_best(results, phase, best)
            yield leaders.standing(results, phase, best)


def _contestant(results: Results, variant: str) -> Iterator[str]:
    """All that the run says of one contestant, with its errors."""
    yield from words.wrongness(results, variant)
    for phase in reversed(PHASES):
        if variant in results.contestants(phase):
            yield from _contestant_in_layer(results, phase, variant)
    if variant in results.contestants("whole_model"):
        yield from _contestant_in_model(results, variant)
    if words.wrong_at(results, variant):
        yield "Its speeds leave out the points at which it is wrong."


def _contestant_in_model(results: Results, variant: str) -> Iterator[str]:
    ratios = [x for x in results.model_ratios if results.stem_of(x.variant) == variant]
    yield from _model_speeds(results, ratios)
    if not ratios:
        yield _without_a_ratio(results, "whole_model", "tpot", variant)
    step = results.run.rows("step_memory", suite="whole_model", variant=variant)["value"]
    if len(step):
        yield f"A step takes {span_of(step, 2**-20)} MiB beyond the weights and the cache."
    if pd.notna(error := results.worst_error(variant, "whole_model")):
        yield f"Its relative error in the whole model is at most {error:.2g}."


def _contestant_in_layer(results: Results, phase: str, variant: str) -> Iterator[str]:
    if len(_speedups(results, phase, variant)):
        yield from _against_the_best(results, phase, variant)
    else:
        yield _without_a_ratio(results, phase, "latency", variant)
    over_labkit = _speedups(results, phase, variant, "attention_speedup_over_labkit")
    if len(over_labkit):
        yield f"It is {mean_speed(over_labkit, name_of(results, 'labkit'))}."
    if pd.notna(error := results.worst_error(variant, phase)):
        yield f"Its relative error against float32 is at most {error:.2g} there."


def _without_a_ratio(results: Results, suite: str, metric: str, variant: str) -> str:
    """For a variant that had no peer, or that has only its times."""
    times = results.run.rows(metric, suite=suite, variant=variant)["value"]
    name = flagged_name(results, variant)
    work = "a decode step of the whole model" if suite == "whole_model" else f"the layer's {suite}"
    if times.empty:
        return f"{name} was not timed in {work}, for the reasons under Not measured."
    return f"With {name}, {work} takes {span_of(times)} µs."


def _model_speeds(results: Results, ratios: list[ModelRatio]) -> Iterator[str]:
    for index, ratio in enumerate(ratios):
        opening = "" if index else "In a decode step of the whole model, "
        name = name_of(results, ratio.variant) if index else flagged_name(results, ratio.variant)
        speed = mean_speed(ratio.rows, peer_name(results, ratio.peer), decimals=3)
        yield f"{opening}{name} is {speed}."
        yield f"It is {tally(ratio.rows)}."
        if ratio.peer == "sdpa":
            yield from words.copied_heads(results)


def _whole_model(results: Results, ratios: list[ModelRatio]) -> Iterator[str]:
    yield from _model_speeds(results, ratios)
    if ratios and not len(_speedups(results, "decode", "labkit")):  # or the answer has said it
        yield f"The model is {results.model_name}, on {words.machine(results)}."
        yield from words.caveats(results)


def _phase(results: Results, phase: str, batch_size: int) -> Iterator[str]:
    if not (longest := leaders.fastest_at_longest(results, phase, batch_size)):
        return
    winner, context = longest
    verdicts = leaders.leaders(results, phase, batch_size)
    yield f"In {phase} attention at batch {batch_size}{leaders.among(results, phase)}, {verdicts}."
    yield from leaders.crossover(results, phase, batch_size, winner)
    share = leaders.attention_share(results, phase, batch_size, winner)
    if not results.is_bare and (where := leaders.where_it_passes_one(2 * share)):
        yield f"Attention passes half of the layer's time {where}."
    if results.roofs:
        point = results.roofline_point(phase, batch_size, winner, context)
        nearness = leaders.nearness_to_roof(results, phase, batch_size, winner, context)
        yield f"At {context:,} tokens, {nearness}, at {significant(point.intensity)} FLOPs a byte."


def _longest_steps(results: Results, ratios: list[ModelRatio]) -> Iterator[str]:
    said = None
    for variant, peer, rows in ratios:
        longest = rows["context"].max()
        at_longest = rows[rows["context"] == longest].itertuples()
        speeds = listed(f"{row.value:.3f}× at batch {row.batch_size:.0f}" for row in at_longest)
        opening = (
            "That" if longest == said else f"At {longest:,.0f} tokens, the whole-model speedup"
        )
        said = longest
        pair = f"{name_of(results, variant)} over {peer_name(results, peer)}"
        yield f"{opening} of {pair} is {speeds}."
        if peer == "sdpa":
            yield from words.copied_heads(results)


def _step_memory(results: Results) -> Iterator[str]:
    step_mib = results.by_point("whole_model", "step_memory") / 2**20
    if "labkit" not in step_mib:
        return
    labkit = name_of(results, "labkit")
    peers = [peer for peer in ("sdpa_best", "sdpa") if peer in step_mib]
    sizes = [f"{span_of(step_mib[x])} MiB with {peer_name(results, x)}" for x in ["labkit", *peers]]
    yield f"Beyond the weights and the cache, a step of the whole model takes {listed(sizes)}."
    for peer in peers:
        higher = (step_mib["labkit"] > step_mib[peer]).sum()
        more = f"more with {labkit} than with the {name_of(results, peer)}"
        if higher:
            yield f"It takes {more} at {higher} of the {len(step_mib)} points."
        else:
            yield f"It never takes {more}."


def _scope(results: Results) -> Iterator[str]:
    """What was timed, and what was not."""
    if results.layer_batch_sizes:
        yield f"The layer that was timed is from {words.origin(results)}."
        yield from words.conditions(results, PHASES, results.variants(*PHASES))
    if set(results.uncapped) & set(results.variants(*PHASES)):
        yield "A backend without the softcap does a different computation, and is not recommended."
    left_out = [x for x in results.all_backends if x not in results.parameters["backends"]]
    if left_out and results.layer_batch_sizes:
        yield f"This run did not try {listed(name_of(results, x) for x in left_out)}."
    if results.model_batch_sizes:
        yield f"The whole of {results.model_name} was timed with random weights."
        yield from words.conditions(results, ["whole_model"], results.variants("whole_model"))
    if "sdpa_best" in results.variants("whole_model"):
        yield words.best_sdpa(results)
