"""The tables that Jupyter shows, and the roofline plot."""

from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import pytest

import cuspear as cs
from cuspear.profiler import Comparison, Measurement, TracedLaunch, ceilings, roofline, trace

MARKUP = '<script>"a" & $\\b$</script>'
MEASURED = Measurement(ms=2.0, spread_ms=0.1, host_ms=0.5, repeats=7, device="cpu", flops=4e9, nbytes=8e6)


def shown(value):
    """The caption and the rows below the header, as a browser would read them."""
    root = ElementTree.fromstring(value._repr_html_())
    assert root.find(".//script") is None
    return root.findtext("p"), [[cell.text for cell in row] for row in root.findall(".//tbody/tr")]


def test_a_layer_lists_its_parameters():
    caption, rows = shown(cs.nn.Linear(100, 20, device="cpu"))
    assert caption.startswith("Linear(") and caption.endswith("device='cpu'): 2,020 parameters")
    assert rows == [["weight", "[20, 100]", "bfloat16", "2,000"], ["bias", "[20]", "bfloat16", "20"]]


def test_packed_parameters_are_listed_by_name(device):
    layer = cs.nn.Phalanx(32, device=device)
    caption, rows = shown(layer)
    assert [row[0] for row in rows] == list(layer.state_dict())
    assert caption.endswith(f": {4 * 32 * 32 + 2 * 32 + 2 * 33:,} parameters")


def test_a_shared_array_counts_once_and_a_layers_own_text_is_escaped():
    layer, weight = cs.nn.Layer(), cs.zeros((3,), device="cpu")
    assert shown(layer) == ("Layer(): 0 parameters", [])
    layer.note, layer.parts, layer._constant = "<script>", {MARKUP: weight, "tied": weight}, weight.copy()
    caption, rows = shown(layer)
    assert "note='<script>'" in caption and caption.endswith(": 3 parameters")
    assert [row[0] for row in rows] == [f"parts.{MARKUP}", "parts.tied"]


def test_a_measurement_is_one_row():
    assert shown(MEASURED) == (None, [["cpu", "2", "5.0%", "0.5", "7", "2 TFLOP/s, 4 GB/s"]])


def test_a_comparison_has_a_row_for_each_name():
    _, rows = shown(Comparison({MARKUP: replace(MEASURED, ms=4.0), "quick": MEASURED}))
    assert rows == [
        [MARKUP, "cpu", "4", "2.5%", "2.00x", "1 TFLOP/s, 2 GB/s"],
        ["quick", "cpu", "2", "5.0%", "1.00x", "2 TFLOP/s, 4 GB/s"],
    ]


def test_a_trace_is_a_list_that_shows_its_launches():
    with trace() as launches:
        assert isinstance(launches, list)
    assert shown(launches) == ("No kernel was launched.", [])
    launches += 2 * [TracedLaunch("copy<To=float>", (4, 1, 1), (32, 1, 1), 16, 0, SimpleNamespace(ms=0.25))]
    row = ["copy<To=float>", "(4, 1, 1)", "(32, 1, 1)", "16", "0", "0.25"]
    assert shown(launches) == ("0.5 ms in all", [row, row])


def test_a_roofline_puts_each_measurement_under_the_ceilings(monkeypatch, tmp_path):
    matplotlib.use("agg")
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda device: 1e11)
    monkeypatch.setattr(ceilings, "flops_per_second", lambda device: 4e12)
    figure = roofline({MARKUP: MEASURED, "copy": replace(MEASURED, flops=8e6)})
    figure.savefig(tmp_path / "roofline.png")
    (axes,) = figure.axes
    assert axes.lines[0].get_xydata().tolist() == [[0.25, 0.025], [40, 4], [2000, 4]]
    assert [points.get_offsets().tolist() for points in axes.collections] == [[[500, 2]], [[1, 0.004]]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [MARKUP, "copy"]


@pytest.mark.parametrize(
    ("measurements", "error", "message"),
    [
        ([MEASURED], TypeError, "dict by name, got list"),
        ({"a": 2.0}, TypeError, "'a' must be a Measurement"),
        ({"a": replace(MEASURED, nbytes=0)}, ValueError, "both flops and nbytes"),
        ({}, ValueError, "got none"),
        ({"a": MEASURED, "b": replace(MEASURED, device="cuda:0")}, ValueError, "got cpu and cuda:0"),
    ],
)
def test_a_roofline_refuses_what_it_cannot_place(measurements, error, message):
    with pytest.raises(error, match=message):
        roofline(measurements)
