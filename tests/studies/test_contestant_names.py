"""A contestant whose name is like one of a study's own is still shown as itself."""

from dataclasses import replace

from support import ROOT

from labkit.results import read_run
from labkit_studies.attention_backends.results import Results
from labkit_studies.split_kv.variants import built_in_names
from labkit_studies.split_kv.words import WORDS


def test_split_kv_reserves_every_name_that_it_has_words_for():
    assert set(WORDS) <= set(built_in_names([]))


def test_a_function_named_masked_is_timed_among_the_variants_without_a_mask():
    run = read_run(ROOT / "figures" / "h100" / "attention_backends")
    names = {"labkit": "mine_masked", "labkit_masked": "mine_masked_masked"}
    rows = run.results.replace({"variant": names})
    results = Results(replace(run, results=rows), run.record["parameters"]["backends"])
    assert set(results.model_times(masked=False)) == {"mine_masked", "sdpa", "sdpa_best"}
    assert set(results.model_times(masked=True)) == {"mine_masked_masked", "sdpa_masked"}
