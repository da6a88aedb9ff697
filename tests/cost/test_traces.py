"""`read_trace` on real traces, on traces written by hand, and on files that are none."""

import functools
import gzip
import itertools
import json
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import shared_file
from trace_support import Program, event

from labkit.cost import read_trace
from labkit.cost.profiling import events
from labkit.cost.profiling.calls import build_timeline
from labkit.cost.profiling.graphs import common_subsequence, match_replay

SQUARE = [4096, 4096]
PRODUCT_FLOOR_US = 2 * 4096**3 / 989.4e6


def test_an_eager_forward_pass_on_an_h100():
    found = read_trace(shared_file("traces", "h100_qwen1.5-0.5b_eager.json.gz"))
    for table, calls, time_us in ((found.kernels, 1029, 31_760.1), (found.earlier, 436, 13_672.6)):
        assert (table["calls"].sum(), round(table["time_us"].sum(), 1)) == (calls, time_us)
    rows = found.operators
    linear = rows[rows["subsystem"] == "linear"]
    assert (linear["calls"].sum(), linear["flops"].sum()) == (168, 5_514_536_681_472)
    assert linear["time_us"].sum() == pytest.approx(9000, rel=0.01)
    assert linear["module"].nunique() == 7
    assert rows["excess_us"].dropna().is_monotonic_decreasing
    assert (rows["excess_us"].dropna() > 0).all()
    assert found.hardware.key == "h100-sxm"
    assert [finding.kind for finding in found.findings(2)] == ["fuse", "fuse"]
    assert 12_000 < sum(finding.saving_us for finding in found.findings(2)) < 17_400


def test_a_graph_on_an_amd_gpu_has_unknown_flops():
    with pytest.warns(UserWarning, match="names no device"), pytest.warns(match="replays a graph"):
        found = read_trace(shared_file("traces", "amd_vllm_decode_graph_replay.json.gz"))
    kernels, rows = found.kernels, found.operators
    assert (kernels["calls"].sum(), round(kernels["time_us"].sum(), 1)) == (425, 10_674.5)
    in_graph = rows[rows["shapes"].isna()]
    assert in_graph["calls"].sum() > 400
    assert in_graph[["flops", "bytes", "floor_us", "excess_us"]].isna().all(axis=None)
    assert rows["flops"].max() == 2 * 32 * 2880 * 201_088  # the head, which is outside the graph


def test_training_on_four_streams():
    with pytest.warns(UserWarning, match="names no device"):
        found = read_trace(shared_file("traces", "hta_training_nccl_rank0.json.gz"))
    assert (found.kernels["calls"].sum(), found.kernels["time_us"].sum()) == (1154, 606_519)
    assert found.busy_us == 547_303
    rows = found.operators
    assert rows["time_us"][rows["subsystem"] == "communication"].sum() == 396_199
    assert set(rows["phase"]) == {"forward", "backward", "optimizer"}
    assert rows["floor_us"].isna().all()
    assert "communication" in [finding.kind for finding in found.findings()]


def test_a_row_by_hand(tmp_path):
    program = Program().call("mm", [SQUARE, SQUARE], 200).call("mm", [SQUARE, SQUARE], 220)
    file = program.call("made_up", [SQUARE], 50).save(tmp_path / "t.json")
    product, unknown = read_trace(file).operators.itertuples()
    assert (product.calls, product.time_us, product.limit) == (2, 420, "compute")
    assert (product.flops, product.bytes) == (4 * 4096**3, 12 * 4096**2)
    assert product.excess_us == pytest.approx(420 - 2 * PRODUCT_FLOOR_US, rel=0.01)
    assert pd.isna([unknown.flops, unknown.bytes, unknown.floor_us, unknown.module]).all()
    assert read_trace(file).modules["flops"].isna().all()
    on_an_a100 = read_trace(file, hardware="a100-sxm4-80gb").operators
    assert on_an_a100["floor_us"][0] == pytest.approx(4 * 4096**3 / 312e6)
    assert "rated peak" in on_an_a100["note"][0]


def test_a_row_under_its_floor_says_whether_l2_explains_it(tmp_path):
    program = Program().call("neg", [[2**22]], 2).call("neg", [[2**28]], 200)
    small, large = read_trace(program.save(tmp_path / "t.json")).operators["note"]
    assert "fits L2" in small and "fits L2" not in large


def first_finding(program, tmp_path):
    return read_trace(program.save(tmp_path / "t.json")).findings()[0]


def test_a_chain_saves_the_traffic_between_its_operators(tmp_path):
    program = (
        Program().call("neg", [SQUARE], 30).call("exp", [SQUARE], 30).call("sin", [SQUARE], 30)
    )
    finding = first_finding(program, tmp_path)
    assert (finding.kind, finding.saving_us) == ("fuse", pytest.approx(60))
    assert "neg, exp, sin" in str(finding)


def test_a_slow_host_is_told_to_capture_a_graph(tmp_path):
    program = Program()
    for _ in range(11):
        program.call("mm", [[1, 64], [64, 64]], 2, host_us=20)
    finding = first_finding(program, tmp_path)
    assert (finding.kind, finding.saving_us) == ("graph", 10 * 18)


def test_a_wait_costs_the_lead_that_the_host_had(tmp_path):
    program = Program().call("mm", [SQUARE, SQUARE], 150).item()
    program.call("mm", [SQUARE, SQUARE], 150, host_us=80)
    found = read_trace(program.save(tmp_path / "t.json")).findings()
    assert (found[0].kind, found[0].saving_us) == ("wait", 82)
    assert "at item" in found[0].text


@pytest.mark.parametrize(
    ("shapes", "options", "kind", "words"),
    [
        ([[4096, 768], [768, 50257]], {}, "shape", "50257 to 50264"),
        ([SQUARE, SQUARE], {"dtype": "float", "kernel": "ampere_sgemm_tn"}, "precision", "TF32"),
        ([[4097, 4096], SQUARE], {}, "kernel", "kernel for mm"),
    ],
)
def test_a_slow_matmul_is_given_its_cause(tmp_path, shapes, options, kind, words):
    finding = first_finding(Program().call("mm", shapes, 2500, **options), tmp_path)
    assert finding.kind == kind and words in finding.text
    assert 1900 < finding.saving_us < 2400


def test_good_work_has_no_finding(tmp_path):
    program = Program().call("mm", [SQUARE, SQUARE], 175).call("mm", [SQUARE, SQUARE], 175)
    assert read_trace(program.save(tmp_path / "t.json")).findings() == []


def timeline(listed):
    return build_timeline(events.parse_events(json.dumps(listed)).spans)


def test_a_replay_takes_the_calls_of_its_eager_twins_and_guesses_no_other():
    program = Program()
    for operator, kernel in (("mm", "gemm"), ("neg", "flip"), ("bmm", "gemm"), ("exp", "power")):
        program.call(operator, [], 5, kernel=kernel)
    replay = [event("cuda_runtime", "cudaGraphLaunch", 0, 1, 9)]
    for at, kernel in enumerate(["gemm", "flip", "stranger", "gemm"], 1):
        replay.append(event("kernel", kernel, 10 * at, at, 9))
    matched = match_replay(timeline(replay), timeline(program.events))
    calls = [(call.operator, call.time_us) for call in matched.calls]
    assert calls == [("mm", 1), ("neg", 2), ("stranger", 3), ("bmm", 4)]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20)), min_size=1), st.randoms())
def test_busy_time_is_the_union_in_any_order_of_events(tmp_path, kernels, rng):
    listed = [event("kernel", "k", start, length) for start, length in kernels]
    rng.shuffle(listed)
    (tmp_path / "t.json").write_text(json.dumps(listed))
    found = read_trace(tmp_path / "t.json")
    moments = {start + step for start, length in kernels for step in range(length)}
    assert found.busy_us == len(moments)
    assert found.idle_us == max(moments) + 1 - min(moments) - len(moments)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_with_odd_values_reads_or_is_refused_by_name(tmp_path):
    rng = random.Random(0)
    odd = [None, "", "x", -1, 1e308, [], [[]], [[-1, 2]], [None], {}, ["TensorList"], True]
    for _ in range(150):
        program = Program().call("mm", [SQUARE, SQUARE], 200).call("add", [SQUARE, SQUARE, 1], 30)
        chosen = rng.choice(program.events)
        fields = rng.choice([chosen, chosen["args"]])
        fields[rng.choice(list(fields))] = rng.choice(odd)
        try:
            assert "busy" in repr(read_trace(program.save(tmp_path / "t.json")))
        except ValueError as error:
            assert "export_chrome_trace" in str(error)


WHOLE = json.dumps({"traceEvents": Program().call("mm", [SQUARE, SQUARE], 200).events}).encode()


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(WHOLE),
        b"\xef\xbb\xbf" + WHOLE.replace(b", ", b",\r\n"),
        WHOLE.decode().encode("utf-16"),
        WHOLE.replace(b"a_kernel", b"a\xff\x01kernel"),
        WHOLE.replace(b'"kernel"', b'"Kernel"').replace(b"cuda_runtime", b"Runtime"),
    ],
    ids=["gzip", "windows", "utf-16", "stray bytes", "old categories"],
)
def test_a_trace_reads_however_it_was_saved(tmp_path, content):
    (tmp_path / "t.json").write_bytes(content)
    rows = read_trace(tmp_path / "t.json", hardware="h100-sxm").operators
    assert rows[["operator", "time_us"]].to_numpy().tolist() == [["mm", 200]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WHOLE[:-30], "cut short"),
        (gzip.compress(WHOLE)[:-30], "cut short"),
        (b"", "not JSON"),
        (b"name,time\n", "not JSON"),
        (b'{"model_type": "llama"}', "not a trace"),
        (b"[" * 10**5, "not a trace"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc"}]}', "no kernels"),
        (WHOLE.replace(b'"kernel"', b'"other"'), "no kernels"),
        (WHOLE.replace(b'"dur": 200', b'"dur": "long"'), "damaged event"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_good_trace_says_how_to_record_one(tmp_path, content, cause):
    (tmp_path / "t.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"t.json .*{cause}.*record_shapes=True"):
        read_trace(tmp_path / "t.json")


def test_a_trace_without_shapes_keeps_its_times_and_says_how_to_record_them(tmp_path):
    (tmp_path / "t.json").write_bytes(WHOLE.replace(b"Input Dims", b"other"))
    with pytest.warns(UserWarning, match="no shapes.*record_shapes=True"):
        found = read_trace(tmp_path / "t.json", hardware="h100-sxm")
    assert found.busy_us == 200 and found.operators["flops"].isna().all()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_past_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(events, "LIMIT_GIB", 2**-18)
    (tmp_path / "t.json").write_bytes(pack(WHOLE + b" " * 5000))
    with pytest.raises(ValueError, match="more than the limit"):
        read_trace(tmp_path / "t.json")


def test_names_stay_text_in_html(tmp_path):
    program = Program().call("mm", [SQUARE, SQUARE], 2000)
    program.events.append(event("kernel", r"Mem<script>$\bad{$</script>", 3000, 9))
    page = read_trace(program.save(tmp_path / "t.json"))._repr_html_()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("<img") == 2


def test_a_long_stall_of_the_host_is_no_reason_for_a_graph(tmp_path):
    program = Program().call("mm", [SQUARE, SQUARE], 175)
    program.events.append(event("user_annotation", "DataLoader.__next__", program.host, 9000))
    program.host += 9000
    (finding,) = read_trace(
        program.call("mm", [SQUARE, SQUARE], 175).save(tmp_path / "t")
    ).findings()
    assert (finding.kind, finding.saving_us) == ("stall", 9004 - 175)
    assert "DataLoader.__next__" in finding.text


def test_a_loop_over_tensors_is_no_chain(tmp_path):
    program = Program()
    for _ in range(8):
        program.call("lerp_", [SQUARE, SQUARE, 0.1], 36)
    assert read_trace(program.save(tmp_path / "t.json")).findings() == []


@pytest.mark.parametrize("operator", ["contiguous", "arange"])
def test_a_kernel_whose_operator_was_not_followed_is_unknown_and_not_free(tmp_path, operator):
    program = Program().call(operator, [SQUARE, ""] if operator == "contiguous" else [""] * 5, 50)
    assert read_trace(program.save(tmp_path / "t.json")).operators["bytes"].isna().all()


def test_a_backward_pass_is_never_given_to_another_threads_module():
    listed = []
    for thread, (name, numbers) in enumerate([("a", [1, 2]), ("b", [1])], 1):
        listed.append(event("user_annotation", f"module: Linear {name}", 0, 9) | {"tid": thread})
        for number in numbers:
            made = event("cpu_op", "aten::mm", 3 * number, 2, **{"Sequence number": number})
            listed.append(made | {"tid": thread})
    for start, (thread, number) in enumerate([(7, 1), (7, 2), (7, 1), (8, 1)], 1):
        args = {"Sequence number": number, "Fwd thread id": thread}
        node = "autograd::engine::evaluate_function: MmBackward0"
        listed += [event("cpu_op", node, 20 * start, 9, **args)]
        listed += [event("cpu_op", "aten::mm", 20 * start + 1, 5)]
    backward = [call.module for call in timeline(listed).calls if call.place.phase == "backward"]
    assert backward == [None, "a", "a", "b"]


@given(st.text("abc", max_size=12), st.text("abc", max_size=12))
def test_kernels_are_paired_along_a_longest_common_subsequence(a, b):
    @functools.cache
    def longest(i, j):
        if i == len(a) or j == len(b):
            return 0
        return (
            1 + longest(i + 1, j + 1) if a[i] == b[j] else max(longest(i + 1, j), longest(i, j + 1))
        )

    pairs = common_subsequence(a, b)
    assert len(pairs) == longest(0, 0)
    assert all(a[i] == b[j] for i, j in pairs)
    assert all(p[0] < q[0] and p[1] < q[1] for p, q in itertools.pairwise(pairs))
