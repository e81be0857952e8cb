"""Sentences and formatted numbers that must agree with the results."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import multiverse as mv
from multiverse.report.formatting import format_chance, format_p_value, format_percent, make_effect_formatter
from multiverse.report.paragraph import build_manuscript_text
from multiverse.report.request_tables import build_requests_table
from multiverse.report.tables import build_ensemble_table
from tests.helpers import STAR, run_command, run_spec

STAR_SPEC = {"outcome": "math", "treatment": 'class_type == "small"'}
STAR_GROUPS = (
    'treated group is rows where class_type is "small"; '
    'the comparison group is rows where class_type is "reg" or "reg+A".'
)


def get_screen(results):
    return " ".join(repr(results).split())


def get_paragraph(results):
    return " ".join(build_manuscript_text(results)[0])


def run_check(data, spec, directory):
    data.to_csv(directory / "data.csv", index=False)
    (directory / "spec.yaml").write_text(json.dumps({"data": "data.csv", **spec}))
    return " ".join(run_command("check", directory / "spec.yaml").stdout.split())


@pytest.fixture
def slopes():
    """Return groups whose slopes are exactly those of their names, each with a standard error near 0.1."""
    rng = np.random.default_rng(0)
    d, noise = 10 * np.linalg.qr(np.column_stack([np.ones(100), rng.normal(size=(100, 2))]))[0].T[1:]
    effects = {"positive": 1, "negative": -1, "null_positive": 0.05, "null_negative": -0.05, "large": 2}
    return pd.concat(pd.DataFrame({"group": name, "d": d, "y": b * d + noise}) for name, b in effects.items())


def test_confounding_sentence_pairs_each_index_with_its_threshold(frame):
    results = run_spec(frame, covariates="age", original={})
    row = results.sensitivity().iloc[0]
    assert row["robustness_value"] - row["robustness_value_alpha"] > 0.02
    assert (
        f"lose significance if {row['percent_bias']:.0f}% of it were bias, or if a confounder explained "
        f"{row['robustness_value_alpha']:.0%} of the residual variance of treatment and outcome. To bring it to zero, "
        f"the confounder must explain {row['robustness_value']:.0%} (robustness value;"
    ) in get_screen(results)


def test_undefined_first_stage_is_not_weak(frame):
    estimator = {"method": "2sls", "instruments": ["z1", "z2", "z3"]}
    spec = {"sample": "year < 3", "se": ["hc1", "cluster(year)"], "requests": {"R": {"se": "cluster(year)"}}}
    results = run_spec(frame, estimator=estimator, **spec)
    assert results.summary["ensembles"][0]["first_stages"] == {"k": 2, "weak": 0, "undefined": 1, "share_weak": 0}
    assert ["F is undefined" in note for note in results.table["note"]] == [False, True]
    assert "F is undefined" in results.summary["requests"][0]["note"]
    for text in (get_screen(results), get_paragraph(results)):
        assert "undefined in 1 of 2 instrumented models" in text
        assert "F under" not in text


@pytest.mark.parametrize(
    ("original", "other", "overturned", "verdict", "phrase"),
    [
        ("positive", "large", [], "larger, still significant", "gave a significantly larger"),
        ("positive", "negative", ["flips sign"], "reversed", "gave a significant estimate of the opposite sign"),
        ("positive", "null_positive", ["loses significance"], "smaller, no longer significant", "gave a significantly"),
        ("positive", "null_negative", ["loses significance", "flips sign"], "no longer significant", "gave a sig"),
        ("null_positive", "null_negative", [], "similar", "gave a similar estimate"),
        ("null_positive", "positive", ["gains significance"], "larger, now significant", "gave a significantly larger"),
        ("null_positive", "negative", ["significant with the opposite sign"], "reversed", "gave a significant est"),
    ],
)
def test_verdicts_follow_sign_and_significance(slopes, original, other, overturned, verdict, phrase):
    sample = {name: f'group == "{name}"' for name in (original, other)}
    results = run_spec(slopes, sample=sample, original={"sample": original}, requests={"R": {"sample": other}})
    assert list(results.overturn().dropna(subset="changes")["aim"]) == overturned
    assert get_screen(results).count("with 1 change") == len(overturned)
    assert build_requests_table(results).rows[1][-1].endswith(verdict)
    assert f"to the original, 1 {phrase}" in get_paragraph(results)


def test_shared_decimals_suit_smallest_standard_error(frame):
    frame["y"] = 0.0135 * frame["d"] + frame["x4"] / 20
    estimator = {"ols": "ols", "2sls": {"method": "2sls", "instruments": "z3"}}
    results = run_spec(
        frame,
        estimator=estimator,
        ensemble={"weights": "equal"},
        original={"estimator": "2sls"},
        requests={"R": {"estimator": "ols"}},
    )
    (ensemble,), row = results.summary["ensembles"], results.table.iloc[0]
    assert ensemble["std_error"] > 0.01 > 0.005 > row["std_error"] > 0.001
    expected = [f"{row['estimate']:.4f}", f"{row['std_error']:.4f}"]
    rows = {cells[0]: cells for cells in build_ensemble_table(results, ensemble).rows}
    assert list(map(str, rows["Family: not instrumented"][3:5])) == expected
    assert list(map(str, build_requests_table(results).rows[1][1:3])) == expected
    assert f"{expected[0]}; its 95% interval, [{row['conf_low']:.4f}, " in get_paragraph(results)


@given(st.floats(-12, 12), st.floats(-8, 4), st.sampled_from([-1, 1]))
def test_nonzero_value_keeps_its_sign(log_std_error, log_ratio, sign):
    std_error = 10**log_std_error
    value = sign * std_error * 10**log_ratio
    displayed = float(make_effect_formatter(std_error)(value).replace(",", ""))
    assert np.sign(displayed) == sign
    assert abs(displayed - value) <= 0.051 * std_error


def test_rounding_does_not_cross_threshold():
    assert [make_effect_formatter(0.11)(value) for value in (0.0031, 0.43, 1e-17)] == ["0.003", "0.43", "0.00"]
    assert [format_percent(value) for value in (sum([0.1] * 3) / 0.3, 1 - 2e-16, 0.9999, -1e-17)] == [
        "100%",
        "100%",
        ">99.9%",
        "0%",
    ]
    assert [format_chance(value) for value in (0.0, 1.0)] == ["<0.1%", ">99.9%"]
    assert [format_p_value(value) for value in (0.04996, 0.05, 0.0503)] == ["0.04996", "0.050", "0.050"]


def test_check_counts_rows_dropped_for_missing_values(frame, tmp_path):
    frame.loc[:49, "y"] = np.nan
    spec = {"outcome": "y", "treatment": "d", "covariates": {"optional": ["incomplete"]}}
    complete = len(frame.dropna())
    assert f"all 400 0 50 to {400 - complete} {complete} to 350" in run_check(frame, spec, tmp_path)


def test_comparison_group_is_stated_everywhere(tmp_path):
    results = mv.run(STAR_SPEC, data=STAR)
    overview = mv.run(STAR_SPEC | {"sample": "each(school_type)"}, data=STAR)
    checked = run_check(pd.read_csv(STAR), STAR_SPEC, tmp_path)
    for text in (get_screen(results), get_paragraph(results), get_screen(overview), checked):
        assert f"The {STAR_GROUPS}" in text


@pytest.mark.parametrize(
    "spec", [{"sample": ["all", 'class_type != "reg+A"']}, {"covariates": {"optional": ['class_type == "reg+A"']}}]
)
def test_comparison_group_follows_model(spec):
    text = get_screen(mv.run(STAR_SPEC | spec, data=STAR))
    assert f"In 1 specification, the {STAR_GROUPS}" in text
    assert 'comparison group is rows where class_type is "reg".' in text


def test_request_notes_changed_comparison_group():
    requests = {"No aide": {"restrict": 'class_type != "reg+A"'}, "Control": {"add": "sex"}}
    results = mv.run(STAR_SPEC | {"requests": requests}, data=STAR)
    changed, unchanged = results.summary["requests"]
    assert f"No aide {changed['note']}." in get_screen(results)
    assert changed["note"].endswith('with rows where class_type is "reg"')
    assert unchanged["note"] == ""


@pytest.mark.parametrize(
    ("treatment", "row_count", "expected"),
    [
        ("age > 0", 400, "age <= 0"),
        ("age > 0", 8, "age <= 0"),
        ("firm in [1, 2]", 400, "not firm in [1, 2]"),
        ("year > 3 and age > 0", 400, "not (year > 3 and age > 0)"),
        ("missing(incomplete)", 400, "not missing(incomplete)"),
        ("year > 2", 400, "year is 0, 1 or 2"),
    ],
)
def test_comparison_group_lists_only_few_shared_values(frame, treatment, row_count, expected):
    (group,) = run_spec(frame[:row_count], treatment=treatment).summary["ensembles"][0]["comparison_groups"]
    assert group["comparison"] == f"rows where {expected}"


def test_references_do_not_depend_on_labels(frame):
    results = run_spec(frame, ensemble={"tau2": "REML"}, labels={"y": "DerSimonian and Laird"})
    assert [reference.split(",")[0] for reference in build_manuscript_text(results)[1]] == ["Simonsohn", "Tait"]


def test_paragraph_counts_ensembles_and_fitted_options(frame):
    text = get_paragraph(run_spec(frame, outcome=["y", "x3"], sample=["all", "year > 0", "year > 9"]))
    assert "sample (2 options)" in text
    assert "into 2 extended ensemble estimates" in text


def test_standardised_effects_name_their_units(frame):
    assert "standard deviations of the outcome" in get_screen(run_spec(frame, standardize=True))
