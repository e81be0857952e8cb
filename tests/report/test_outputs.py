"""Plots, exports and the HTML report, including names that contain markup."""

import csv
import io
import subprocess

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest
from matplotlib.text import Text
from playwright.sync_api import sync_playwright

import multiverse as mv
from multiverse.report import html
from multiverse.report.plots.registry import PLOTS
from multiverse.report.plots.style import save_figure
from tests.helpers import approx_relative, require_program, run_command, run_spec, simulate_dataset
from tests.report.test_labels import run_long_names

MARKUP_NAMES = ["</script><script>x()", r"a_b 5% & $\frac$ \bad", "=1+1", "[red]é~^#{", "工资"]


@pytest.fixture(scope="module")
def markup_run(tmp_path_factory):
    """Return results whose names contain markup, and the directory with their saved and exported files."""
    directory = tmp_path_factory.mktemp("awkward")
    simulate_dataset().to_csv(directory / "data.csv")
    results = run_spec(
        directory / "data.csv",
        title=MARKUP_NAMES[0] + "\x1b[2J",
        sample={name: f"year != {i}" for i, name in enumerate(MARKUP_NAMES)},
        covariates={"optional": ["age", {MARKUP_NAMES[2]: "incomplete"}]},
        estimator=["ols", {"method": "2sls", "instruments": "z1"}],
        requests={name: {"add": "x3"} for name in MARKUP_NAMES},
        labels={"y": MARKUP_NAMES[1]},
        inference={"draws": 19},
        prior={MARKUP_NAMES[1]: {"mean": 0, "sd": 1}},
    )
    results.save(directory / "out", plots=False)
    results.export(directory / "export")
    return results, directory


def test_repr_preserves_names_and_strips_escape_sequences(markup_run):
    text = repr(markup_run[0])
    assert all(name in text for name in MARKUP_NAMES)
    assert "\x1b" not in text


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("kind", [name for name in list(PLOTS)[:10] if name != "outcomes"])
def test_plot_text_is_literal_and_within_figure_bounds(markup_run, kind):
    figure = markup_run[0].plot(kind, width=6.5, font_size=9)
    save_figure(figure, io.BytesIO(), "png")
    figure.draw_without_rendering()
    texts = [text for text in figure.findobj(Text) if "$" in text.get_text()]
    assert texts
    assert not any(text.get_parse_math() for text in texts)
    assert figure.get_figwidth() == 6.5
    assert figure.get_tightbbox().x0 > -0.02 and figure.get_tightbbox().x1 < 6.52


def test_curve_shows_sorted_estimates_and_choices(card_results):
    estimate_axes, _, choice_axes, _ = card_results.plot_curve().axes
    points = np.hstack([line.get_data() for line in estimate_axes.lines if "ignificant" in line.get_label()])
    expected = card_results.table.sort_values("estimate")
    assert list(points[1, np.argsort(points[0])]) == list(expected["estimate"])
    (y,) = [text.get_position()[1] for text in choice_axes.texts if text.get_text() == "Black"]
    marker_ranks = np.concatenate(
        [line.get_xdata() for line in choice_axes.lines if line.get_marker() == "|" and y in line.get_ydata()]
    )
    assert sorted(marker_ranks) == list(1 + np.flatnonzero(expected["with_black"]))


def test_summary_markers_differ_from_significance_marker(card_results):
    estimate_axes, summary_axes, _, _ = card_results.plot_curve().axes
    significant_line, _ = [line for line in estimate_axes.lines if line.get_label().startswith("Significant")]
    assert len(card_results.summary["ensembles"][0]["by_estimator"]) > 1
    assert significant_line.get_marker() not in {line.get_marker() for line in summary_axes.lines}


def test_large_curve_is_binned(frame):
    results = run_spec(frame, covariates={"optional": [f"age > {i / 10}" for i in range(13)]})
    figure = results.plot_curve()
    assert len(figure.axes[2].images) == 13
    assert max(len(line.get_xdata()) for line in figure.axes[0].lines) < 500


def test_plot_command_applies_filter_and_width(card_directory, tmp_path):
    arguments = ("--kind", "curve", "--format", "svg", "--width", "3.5", "--font-size", "6", "--where", "estimator=ols")
    assert run_command("plot", card_directory, *arguments, "--out", tmp_path).exit_code == 0
    assert 'width="252pt"' in (tmp_path / "curve_filtered.svg").read_text("utf-8")


def test_tabular_exports_preserve_values_without_formulas(markup_run):
    results, directory = markup_run
    for path in [directory / "out/results.csv", *(directory / "export").glob("*.csv")]:
        cells = [cell for row in csv.reader(path.read_text("utf-8-sig").splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "@"))]
    sheet = openpyxl.load_workbook(directory / "export/robustness.xlsx")["requests"]
    assert [(row[0].value, row[0].data_type) for row in sheet[4:8]] == [(name, "s") for name in MARKUP_NAMES]
    assert sheet["B4"].value == approx_relative(results.summary["requests"][0]["estimate"], 1e-15)
    stata_table = pd.read_stata(directory / "export/specifications.dta")
    assert (list(stata_table["sample"].unique()), list(stata_table["estimate"])) == (
        MARKUP_NAMES,
        list(results.table["estimate"]),
    )


def test_word_preserves_names_and_markdown_escapes_them(markup_run):
    document = docx.Document(markup_run[1] / "export/robustness.docx")
    assert {cell.text for table in document.tables for cell in table.columns[0].cells} >= set(MARKUP_NAMES)
    markdown = (markup_run[1] / "export/robustness.md").read_text("utf-8")
    assert "<script>" not in markdown
    assert r"| a\_b 5% &amp; \$\\frac\$ \\bad |" in markdown


def compile_latex(engine, directory):
    """Compile robustness.tex in `directory` with `engine` and return the PDF's text."""
    subprocess.run(
        [require_program(engine), "-halt-on-error", "-interaction=batchmode", "robustness.tex"],
        cwd=directory,
        check=True,
    )
    return subprocess.run(
        [require_program("pdftotext"), "robustness.pdf", "-"],
        cwd=directory,
        capture_output=True,
        encoding="utf-8",
        check=True,
    ).stdout


def test_latex_compiles(markup_run, card_results, tmp_path):
    text = compile_latex("xelatex", markup_run[1] / "export")
    assert [name for name in MARKUP_NAMES if name not in text] == []
    card_results.export(tmp_path, ["latex"])
    assert f"{card_results.summary['ensembles'][0]['estimate']:.4f}" in compile_latex("pdflatex", tmp_path)
    assert "177–188" in compile_latex("xelatex", tmp_path)


def test_export_does_not_overwrite_edited_file(card_results, tmp_path):
    card_results.export(tmp_path, ["markdown"])
    card_results.export(tmp_path, ["markdown"])
    (tmp_path / "robustness.md").write_text("my edits")
    with pytest.raises(mv.ResultsError, match="edited"):
        card_results.export(tmp_path, ["markdown"])


def test_paragraph_reports_null_result(frame, tmp_path):
    run_spec(frame, outcome="z3", covariates={"optional": ["age", "wage"]}).export(tmp_path, ["markdown"])
    text = (tmp_path / "robustness.md").read_text("utf-8")
    assert all(expected in text for expected in ("includes zero", "none significant", "Tait, J. (2022)"))
    assert "Joint tests" not in text


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


def open_report(browser, path):
    """Return a page that shows `path`, and a list that records its requests, console messages and errors."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.goto(path.as_uri())
    return page, events


def test_report_filters_interactively_without_external_requests(browser, markup_run):
    results, directory = markup_run
    page, events = open_report(browser, directory / "out/report.html")
    assert page.inner_text("#count") == "40"
    assert all(name in page.inner_text("body") for name in MARKUP_NAMES)
    initial_image = page.evaluate("document.getElementById('curve').toDataURL()")
    page.locator("select").nth(1).select_option(label=MARKUP_NAMES[0])
    expected_rows = results.table[results.table["sample"] == MARKUP_NAMES[0]]
    assert (page.inner_text("#count"), float(page.inner_text("#median"))) == (
        "8",
        approx_relative(expected_rows["estimate"].median(), 1e-3),
    )
    assert page.evaluate("document.getElementById('curve').toDataURL()") != initial_image
    page.hover("#curve", position={"x": page.locator("#curve").bounding_box()["width"] - 20, "y": 50})
    assert expected_rows.sort_values("estimate")["spec_id"].iloc[-1] in page.inner_text("#tip")
    assert events == [(directory / "out/report.html").as_uri()]


def test_report_discloses_subsampling(browser, card_results, tmp_path, monkeypatch):
    monkeypatch.setattr(html, "_MAX_POINTS", 100)
    card_results.save(tmp_path, plots=False)
    assert "of the 384 specifications" in open_report(browser, tmp_path / "report.html")[0].inner_text("#subset")


def test_report_curve_labels_are_distinct(browser, tmp_path):
    run_long_names().save(tmp_path, plots=False)
    page, _ = open_report(browser, tmp_path / "report.html")
    texts = page.evaluate("""() => {
        const texts = [];
        CanvasRenderingContext2D.prototype.fillText = (text) => texts.push(text);
        updateCurve();
        return texts;
    }""")
    assert [text[-2:] for text in texts if "…" in text] == ["v1", "v2", "_1", "_2", "_3"]


def test_notebook_html_is_escaped(markup_run):
    markup = markup_run[0]._repr_html_()
    assert "<script>" not in markup
    assert "&lt;script&gt;" in markup


def test_export_removes_stale_tables_of_same_format(frame, tmp_path):
    run_spec(frame, outcome=["y", "x3"]).export(tmp_path, ["csv", "latex"])
    run_spec(frame).export(tmp_path, ["csv"])
    assert sorted(path.name for path in tmp_path.glob("ensemble*.csv")) == ["ensemble.csv"]
    assert (tmp_path / "ensemble_2.tex").exists()


def test_paragraph_describes_weights_of_each_ensemble(frame, tmp_path):
    estimator = {"ols": "ols", "iv": {"method": "2sls", "instruments": "z1"}}
    results = run_spec(frame, estimator=estimator, ensemble={"by": "estimator", "weights": "instrument_strength"})
    results.export(tmp_path, ["markdown"])
    text = (tmp_path / "robustness.md").read_text("utf-8")
    assert "inverse-variance weights (or, where every model has a first-stage F, weights in proportion" in text


def test_report_follows_headline_and_anderson_rubin(browser, card_results, tmp_path):
    card_results.save(tmp_path, plots=False)
    page, events = open_report(browser, tmp_path / "report.html")
    table = card_results.table
    p_values = table["ar_p_value"].where(table["first_stage_f"] < 10, table["p_value"])
    assert int(page.inner_text("#significant")) == (p_values < 0.05).sum() != (table["p_value"] < 0.05).sum()
    assert "the original's family, “not instrumented”" in page.inner_text("#caption")
    assert page.evaluate("data.ensembles[0].lines") == [card_results.summary["ensembles"][0]["headline"]["estimate"]]
    page.get_by_label("Family").last.select_option(label="instrumented")
    page.hover("#curve", position={"x": page.locator("#curve").bounding_box()["width"] - 20, "y": 50})
    assert (page.inner_text("#count"), len(events)) == ("240", 1)
    assert "Anderson–Rubin set: " in page.inner_text("#tip")
