from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from labkit.report import series_styles, style_of

NAMES = st.sampled_from(["fp16", "bf16", "flash", "sdpa_flash", "math", "sdpa"]) | st.text()


@given(st.lists(NAMES, unique=True, max_size=8), st.booleans())
def test_variants_in_one_figure_look_different_and_alike_in_every_panel(names, markers):
    figure = Figure()
    first = dict(series_styles(figure, names[:3], markers))
    styles = series_styles(figure, names, markers)
    assert first.items() <= styles.items()
    assert len({style if markers else style.color for style in styles.values()}) == len(names)


def test_a_variant_keeps_its_usual_style_beside_a_strangers():
    for other in map(str, range(70)):
        styles = series_styles(Figure(), [other, "labkit"])
        assert styles["labkit"] == style_of("labkit")
        assert not set(styles[other]) & set(styles["labkit"])


def test_contestants_get_colours_of_their_own_when_the_palette_is_given_out():
    figure = Figure()
    series_styles(
        figure, ["labkit", "flash", "cudnn", "efficient", "fused", "flex", "best", "math"]
    )
    styles = series_styles(figure, ["attend", "attend_fp8", "inplace", "nomask"])
    assert len({style.color for style in styles.values()}) == 12
