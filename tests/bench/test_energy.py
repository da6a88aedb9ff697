"""Energy from a made-up card and a temporary powercap tree."""

import sys
import time
from types import SimpleNamespace

import pytest
import torch

from labkit.bench import energy
from labkit.bench.energy import Draw, counted_watts, measure_draw
from labkit.cost.energy_levels import by_sensors
from labkit.hardware import rapl
from labkit.hardware.sensors import SensorUnavailable

GPU = torch.device("cuda:0")


def zone(root, folder, name, microjoules, limit=None):
    (root / folder).mkdir(exist_ok=True)
    for file, value in (("name", name), ("energy_uj", microjoules), ("max_energy_range_uj", limit)):
        if value is not None:
            (root / folder / file).write_text(f"{value}\n")


@pytest.fixture
def powercap(tmp_path, monkeypatch):
    monkeypatch.setattr(rapl, "POWERCAP", tmp_path)
    return tmp_path


def test_a_counter_that_wraps(powercap):
    zone(powercap, "intel-rapl:0", "package-0", 262_142_328_850, 262_143_328_850)
    meter = rapl.Rapl()
    zone(powercap, "intel-rapl:0", "package-0", 1_000_000)
    assert meter.joules() == pytest.approx(2, abs=1e-6)
    (powercap / "intel-rapl:0" / "max_energy_range_uj").unlink()
    zone(powercap, "intel-rapl:0", "package-0", 5)
    with pytest.raises(SensorUnavailable, match="went backwards, and RAPL: max_energy"):
        meter.joules()


def test_overlapping_domains_are_not_added(powercap):
    zones = [("intel-rapl:0", "package-0", 40), ("intel-rapl:0:0", "core", 25)]
    zones += [("intel-rapl:1", "psys", 70), ("intel-rapl-mmio:0", "package-0", 40)]
    for folder, name, _ in zones:
        zone(powercap, folder, name, 0)
    meter = rapl.Rapl()
    for folder, name, joules in zones:
        zone(powercap, folder, name, joules * 10**6)
    assert (meter.joules(), meter.platform_joules()) == (40, 70)


def test_an_unreadable_counter_is_a_reason(powercap):
    zone(powercap, "intel-rapl:0", "package-0", None)
    draw = measure_draw(print, torch.device("cpu"))
    assert draw.joules("counter") is None and "energy_uj cannot be read" in draw.reasons["counter"]


def test_a_counter_that_moves_every_100_ms():
    series = [(ms / 1e3, 30.0 * (ms // 100)) for ms in range(30, 1000, 10)]
    assert Draw(0.005, {"counter": counted_watts(series)}).joules("counter") == pytest.approx(1.5)
    with pytest.raises(SensorUnavailable, match="longer window"):
        counted_watts(series[:9])
    with pytest.raises(SensorUnavailable, match="backwards"):
        counted_watts([*series, (1, 0)])


def fake_card(monkeypatch, name="NVIDIA L4", **readings):
    def unsupported(card):
        raise OSError("Not Supported")

    calls = dict.fromkeys(
        ["nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetPowerUsage"], unsupported
    )
    nvml = SimpleNamespace(
        nvmlInit=int, nvmlDeviceGetHandleByUUID=str, NVMLError=OSError, **calls | readings
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a1,MIG-b2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a1"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(energy, "synchronize", lambda _: None)
    monkeypatch.setattr(energy, "AVERAGING_SECONDS", 0)


def test_without_a_counter_power_is_integrated_and_named(monkeypatch):
    fake_card(monkeypatch, nvmlDeviceGetPowerUsage=lambda card: 200_000)
    draw = measure_draw(lambda: time.sleep(0.01), GPU, 0.5)
    assert draw.seconds_a_call >= 0.01
    draw.seconds_a_call = 10
    levels = by_sensors(draw, Draw(), 1)
    assert (levels[3].joules_per_token, "integrated" in levels[3].method) == (2000, True)
    assert (levels[4].joules_per_token, levels[4].note) == (None, "NVML: Not Supported")


@pytest.mark.parametrize(
    ("name", "reason"), [("NVIDIA L4", "Not Supported"), ("A100 MIG 1g.5gb", "slice")]
)
def test_without_any_sensor_there_is_a_reason_and_no_zero(monkeypatch, name, reason):
    fake_card(monkeypatch, name)
    for found in by_sensors(measure_draw(print, GPU), Draw(), 1).values():
        assert (found.joules_per_token, found.label, reason in found.note) == (None, None, True)


def test_joules_are_per_token_of_the_batch_and_a_gap_between_methods_is_shown():
    sources = {"counter": "counter", "power": "power"}
    levels = by_sensors(
        Draw(2, {"counter": 300, "power": 500}, sources), Draw(1, {"counter": 100}), 4 * 100
    )
    assert (levels[4].joules_per_token, levels[4].above_idle_joules) == (1.5, 1.0)
    assert (levels[3].joules_per_token, levels[3].above_idle_joules) == (2.5, None)
    assert "300 W" in levels[4].note and "500 W" in levels[4].note
