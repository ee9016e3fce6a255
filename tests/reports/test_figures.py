"""Where a chart's values land in its drawing, and what its files hold."""

import struct
from xml.etree import ElementTree

import pytest

from reports.figures.charts import Axis, Entry, Line, LineChart, Mark, look_of
from reports.figures.drawing import LEFT, PLOT_HEIGHT, RIGHT, TOP, WIDTH, draw
from reports.figures.files import save_figures
from reports.figures.scales import scale_for


def drawn(*marks, title="Title"):
    line = Line(Entry("run-0", "2p1d", look_of(0)), list(marks))
    return draw(LineChart(name="chart", title=title, x=Axis("x", log=True), y=Axis("y", top=10), lines=[line]))


def outlines(drawing):
    return [path.get("d") for path in ElementTree.fromstring(drawing.inline()).findall("g[@data-keys='run-0']/path")]


@pytest.mark.parametrize(
    ("highest", "labels"),
    [(0, "0 0.2 0.4 0.6 0.8 1"), (0.03, "0 0.005 0.01 0.015 0.02 0.025 0.03"), (41e3, "0 10k 20k 30k 40k")],
)
def test_ticks_are_round_numbers(highest, labels):
    assert list(scale_for(Axis("y"), [highest]).ticks.values()) == labels.split()


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("value", [-5.0, float("inf"), -float("inf"), float("nan"), 1.7e308, 5e-324])
def test_an_axis_has_a_place_for_any_value_of_a_damaged_file(value, log):
    for values in ([value], [value, 3.0]):
        scale = scale_for(Axis("y", log=log), values)
        assert len(scale.ticks) > 1
        assert 0 <= scale.share(value) <= 1


def test_a_value_midway_on_a_logarithmic_and_a_linear_axis_is_in_the_middle_of_the_plot():
    ((_, tips),) = drawn(Mark(1, 1, ""), Mark(10, 5, "middle"), Mark(100, 9, "")).tips
    assert tips == [((LEFT + WIDTH - RIGHT) / 2, TOP + PLOT_HEIGHT / 2, "middle")]


def test_an_interval_ends_at_the_edges_of_the_plot():
    (whisker,) = outlines(drawn(Mark(1, 5, "", interval=(-3, float("inf")))))
    assert [float(y) for y in whisker.split()[1::2]] == [TOP + PLOT_HEIGHT, TOP]


def test_a_line_passes_over_an_invalid_mark_and_breaks_at_a_gap():
    states = ("solid", "invalid", "hollow", "gap", "solid", "solid")
    (line,) = outlines(drawn(*(Mark(x, 5, "", state=state) for x, state in enumerate(states, 1))))
    assert [len(stretch.split()) // 2 for stretch in line.split("M")[1:]] == [2, 2]


def test_a_png_file_has_two_pixels_to_a_point_and_shows_the_text(tmp_path):
    for title in ("One", "Two"):
        save_figures([drawn(Mark(1, 5, ""), title=title)], tmp_path / title)
    one, two = ((tmp_path / title / "chart.png").read_bytes() for title in ("One", "Two"))
    assert struct.unpack(">I", one[16:20]) == (2 * WIDTH,)
    assert one != two


def test_text_that_the_font_lacks_stays_in_the_svg_file_and_prints_no_warning(tmp_path, capfd):
    save_figures([drawn(Mark(1, 5, ""), title="模型 \udcff<&")], tmp_path)
    assert "模型  <&" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    assert capfd.readouterr() == ("", "")
