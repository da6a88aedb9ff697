"""Each study's result in a few sentences, filled in from its recorded `numbers.json`.

A headline names its strongest peer first, and says which shapes were tuned on.
"""

from __future__ import annotations

import json
from pathlib import Path

from . import LATER, RECORDED, markdown_table, wrapped

TITLES = {
    "decode_floor": "Decode floor",
    "hrm_tiering": "HRM tiering",
    "hrm_sudoku": "HRM on Sudoku",
    "split_kv": "Split-KV attention",
    "attention_backends": "Attention backends",
    "memory_hierarchy": "Memory hierarchy",
    "roofline": "Roofline",
    "profile": "Profiles",
    "cost_model": "Cost model",
    "speed_levers": "Speed levers",
}
HEADLINES = {
    "decode_floor": """
        Over {points} points, a step of `Decoder` is {speedup}× as fast as a tuned `torch.compile`
        ({least_speedup}× to {best_speedup}×), and reaches {least_floor_percent}% to
        {most_floor_percent}% of the speed that memory allows. {ladder_model} takes {labkit_us} µs
        a token, for a floor of {floor_us}. The kernels were tuned on Llama-3.2-1B and Llama-3.1-8B.
        On {untuned_models}, which they were not tuned on, the lead is {untuned_least_speedup}× to
        {untuned_best_speedup}×.
    """,
    "hrm_tiering": """
        On the papers' {paper_shapes} shapes, most of which it was tuned on, `TieredHRM` is
        {paper_speedup}× as fast as `torch.compile` in a CUDA graph, and {paper_least_speedup}× at
        worst. It is {paper_speedup_hrm}× for HRM, {paper_speedup_trm}× for TRM, and
        {paper_speedup_trm_mlp}× for TRM-MLP, whose length suits the peer badly. On {unseen_shapes}
        shapes that it was not tuned on, all with small batches, it is {unseen_least_speedup}× to
        {unseen_best_speedup}×. The gain comes from fusing kernels and overlapping their launches.
        The memory tiers add nothing.
    """,
    "hrm_sudoku": """
        On the Sudoku Exchange bank's easy to diabolical puzzles, halting early on labkit's kernels
        gets through {early_exit_per_second} a second. That is {speedup_over_halting}× as many as
        the compiled baseline that also halts, and {speedup}× as many as that baseline at 16 steps.
        Of 500 of the hardest public puzzles, the shipped model solves {solved_hardest_percent}% in
        16 steps, and {by_solve_hardest_percent}% in `solve`'s 256. It was trained on others of
        that list. Of `top1465`, a list that it never saw, it solves {by_solve_top1465_percent}%.
    """,
    "split_kv": """
        On twelve shapes drawn after tuning, `flash_attn_with_kvcache` is {unseen_speedup}× as fast
        as the best of cuDNN, SDPA flash, FlashAttention-3 and FlashInfer at each, and
        {least_unseen_speedup}× at worst. With an ordinary kernel between the calls, it is
        {unseen_speedup_spaced}×. On shapes that it was tuned on, it is
        {fp8_speedup_over_fa3}× as fast as FlashAttention-3 with an fp8 cache, and
        {latent_16_heads_speedup_over_fa3}× with a latent cache and 16 heads. With 128 heads and a
        large batch, it is only {least_latent_128_heads_speedup_over_fa3}× as fast.
        FlashAttention-3 is a third party's build.
    """,
    "attention_backends": """
        Use cuDNN for prefill and labkit for decode. In a whole Llama-3.2-1B, whose head layout
        labkit was tuned on, a decode step is level with the best that SDPA can do
        ({speedup_over_sdpa_best}×), and {speedup_over_sdpa_masked}× as fast with a padding mask.
        It is {speedup_over_sdpa}× as fast as the `sdpa` of transformers {transformers_version},
        which copies the KV heads at each step, and {later_speedup_over_sdpa}× as fast as that of
        {later_transformers_version}, which does not. That last mean is over every second context.
    """,
    "memory_hierarchy": """
        Timing alone finds four levels. A load takes {L1 ns} ns from L1, {L2, step 1 ns} and
        {L2, step 2 ns} ns from the two steps of L2, and {DRAM ns} ns from DRAM.
    """,
    "roofline": """
        Probes reach {probed_tflops} of the rated {rated_tflops} TFLOP/s in a short burst, and
        {probed_gb_per_second} of the rated {rated_gb_per_second} GB/s. So the ridge is at
        {probed_ridge} FLOPs a byte, where the data sheet puts it at {rated_ridge}.
    """,
    "profile": """
        In transformers' Llama-3.2-1B, the first finding is to fuse the RMSNorms. It predicts a
        saving of {prefill_predicted_saving_ms} ms of a {prefill_ms} ms prefill, and applying it
        saves {prefill_measured_saving_ms} ms. Over {fixed_workloads} workloads, the first finding
        saves {least_saving_ratio} to {most_saving_ratio} times what it predicted. In all seven
        workloads, {least_attributed_percent}% of the GPU's time lands on a module, in a CUDA graph
        too.
    """,
    "cost_model": """
        On five models held out from both calibration and tuning, the mean error for labkit's
        decoder is {untuned_tpot_error_percent}% in time per output token and
        {untuned_ttft_error_percent}% in time to first token. Uncalibrated, it is
        {untuned_tpot_uncalibrated_error_percent}% and {untuned_ttft_uncalibrated_error_percent}%.
        On an H200, the H100's calibration alone is off by {h200_tpot_carried_error_percent}% and
        {h200_ttft_carried_error_percent}%, over those models and two that were tuned on.
    """,
    "speed_levers": """
        Implicit differentiation beats equilibrium propagation on time. A tuned step of each is
        {implicit_tuned_speedup}× and {tuned_speedup}× as fast as the eager equilibrium step. On
        the worst of {cosine_batches} batches, their gradients' cosines are
        {implicit_tuned_worst_cosine} and {tuned_worst_cosine}, and the eager step's is
        {base_worst_cosine}. All five levers together give {full_speedup}×.
    """,
}


def headline(study: str) -> str:
    """For the study's own page."""
    return wrapped(f"**In short.** {_sentences(study)}")


def headline_table() -> str:
    """For the README."""
    rows = [
        (f"[{title}](docs/studies/{study}.md)", _sentences(study))
        for study, title in TITLES.items()
    ]
    return markdown_table(["Study", "Result"], rows, text_columns=2)


def _sentences(study: str) -> str:
    numbers = _numbers(RECORDED / study)
    for prefix, folder in (("later", LATER), ("h200", RECORDED.with_name("h200"))):
        if (folder / study).is_dir():
            numbers |= {f"{prefix}_{name}": x for name, x in _numbers(folder / study).items()}
    for name, text in numbers.items():
        if text.isdigit():
            numbers[name] = f"{int(text):,}"
    template = " ".join(HEADLINES[study].split())
    return template.format_map(numbers)


def _numbers(run: Path) -> dict[str, str]:
    return json.loads((run / "numbers.json").read_text(encoding="utf-8"))
