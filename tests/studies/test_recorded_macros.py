"""Papers cite the recorded runs' macros, so a value changes only when a study is recorded again."""

import json

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("study", "name", "value"),
    [
        ("hrm_tiering", "speedup", "1.76"),
        ("hrm_tiering", "best_speedup", "2.19"),
        ("hrm_sudoku", "speedup", "12.5"),
        ("split_kv", "speedup", "1.17"),
        ("attention_backends", "speedup_over_sdpa", "1.912"),
        ("cost_model", "tpot_error_percent", "2.3"),
        ("cost_model", "tpot_roofline_error_percent", "48"),
        ("speed_levers", "tuned_speedup", "12.7"),
    ],
)
def test_a_released_macro_keeps_its_meaning(study, name, value):
    numbers = json.loads((ROOT / "figures" / "h100" / study / "numbers.json").read_text())
    assert numbers[name] == value
