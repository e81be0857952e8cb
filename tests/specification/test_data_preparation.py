"""Functions that prepare data, against pandas on unsorted rows with missing values, and Steegen's multiverse."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import multiverse as mv
from multiverse.design.evaluation import Evaluator
from multiverse.expressions.terms import parse_expression
from multiverse.io.reading import read_data
from multiverse.specification.schema import DataSettings
from tests.helpers import ROOT, approx_relative, require_shared_file, run_single_specification, run_spec


def build_data():
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(300, 3)).round(1) * [1, 10, 1], columns=["a", "b", "c"])
    data["subject"], data["block"] = rng.choice(list("pqrstuv"), 300), rng.integers(3, size=300)
    data["start"] = pd.Timestamp("2019-11-20") + pd.to_timedelta(rng.integers(90, size=300), "D")
    data["end"] = data["start"] + pd.to_timedelta(rng.integers(400, size=300), "D")
    data["start_text"] = data["start"].dt.strftime("%d/%m/%Y")
    return data.mask(rng.random(data.shape) < 0.1)


DATA = build_data()
ITEMS = DATA[["a", "b", "c"]]
SUMMARIES = {
    "mean(a{})": pd.Series.mean,
    "sd(a{})": pd.Series.std,
    "median(a{})": pd.Series.median,
    "mad(a{})": lambda x: 1.4826 * stats.median_abs_deviation(x, nan_policy="omit"),
    "iqr(a{})": lambda x: stats.iqr(x, nan_policy="omit"),
    "sum(a{})": pd.Series.sum,
    "count(a{})": pd.Series.count,
    "min(a{})": pd.Series.min,
    "max(a{})": pd.Series.max,
    "quantile(a, 0.3{})": lambda x: x.quantile(0.3),
}
TRANSFORMS = {
    **{text: lambda x, among, summarize=summarize: summarize(among) for text, summarize in SUMMARIES.items()},
    "center(a{})": lambda x, among: x - among.mean(),
    "zscore(a{})": lambda x, among: (x - among.mean()) / among.std(),
    "winsorize(a, 0.1{})": lambda x, among: x.clip(among.quantile(0.1), among.quantile(0.9)),
    "rank(a{})": lambda x, among: among.rank(),
    "ntile(a, 2{})": lambda x, among: 1 + pd.cut(x, [-np.inf, among.median(), np.inf], labels=False),
}
ROW_FUNCTIONS = {
    "row_mean(a, b, c)": ITEMS.mean(axis=1, skipna=False),
    "row_sum(a, b, c)": ITEMS.sum(axis=1, skipna=False),
    "row_mean(a, b, c, min_answered=2)": ITEMS.mean(axis=1).where(ITEMS.count(axis=1) >= 2),
    "row_sum(a, b, c, min_answered=2)": ITEMS.sum(axis=1, min_count=2),
    "round(a)": DATA["a"].round(),
    "round(b, -1)": DATA["b"].round(-1),
    "floor(a)": np.floor(DATA["a"]),
    "cut(a, [-1, 0, 0.5])": 1 + pd.cut(DATA["a"], [-np.inf, -1, 0, 0.5, np.inf], labels=False),
    "ntile(b, 4)": 1 + pd.qcut(DATA["b"], 4, labels=False),
    "where(a > 0, b, NA)": DATA["b"].where(DATA["a"] > 0),
    "days(end - start)": (DATA["end"] - DATA["start"]).dt.days,
    "days(end - (start_text + 7))": (DATA["end"] - pd.to_datetime(DATA["start_text"], dayfirst=True)).dt.days - 7,
    "year(end)": DATA["end"].dt.year,
    "month(start_text)": pd.to_datetime(DATA["start_text"], dayfirst=True).dt.month,
}


def evaluate_text(text):
    dataset = read_data(DATA, DataSettings(), list(DATA))
    return Evaluator(dataset, None)(parse_expression(text, ())).values


@pytest.mark.parametrize("has_among", [False, True])
@pytest.mark.parametrize("by", [[], ["subject"], ["subject", "block"]], ids=str)
@pytest.mark.parametrize("text", TRANSFORMS)
def test_summary_equals_pandas_in_each_group(text, by, has_among):
    keywords = (f", by=[{', '.join(by)}]" if by else "") + (", among=c > -1" if has_among else "")
    expected = pd.Series(np.nan, DATA.index)
    for _, rows in DATA.groupby(by) if by else [(None, DATA)]:
        expected[rows.index] = TRANSFORMS[text](rows["a"], rows["a"].where(rows["c"] > -1) if has_among else rows["a"])

    np.testing.assert_allclose(evaluate_text(text.format(keywords)), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("text", ROW_FUNCTIONS)
def test_row_function_equals_pandas(text, frame):
    data = DATA.assign(y=frame["y"], d=frame["d"], expected=ROW_FUNCTIONS[text])

    actual, expected = (run_single_specification(data, outcome=f"y + {name}") for name in (text, "expected"))

    assert (actual.estimate, actual.n) == approx_relative((expected.estimate, data["expected"].count()), 1e-10)


def test_column_called_na_is_not_the_missing_value(frame):
    row = run_single_specification(frame.assign(NA=frame["age"]), outcome="where(y > 0, y, NA)")
    assert row.n == len(frame)


def test_columns_pattern_gives_terms_and_arguments(frame):
    row = run_single_specification(frame, outcome='y + row_mean(columns("z*"))', covariates='columns("x*")')
    expected = smf.ols("I(y + (z1 + z2 + z3) / 3) ~ d + x3 + x4", frame).fit()
    assert row.estimate == approx_relative(expected.params["d"])


def test_reference_level_sets_the_treatments_coefficient(frame):
    row = run_single_specification(frame, covariates='d * C(region, reference="south")', effect="coefficient")
    expected = smf.ols('y ~ d * C(region, Treatment("south"))', frame).fit()
    assert row.estimate == approx_relative(expected.params["d"])


def test_item_subsets_equal_separate_scores(frame):
    items = ["y", "wage", "incomplete", "x4"]
    results = run_spec(
        frame, outcome=f"item_subsets({', '.join(items)}, min_items=2)", covariates={"optional": "age"}, se="hc1"
    )

    assert (len(results.table), len(results.summary["ensembles"])) == (22, 1)
    for row in results.table.to_dict("records"):
        score = frame[[item for item in items if row[f"outcome_has_{item}"]]].mean(axis=1, skipna=False)
        fit = smf.ols("score ~ d" + " + age" * row["with_age"], frame.assign(score=score)).fit(cov_type="HC1")
        assert (row["estimate"], row["std_error"], row["n"]) == approx_relative(
            (fit.params["d"], fit.bse["d"], fit.nobs)
        )
    assert set(results.influence()["decision"]) == {"with_age", *(f"outcome_has_{item}" for item in items)}


def test_steegen_multiverse_equals_reference():
    expected = pd.read_csv(require_shared_file("reference/curve_steegen.csv"))
    decisions, columns = list(expected.columns[:5]), ["estimate", "std_error", "p_value", "n"]

    results = mv.run(ROOT / "tests" / "reference" / "steegen.yaml", data=require_shared_file("data/durante.csv"))

    actual = results.table.astype(dict.fromkeys(decisions, str)).set_index(decisions)
    assert (len(actual), len(results.summary["ensembles"])) == (210, 1)
    np.testing.assert_allclose(actual.loc[expected.set_index(decisions).index, columns], expected[columns], rtol=1e-9)
