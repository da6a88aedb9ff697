import pytest

from labkit.cost import CostModel
from labkit.paths import WORKBOOK
from labkit.report import significant
from labkit.widgets.what_if import what_if


def move(panel, **values):
    for name, value in values.items():
        panel.controls[name].value = value
    return panel.screen.text.value


def test_the_cost_explorer_answers_from_the_recorded_calibration():
    panel = what_if("cost")
    model = CostModel.load(WORKBOOK / "figures" / "h100" / "cost_model")
    expected = model.predict_latency("Llama-3.1-8B", 8, 4096, kv_bytes=1)
    text = move(panel, kv_bytes=1)
    assert f"Time per output token: {significant(expected.tpot_ms)} ms" in text
    assert "It fits" in text and "Calibrated on" in text
    text = move(panel, device="rtx-4090", batch_size=256)
    assert "It does not fit" in text and "Not calibrated" in text


def test_every_control_moves_the_roofline_and_a_bad_value_clears_it():
    panel = what_if("roofline")
    assert "decode step does" in move(panel) and "memory-bound" in move(panel)
    changes = {"device": "rtx-4090", "model": "Llama-3.2-1B", "batch_size": 4000}
    changes |= {"context": 16, "rank": 256, "kv_bytes": 0.5}
    seen = {move(panel)} | {move(panel, **{name: value}) for name, value in changes.items()}
    assert len(seen) == 1 + len(changes) and not any("alert" in text for text in seen)
    assert "batch_size" in move(panel, batch_size=0)
    assert not panel.screen.image.value


def test_a_damaged_device_file_is_named(tmp_path):
    (tmp_path / "devices.csv").write_text("nonsense")
    with pytest.raises(ValueError, match=r"devices\.csv"):
        what_if("roofline", tmp_path / "devices.csv")


def test_the_drawn_limit_is_the_one_that_decides_whether_it_fits():
    panel = what_if("cost")
    values = {name: control.value for name, control in panel.controls.items()}
    verdicts = set()
    for model in ("Llama-3.1-8B", "Llama-3.1-70B"):
        case = {"device": "h200-sxm", "model": model, "batch_size": 1, "context": 1024}
        figure, lines = panel._answer(**values | case)
        _, point, limit = figure.axes[2].lines
        limit_gib = limit.get_ydata()[0]
        fits = any(line.startswith("It fits") for line in lines)
        assert fits == (point.get_ydata()[0] <= limit_gib)
        assert limit.get_label() == f"usable memory, {significant(limit_gib)} GiB"
        assert f"usable memory is {significant(limit_gib)} GiB" in " ".join(lines)
        verdicts.add(fits)
    assert verdicts == {True, False}


@pytest.mark.parametrize("kind", ["roofline", "cost"])
def test_a_panel_says_when_a_device_changes_the_precision(kind):
    panel = what_if(kind)
    assert "in bfloat16" in move(panel) and "The precision is" not in move(panel)
    assert "precision is float32, because xeon-8380" in move(panel, device="xeon-8380")
