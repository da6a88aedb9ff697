"""A race of Triton kernels, and of functions that no CUDA graph can replay."""

import pytest
import torch

from labkit import bench, race

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def double(source, target, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < size), at < size)


def launch(x, y):
    double[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
    return y


def reading_back(x):
    return x * (2 + 0 * x[0].item())


def synchronizing(x):
    torch.cuda.synchronize()
    return 2 * x


def on_another_stream(x):
    y = torch.empty_like(x)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return launch(x, y)


@pytest.mark.gpu
def test_graphs_time_a_race_only_if_they_can_replay_every_function(tmp_path):
    def on_gpu(**functions):
        run = race(
            {"torch": lambda x: 2 * x, **functions},
            lambda size: torch.randn(size, device="cuda"),
            bench.grid(size=[2**20 + 1, 2**26]),
            out=tmp_path / "double",
            bytes=lambda size: 8 * size,
            samples=20,
        )
        assert set(run.results["status"]) == {"ok"}
        return run

    run = on_gpu(triton=lambda x: launch(x, torch.empty_like(x)), in_place=lambda x: launch(x, x))
    assert set(run.rows("latency")["clock"]) == {"device"}
    assert set(run.rows("latency")["cache"]) == {"cold"}
    assert run.rows("share_of_roof", size=2**26)["value"].between(0.5, 1.15).all()
    for function in (reading_back, synchronizing, on_another_stream):
        assert set(on_gpu(mine=function).rows("latency")["clock"]) == {"wall"}
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
