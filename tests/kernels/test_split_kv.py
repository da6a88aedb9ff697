"""The split-KV kernels' plans, and what they compile to. Their results are tested in attention/."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, environment, python

from labkit.kernels.split_kv.plans import plan_for
from labkit.kernels.split_kv.tiles import Machine, Shape

H100 = Machine(132, True)


def llama(batch, keys, queries=1):
    return Shape(batch, queries, 64, 8, 128, keys, batch > 1, False)


@pytest.mark.parametrize(
    ("shape", "workers", "balanced"),
    [
        (llama(1, 131072), 16, False),
        (llama(4, 4096), 4, False),
        (llama(16, 1024), 1, False),
        (llama(1, 64), 1, False),
        (llama(1, 36 * 64), 12, False),  # 16 would not shorten the longest span of 3 blocks
        (llama(16, 131072), 16, True),
        (llama(16, 131072)._replace(ragged=False), 1, False),
        (llama(64, 4096, 512), 1, False),
        (llama(9, 131072)._replace(ragged=False), 16, True),
    ],
)
def test_the_heuristic_gives_each_sm_one_program(shape, workers, balanced):
    plan = plan_for(shape, H100, 0, None)
    assert (plan.pack, plan.workers, plan.balanced) == (8, workers, balanced)


def test_rows_of_unknown_length_keep_the_tile_that_reads_one_row_fastest():
    alone = plan_for(llama(1, 640), H100, 0, None).tile
    assert plan_for(llama(40, 640), H100, 0, None).tile[:4] == alone[:4]
    assert plan_for(llama(40, 640)._replace(ragged=False), H100, 0, None).tile.n < alone.n


shapes = st.builds(
    lambda batch, queries, group, kv_heads, *rest: Shape(
        batch, queries, group * kv_heads, kv_heads, *rest
    ),
    *(st.integers(1, most) for most in (65535, 600, 71, 40, 256)),
    st.integers(0, 2**29),
    st.booleans(),
    st.booleans(),
)


@given(shapes, st.integers(0, 128), st.sampled_from([None, True, False]), st.integers(1, 200))
def test_a_plan_keeps_what_was_asked_and_its_schedule_fits_32_bits(shape, splits, packed, sms):
    plan = plan_for(shape, Machine(sms, True), splits, packed)
    assert plan.pack == (1 if packed is False else shape.heads // shape.kv_heads)
    assert not splits or (plan.workers, plan.balanced) == (splits, False)
    assert not (plan.interleaved and (plan.balanced or shape.paged))
    blocks = shape.batch * -(-shape.keys // plan.tile.n)
    assert not plan.balanced or (plan.workers + 1) * blocks < 2**31


@given(shapes)
def test_one_splits_arithmetic_ignores_the_capacity(shape):
    tiles = {plan_for(shape._replace(keys=keys), H100, 1, None).tile[:3] for keys in (32, 2**20)}
    assert len(tiles) == 1


@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 99), (90, 227)])
def test_it_compiles_and_fits_the_smallest_card(capability, shared_kib):
    pytest.importorskip("triton")
    program = Path(__file__).with_name("compile_attention.py")
    done = python(program, capability, env={"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr[-3000:]
    facts = json.loads(done.stdout)
    assert len({kernel["name"] for kernel in facts["kernels"]}) == 3
    for kernel in facts["kernels"]:
        assert kernel["shared"] <= shared_kib * 1024
        assert kernel["wide_loads"] == (kernel["name"] == "attend_kernel")
        assert not kernel["serialised"]
        assert kernel["waits"] == (capability == 90)
        if capability == 90 and kernel["name"] != "combine_kernel":  # it may read the lengths
            assert not kernel["early"]
    # A wide tile declares its ballot once, marks it for a thread's 16 scores, and counts it once.
    ballots = {tuple(kernel["ballot"]) for kernel in facts["kernels"]}
    assert ballots == ({(0, 0, 0), (1, 16, 1)} if capability == 90 else {(0, 0, 0)})
    in_one_cache, in_all = facts["variants"]
    assert in_one_cache <= 2
    assert in_all <= 5


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    name = "compute-sanitizer"
    sanitizer = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
    if sanitizer is None:
        pytest.skip(f"{name} is not installed")
    program = ROOT / "tests" / "sanitized_attention.py"
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, program]
    exact_allocations = environment({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    done = subprocess.run(command, env=exact_allocations, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-2000:]
    assert "calls made" in done.stdout
