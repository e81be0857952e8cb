"""The classical floor under `robust` errors where few events are expected."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import multiverse as mv
from tests.helpers import approx_relative, run_command


@pytest.mark.parametrize(
    ("row_count", "treated_events", "expected_method"), [(400, 0, "classical"), (200, 12, "hc2_bm"), (4000, 0, "hc1")]
)
def test_error_is_classical_only_where_larger_and_events_are_few(row_count, treated_events, expected_method, tmp_path):
    index = np.arange(row_count)
    is_treated = index < row_count // 5
    data = pd.DataFrame({"d": 1 * is_treated, "y": 1 * np.where(is_treated, index < treated_events, index % 16 == 0)})
    data.to_csv(tmp_path / "data.csv", index=False)

    results = mv.run({"data": str(tmp_path / "data.csv"), "outcome": "y", "treatment": "d", "original": {}})

    row, model = results.table.iloc[0], smf.ols("y ~ d", data)
    covariance = {"classical": "nonrobust", "hc2_bm": "HC2", "hc1": "HC1"}[expected_method]
    assert row["se_method"] == expected_method
    assert row["std_error"] == approx_relative(model.fit(cov_type=covariance).bse["d"])
    assert row["std_error_conventional"] == approx_relative(model.fit(cov_type="HC1").bse["d"])
    assert results.summary["ensembles"][0]["std_error"] == approx_relative(row["std_error"])
    assert ("classical formula" in " ".join(repr(results).split())) == (expected_method == "classical")
    assert not results.summary["warnings"]
    results.save(tmp_path / "out", plots=False)
    assert run_command("verify", tmp_path / "out").exit_code == run_command("export", tmp_path / "out").exit_code == 0
