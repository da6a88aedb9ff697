import json
from pathlib import Path

import pytest
from support import python

pytest.importorskip("triton")


def compiled(capability, batch_size, length, kind="hrm"):
    program = Path(__file__).with_name("compile_step.py")
    done = python(program, capability, batch_size, length, kind, env={"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(("batch_size", "length"), [(1, 63), (32, 81), (1, 900)])
def test_on_hopper_every_weight_read_carries_its_tiers_policy(batch_size, length):
    first, *rest = kernels = compiled(90, batch_size, length)
    reading = [k["policies"] for k in kernels if k["name"] in ("linear_kernel", "head_kernel")]
    assert reading == [["evict_last"]] * 4 + [["evict_first"]] * 4
    assert not first["waits"]
    assert all(kernel["waits"] and not kernel["stores_before_waiting"] for kernel in rest)
    assert max(kernel["shared"] for kernel in kernels) <= 227 * 1024


def test_the_kernel_that_holds_a_trms_weights_fits_an_sm():
    (kernel,) = (k for k in compiled(90, 1, 81, "on_chip") if k["name"] == "on_chip_kernel")
    assert (32 + 64) * 1024 < kernel["shared"] <= 227 * 1024  # over its share of two matrices


@pytest.mark.parametrize("batch_size", [1, 32])
def test_on_hopper_a_trm_keeps_its_one_level_and_mlp_t_waits_before_it_stores(batch_size):
    _, *kernels = compiled(90, batch_size, 81, "trm_mlp")
    reading = [(k["name"], *k["policies"]) for k in kernels if k["policies"]]
    block = [("mlp_t_kernel", "evict_last"), *[("linear_kernel", "evict_last")] * 2]
    assert reading == 2 * block
    assert all(kernel["waits"] and not kernel["stores_before_waiting"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= 227 * 1024


@pytest.mark.parametrize("mlp_t", [False, True])
def test_on_ampere_the_kernels_fit_the_smallest_card(mlp_t):
    kernels = compiled(80, 8, 81, mlp_t)
    assert not any(kernel["waits"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= 99 * 1024
