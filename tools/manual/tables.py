"""The result tables that the manual computes from the rows of the recorded runs."""

from __future__ import annotations

from statistics import geometric_mean

import pandas as pd

from labkit.report import significant
from labkit.results import Run, read_run
from labkit_studies.split_kv.reading import tuned_on

from . import LATER, RECORDED, markdown_table

MIB = 2**20
LAYOUT = ["heads", "kv_heads", "head_dim"]
SHAPE = [*LAYOUT, "context", "batch_size"]


def tiering_speedups() -> str:
    run = read_run(RECORDED / "hrm_tiering")
    shape = ["batch_size", "seq_len"]
    peer_us = run.values("latency", shape, suite="latency", variant="compiled")
    tiered_us = run.values("latency", shape, suite="latency", variant="tiered")
    speedups = peer_us / tiered_us
    rows = []
    for point, speedup in speedups.items():
        times = f"{peer_us[point]:.0f}", f"{tiered_us[point]:.0f}"
        rows.append(["{}×{}".format(*point), *times, f"{speedup:.2f}"])
    for length, group in speedups.groupby("seq_len"):
        rows.append([f"Mean at length {length}", "", "", f"{geometric_mean(group):.2f}"])
    header = ["Batch × length", "`compiled` (µs)", "`tiered` (µs)", "Speed-up"]
    return markdown_table(header, rows, text_columns=1)


def split_efficiencies() -> str:
    run = read_run(RECORDED / "split_kv")
    rows = []
    for rule in ("labkit", "fa3_heuristic", "fa2_heuristic", "one_split"):
        others = run.rows("efficiency", suite="held_out", variant=rule)
        held_out = others[~tuned_on(others)]
        tuned = run.rows("efficiency", suite="splits", variant=rule)
        cells = [f"`{rule}`"]
        for points in (held_out, tuned):
            efficiency = points["value"].clip(upper=1)
            cells += [f"{efficiency.mean():.1%}", f"{efficiency.min():.1%}"]
        rows.append(cells)
    header = ["Rule", "Not tuned on: mean", "Worst", "Llama-3.1-70B, tuned on: mean", "Worst"]
    return markdown_table(header, rows, text_columns=1)


def split_shapes() -> str:
    run = read_run(RECORDED / "split_kv")
    kernels = ["labkit", "sdpa_flash", "sdpa_cudnn", "fa3", "flashinfer"]
    times = {name: run.values("latency", SHAPE, suite="peers", variant=name) for name in kernels}
    rows = []
    for point, time_us in pd.DataFrame(times).iterrows():
        heads, kv_heads, head_dim, context, batch_size = point
        speedup = time_us.drop("labkit").min() / time_us["labkit"]
        shape = f"{heads}/{kv_heads} × {head_dim}", f"{context} × {batch_size}"
        rows.append([*shape, *(f"{time:.1f}" for time in time_us), f"{speedup:.2f}"])
    header = ["Head layout", "Context × batch", "labkit", "SDPA flash", "SDPA cuDNN"]
    header += ["FlashAttention-3", "FlashInfer", "Speed-up"]
    return markdown_table(header, rows, text_columns=2)


def split_ratios(which: str) -> str:
    """labkit's speed-ups in the `races`, or on the grid with `one` query token or `several`."""
    run = read_run(RECORDED / "split_kv")

    def on_shapes(metric: str, variant: str) -> pd.Series:
        return run.values(metric, SHAPE, suite="peers", variant=variant)

    def on_grid(metric: str) -> pd.Series:
        lengths = [1] if which == "one" else [4, 8, 16]
        point = [*SHAPE, "query_len"]
        return run.values(metric, point, suite="grid", variant="labkit", query_len=lengths)

    def in_race(metric: str, suite: str, **equal: int) -> pd.Series:
        return run.values(metric, SHAPE, suite=suite, variant="labkit", **equal)

    if which == "races":
        first_column = "labkit's speed-up"
        ratios = {
            "Drawn shapes, over the best peer": in_race("speedup", "unseen"),
            "The same, after an ordinary kernel": in_race("speedup_spaced", "unseen"),
            "fp8, over the best peer": in_race("speedup", "fp8"),
            "fp8, over FlashAttention-3": in_race("speedup_over_fa3", "fp8"),
        }
        for heads in (16, 128):
            over_fa3 = in_race("speedup_over_fa3", "latent", heads=heads)
            ratios[f"Latent with {heads} heads, over FlashAttention-3"] = over_fa3
    elif which == "one":
        first_column = "labkit over the best peer"
        ratios = {
            "On the grid": on_grid("speedup"),
            "On the twelve shapes": on_shapes("speedup", "labkit"),
            "The twelve, when labkit also reads lengths and row indices on the device": on_shapes(
                "speedup", "labkit_lengths"
            ),
            "The same, in rows with room for 131,072 tokens": on_shapes("speedup", "labkit_roomy"),
            "The twelve, with an ordinary kernel timed before every call": on_shapes(
                "speedup_spaced", "labkit"
            ),
        }
    else:
        first_column = "labkit, on the grid with 4 to 16 query tokens, over"
        ratios = {
            "The best peer": on_grid("speedup"),
            "FlashAttention-3": on_grid("speedup_over_fa3"),
            "FlashInfer": on_grid("speedup_over_flashinfer"),
            "SDPA flash, without its mask": on_grid("speedup_over_flash_unmasked"),
            "SDPA cuDNN, without its mask": on_grid("speedup_over_cudnn_unmasked"),
            "SDPA cuDNN, with its mask": on_grid("speedup_over_sdpa_cudnn"),
            "SDPA flash, with its mask": on_grid("speedup_over_sdpa_flash"),
        }
    rows = [
        (name, f"{geometric_mean(ratio):.2f}×", f"{significant(ratio.min())}×")
        for name, ratio in ratios.items()
    ]
    return markdown_table([first_column, "Geometric mean", "Least"], rows, text_columns=1)


def backend_ratios() -> str:
    run, later = (read_run(folder / "attention_backends") for folder in (RECORDED, LATER))

    def ratios(source: Run, metric: str) -> pd.Series:
        return source.values(metric, ["context", "batch_size"], suite="whole_model")

    def stock(source: Run) -> str:
        return f"`sdpa` of transformers {source.record['versions']['transformers']}"

    over_stock = ratios(run, "speedup_over_sdpa")
    over_later = ratios(later, "speedup_over_sdpa")
    peers = {
        "`sdpa_best`": ratios(run, "speedup"),
        "`sdpa_masked`, where both get a padding mask": ratios(run, "speedup_masked"),
        stock(run): over_stock,
        "The same, at the points of the next row": over_stock[over_later.index],
        stock(later): over_later,
    }
    rows = []
    for peer, ratio in peers.items():
        shown = geometric_mean(ratio), ratio.min(), ratio[32768, 1], ratio[32768, 8]
        rows.append([peer, str(len(ratio)), *(f"{value:.3f}×" for value in shown)])
    header = ["labkit over", "Points", "Geometric mean", "Least"]
    header += ["At 32,768, batch 1", "At 32,768, batch 8"]
    return markdown_table(header, rows, text_columns=1)


def cost_errors(card: str) -> str:
    run = read_run(RECORDED.parent / card / "cost_model")
    point = ["model", "batch_size", "context", "rank", "active_share", "kv_bytes", "weights"]
    held_out = run.results.query("suite == 'held_out'")
    values = held_out.pivot(index=point, columns=["metric", "variant"], values="value")
    no_lever = "rank == 0 and active_share == 1 and kv_bytes == 2 and weights == 'float'"
    tuned = run.record["parameters"]["tuned_models"]
    subsets = {
        "Models not tuned on": values.query(f"model not in {tuned}"),
        "All models": values,
        "Those with no lever": values.query(no_lever),
    }
    variants = {"predicted": "Calibrated", "carried": "Carried from the H100"}
    variants = {name: title for name, title in variants.items() if name in values["tpot"]}
    rows = []
    for metric, title in (("tpot", "Time per output token"), ("ttft", "Time to first token")):
        for name, subset in subsets.items():
            errors = _absolute_errors(subset[metric], truth="measured")
            ours = [f"{errors[x].mean():.1%} ({errors[x].max():.1%})" for x in variants]
            baselines = [f"{errors[x].mean():.0%}" for x in ("uncalibrated", "roofline")]
            rows.append([title, name, str(len(errors)), *ours, *baselines])
    header = ["Mean error (worst) of", "On", "Points", *variants.values()]
    return markdown_table([*header, "Uncalibrated", "Roofline"], rows, text_columns=2)


def _absolute_errors(values: pd.DataFrame, truth: str) -> pd.DataFrame:
    known = values.dropna(subset=truth)
    return (known.div(known[truth], axis="index") - 1).abs()


def lever_configurations() -> str:
    run = read_run(RECORDED / "speed_levers")
    with_levers = ["base", "hf", "sd", "hf+sd", "hf+sd+t80", "hf+sd+t80+avg", "cmp", "full"]
    base_us = run.value("latency", variant="base")
    rows = []
    for name in [*with_levers, "tuned", "implicit", "implicit_tuned", "backprop"]:
        time_us = run.value("latency", variant=name)
        cosines = run.rows("cosine", variant=name)["value"]
        memory_mib = run.rows("gradient_memory", variant=name)["value"].max() / MIB
        speed = significant(time_us / 1e3), f"{significant(base_us / time_us)}×"
        accuracy = f"{cosines.min():.5f}", f"{cosines.max():.5f}"
        rows.append([f"`{name}`", *speed, *accuracy, f"{memory_mib:.0f}"])
    header = ["Configuration", "Step (ms)", "Speed over `base`", "Worst cosine", "Best cosine"]
    return markdown_table([*header, "Gradient's memory (MiB)"], rows, text_columns=1)
