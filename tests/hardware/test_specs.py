"""The device table, a user's own file, and detection."""

import csv
import io
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import shared_file

from labkit.hardware import detect, detection, devices, find_device


def test_the_table_has_the_reference_figures():
    path = shared_file("hardware", "devices.csv")
    for key, theirs in devices(path).items():
        ours = find_device(key)
        own = {
            name: getattr(ours, name)
            for name in ("label", "kind", "notes", "names", "last_cache_mib")
        }
        assert replace(theirs, **own) == ours
        assert {find_device(name).key for name in theirs.names if name != "Orin"} <= {key}
    assert len(devices(path)) == len(devices())


@pytest.mark.parametrize(
    ("name", "bf16", "gb_s"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4, 3350), ("nvidia l4", 121, 300), ("NVIDIA L40S", 362, 864),
        ("NVIDIA A10", 125, 600), (" NVIDIA  A10G", 70, 600), ("NVIDIA A100-SXM4-80GB", 312, 2039),
        ("NVIDIA A100 80GB PCIe", 312, 1935),
    ],
)  # fmt: skip
def test_a_whole_name_finds_its_own_board(name, bf16, gb_s):
    spec = find_device(name)
    assert (spec.peak_tflops(torch.bfloat16), spec.bandwidth_gb_s) == (bf16, gb_s)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("NVIDIA L40", "NVIDIA L40S"), ("NVIDIA H200 NVL", "NVIDIA H200"), ("h100", "h100-sxm"),
        ("NVIDIA GB200", "NVIDIA B200"), ("NVIDIA RTX A6000", "not a known device"),
        ("Orin", "every Orin module"), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a slice"),
    ],
)  # fmt: skip
def test_a_neighbour_is_suggested_and_never_used(name, said):
    with pytest.raises(LookupError, match=f"{re.escape(name)}.*{said}.*devices_file"):
        find_device(name)


HEADER, ROW = (
    ["key", "names", "bandwidth_gb_s", "bf16_tflops"],
    ["mine", "My Card, µ|B", "768", "154.8"],
)


@given(
    st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), *[st.booleans()] * 3,
)  # fmt: skip
def test_a_csv_reads_the_same_however_it_was_saved(
    tmp_path, separator, end, encoding, title, upper, comma
):
    rows = [["Our devices"], []] * title + [[x.upper() if upper else x for x in HEADER]]
    rows += [[*ROW[:3], ROW[3].replace(".", ",") if comma else ROW[3]], [""] * 4]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end).writerows(rows)
    (tmp_path / "d.csv").write_bytes(text.getvalue().encode(encoding))
    spec = find_device("my card, µ", tmp_path / "d.csv")
    assert (spec.key, spec.bandwidth_gb_s, spec.bf16_tflops, spec.label) == (
        "mine",
        768,
        154.8,
        "SUPPLIED",
    )


FIELDS = {"bandwidth_gb_s": 1e3, "names": ["NVIDIA L4"], "tdp_w": None}


@pytest.mark.parametrize(
    "content", [{"x": FIELDS}, [{"key": "x", **FIELDS}], {"key": "x", **FIELDS}]
)
def test_a_yaml_entry_wins_over_the_table(tmp_path, content):
    (tmp_path / "d.yaml").write_text(yaml.safe_dump(content))
    assert find_device("NVIDIA L4", tmp_path / "d.yaml").bandwidth_gb_s == 1000
    assert find_device("NVIDIA L4").bandwidth_gb_s == 300


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.csv", "key,bandwidth_gb_s\na,-1", "line 2: bandwidth_gb_s of a is -1"),
        ("d.csv", "key,bandwidth_gb_s\na,nan", "line 2: bandwidth_gb_s is 'nan'"),
        ("d.csv", "key;bandwidth_gb_s\na;3,350", "could be 3350 or 3.350"),
        ("d.csv", "key,bandwidth_gb_s\na,3,350", "3 cells under 2"),
        ("d.csv", "key,bandwith\na,1", "'bandwith'; the nearest are bandwidth_gb_s"),
        ("d.csv", "key,tdp_w\na,1", "bandwidth_gb_s of a is missing"),
        ("d.csv", "key,bandwidth_gb_s\na,1\nA,2", "line 3: A is there twice"),
        ("d.csv", "key,names,bandwidth_gb_s\na,n,1\nb,N,2", "already names a"),
        ("d.csv", "", "no header"),
        pytest.param("d.csv", "x" * 2**20 + "x", "1 MiB", id="large"),
        ("d.yaml", "a: {bandwidth_gb_s: 1, bandwidth_gb_s: 2}", "given twice"),
        ("d.yaml", "a: {bandwidth_gb_s: {x: 1}}", "nested"),
        ("d.yaml", "a: [", "not valid YAML"),
    ],
)
def test_a_malformed_file_is_named_with_its_fault(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        devices(tmp_path / name)


def pretend(monkeypatch, name, sms, capability=(8, 6)):
    card = SimpleNamespace(
        major=capability[0], minor=capability[1], multi_processor_count=sms, clock_rate=1_800_000,
        memory_clock_rate=8_001_000, memory_bus_width=384, total_memory=44.5 * 2**30,
        L2_cache_size=6 * 2**20,
    )  # fmt: skip
    monkeypatch.setattr(detection, "resolve_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(detection, "device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)


def test_a_known_gpu_has_its_live_memory(monkeypatch):
    pretend(monkeypatch, "NVIDIA L40S", 142)
    assert (detect().key, detect().memory_gib, detect().label) == ("l40s", 44.5, "DATASHEET")


def test_an_unknown_gpu_is_estimated_and_says_so(monkeypatch):
    pretend(monkeypatch, "NVIDIA RTX A6000", 84)
    with pytest.warns(UserWarning, match="RTX A6000 is not in the table"):
        spec = detect()
    assert (spec.label, spec.fp8_tflops) == ("ESTIMATED", None)
    found = spec.bandwidth_gb_s, spec.fp32_tflops, spec.bf16_tflops
    assert found == pytest.approx((768, 38.7, 154.8), rel=1e-3)  # its data sheet


@pytest.mark.parametrize(
    ("name", "capability", "cause"),
    [
        ("Orin", (8, 7), "every Orin"),
        ("NVIDIA H200", (9, 0), "16 SMs"),
        ("New", (13, 0), "capability 13"),
    ],
)
def test_what_cannot_be_told_asks_for_a_profile(monkeypatch, name, capability, cause):
    pretend(monkeypatch, name, 16, capability)
    with pytest.raises(LookupError, match=f"{cause}.*devices_file"):
        detect()


def test_an_unknown_cpu_gets_a_generic_profile_with_a_warning(monkeypatch):
    monkeypatch.setattr(detection, "device_name", lambda _: "Some CPU")
    with pytest.warns(UserWarning, match="Some CPU.*generic-cpu"):
        assert detect("cpu").label == "PROJECTED"
