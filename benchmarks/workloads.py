"""The data sets and specification spaces that `benchmarks.speed` times."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from benchmarks.peers import Model

MISSING_SHARE = 0.03
IV = {"method": "2sls", "instruments": ["z"]}
TWO_INSTRUMENTS = {"instruments": ["z", "z2"]}
LOGIT = {"outcome": "success", "estimator": "logit"}
POISSON = {"outcome": "events", "estimator": "poisson"}
CLUSTERED = {"se": "cluster(g)"}
PANEL = {"fixed_effects": "unit + year", "se": "cluster(unit)"}


def simulate_data(row_count, covariate_count, seed=20, cluster_count=100):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, covariate_count)) + 0.6 * rng.normal(size=(row_count, 1))
    frame = pd.DataFrame(x, columns=[f"x{i}" for i in range(covariate_count)])
    z, z2, shock = rng.normal(size=(3, row_count))
    d = z + 0.5 * z2 + 0.2 * x.sum(axis=1) + 0.5 * shock
    linear_predictor = 0.3 * d + x @ rng.normal(0, 0.2, covariate_count)
    g = rng.integers(cluster_count, size=row_count)
    columns = {
        "z": z,
        "z2": z2,
        "d": d,
        "y": linear_predictor + shock + rng.normal(size=row_count) * (1 + np.abs(z)),
        "y2": linear_predictor + rng.normal(size=row_count) + 0.5 * rng.normal(size=cluster_count)[g],
        "g": g,
        "unit": np.arange(row_count) // 10,
        "year": np.arange(row_count) % 10,
        "success": (linear_predictor + rng.logistic(size=row_count) > 0).astype(int),
        "events": rng.poisson(np.exp(linear_predictor.clip(max=12) / 2) * rng.gamma(4, 0.25, row_count)),
        **{f"f{i}": rng.integers(20, size=row_count) for i in range(3)},
    }
    return pd.concat([frame, pd.DataFrame(columns)], axis=1)


@dataclass(frozen=True)
class Workload:
    """One row of the table: a data set, a specification space, and the target speedup over the fastest peer."""

    name: str
    target_speedup: int
    row_count: int
    covariate_count: int
    spec: dict = field(default_factory=dict)
    has_missing_values: bool = False
    factor_count: int = 0
    cluster_count: int = 100
    uses_command_line: bool = False

    @property
    def optional_covariates(self):
        return [*(f"x{i}" for i in range(self.covariate_count)), *(f"C(f{i})" for i in range(self.factor_count))]

    def scale_rows(self, factor):
        return replace(self, row_count=self.row_count * factor)

    def build_data(self):
        frame = simulate_data(self.row_count, self.covariate_count, cluster_count=self.cluster_count)
        rng = np.random.default_rng(1)
        for index in range(self.covariate_count if self.has_missing_values else 0):
            frame[f"x{index}"] = frame[f"x{index}"].mask(rng.random(self.row_count) < MISSING_SHARE)
        names = re.findall(r"\b[yd]_\d+", str(self.spec))
        copies = {name: frame[name[0]] + rng.normal(size=self.row_count) for name in names if name not in frame}
        for name in (name for name in copies if self.has_missing_values):
            copies[name] = copies[name].mask(rng.random(self.row_count) < MISSING_SHARE)
        return pd.concat([frame, pd.DataFrame(copies)], axis=1)

    def build_spec(self):
        covariates = {"optional": self.optional_covariates} if self.optional_covariates else []
        has_one_model = not any(isinstance(self.spec.get(key), list) for key in ("outcome", "treatment"))
        original = {"original": {}} if has_one_model else {}
        return {"outcome": "y", "treatment": "d", "covariates": covariates, **original, **self.spec}

    def list_rows(self, results):
        """Return the table of the models that a peer would have to fit."""
        if "requests" not in self.spec:
            return results.table
        requests = pd.DataFrame(results.summary["requests"])
        conditions = requests["name"].str.extract(r"(g != \d+)")[0]
        return requests.assign(outcome="y", treatment="d", sample=conditions)

    def add_scores(self, frame, rows):
        """Return `frame` with each composite outcome among `rows`, which the peers get free, and `rows` naming them."""
        names = {text: f"score_{index}" for index, text in enumerate(rows["outcome"].unique()) if "(" in text}
        scores = {name: frame[re.findall(r"y_\d+", text)].mean(axis=1, skipna=False) for text, name in names.items()}
        return pd.concat([frame, pd.DataFrame(scores)], axis=1), rows.assign(
            outcome=[names.get(text, text) for text in rows["outcome"]]
        )

    def build_peer_model(self, row):
        """Return the peers' description of the results row `row`."""
        defaults = {"se": "robust", "fixed_effects": "none", "sample": "all", "outcome": "y", "treatment": "d"}
        choices = {key: row.get(key, self.spec.get(key, default)) for key, default in defaults.items()}
        estimator = self.spec.get("estimator", "ols")
        estimator = estimator.get(row.get("estimator"), estimator) if isinstance(estimator, dict) else estimator
        estimator = estimator if isinstance(estimator, dict) else {"method": estimator}
        se = choices["se"].replace("robust", "hc1").replace("cluster", "cr1")
        return Model(
            outcome=choices["outcome"],
            treatment=choices["treatment"],
            terms=[term for term in self.optional_covariates if row.get(f"with_{term}", True)],
            method=estimator["method"],
            instruments=estimator.get("instruments", []),
            fixed_effects=[name for name in choices["fixed_effects"].split(" + ") if name != "none"],
            se=se.replace("cr2", "cr1").replace("jackknife", "cr1"),
            sample=choices["sample"],
        )


MANY_OUTCOMES = {"outcome": [f"y_{i}" for i in range(100)], "treatment": [f"d_{i}" for i in range(10)]}
ITEM_SUBSETS = {
    "outcome": f"item_subsets({', '.join(f'y_{i}' for i in range(12))})",
    "treatment": ["d_0", "d_1", "d_2"],
}
LEAVE_ONE_OUT = {"covariates": [f"x{i}" for i in range(5)], "requests": {"without": {"restrict": "each_but(g)"}}}
MIXED_SPEC = {
    "outcome": ["y", "y2"],
    "sample": ["all", "z2 > -1", "year < 8", "g > 20", "x0 < 1"],
    "se": ["hc1", "cr1(g)"],
    "estimator": {"ols": "ols", "just_identified": IV, "overidentified": {"method": "2sls", **TWO_INSTRUMENTS}},
    "fixed_effects": ["none", "year"],
}
WORKLOADS = [
    Workload("4,096 OLS models, missing values", 25, 10_000, 12, {}, True),
    Workload("1,024 logit models, missing values", 10, 10_000, 10, LOGIT, True),
    Workload("1,024 2SLS models, missing values", 25, 10_000, 10, {"estimator": IV}, True),
    Workload("1,024 OLS models, missing values, n = 300", 2, 300, 10, {}, True),
    Workload("1,024 OLS models, missing values, 50 clusters", 2, 10_000, 10, CLUSTERED, True, cluster_count=50),
    Workload(
        "1,024 OLS models, missing values, 20 fixed effects",
        2,
        10_000,
        10,
        {"fixed_effects": "f0", "se": "robust"},
        True,
    ),
    Workload("256 OLS models, missing values, unit and year effects", 2, 10_000, 8, PANEL, True),
    Workload("all subsets of 12 items, 3 treatments, 4 covariate sets", 50, 10_000, 2, ITEM_SUBSETS),
    Workload("the same 12 items, missing values", 25, 10_000, 2, ITEM_SUBSETS, True),
    Workload("100 outcomes, 10 treatments, 4 covariate sets", 50, 10_000, 2, MANY_OUTCOMES),
    Workload(
        "`each_but` over 500 groups, 4 covariate sets",
        50,
        10_000,
        2,
        {"sample": ["all", "each_but(g)"]},
        cluster_count=500,
    ),
    Workload("200 leave-one-out requests, n = 100,000", 10, 100_000, 5, LEAVE_ONE_OUT, cluster_count=200),
    Workload("`draw: 10000` from 100 covariates", 50, 10_000, 100, {"draw": 10_000}),
    Workload("65,536 OLS models, the jackknife of 50 clusters", 40, 10_000, 16, CLUSTERED, cluster_count=50),
    Workload("256 `liml` models, n = 100,000", 50, 100_000, 8, {"estimator": {"method": "liml", **TWO_INSTRUMENTS}}),
    Workload("256 `gmm` models, n = 100,000", 50, 100_000, 8, {"estimator": {"method": "gmm", **TWO_INSTRUMENTS}}),
    Workload(
        "256 `mixed` models, n = 20,000",
        20,
        20_000,
        8,
        {"outcome": "y2", "estimator": {"method": "mixed", "groups": "g"}},
        cluster_count=400,
    ),
    Workload("64 `quantile` models, n = 50,000", 2, 50_000, 6, {"estimator": "quantile"}),
    Workload("256 `robust` models", 2, 10_000, 8, {"estimator": "robust"}),
    Workload(
        "32 Poisson models, 10,000 and 2,000 fixed effects, n = 100,000",
        3,
        100_000,
        5,
        POISSON | PANEL | {"fixed_effects": "unit + g"},
        cluster_count=2_000,
    ),
    Workload("64 Poisson models, unit and year effects", 3, 10_000, 6, POISSON | PANEL),
    Workload("256 `negbin` models", 5, 10_000, 8, POISSON | {"estimator": "negbin"}),
    Workload("1,024 logit models", 20, 10_000, 10, LOGIT),
    Workload("1,024 Poisson models", 20, 10_000, 10, POISSON),
    Workload("1,024 OLS models, `hc3`", 40, 10_000, 10, {"se": "hc3"}),
    Workload("1,024 OLS models, three 20-level factors", 20, 10_000, 7, factor_count=3),
    Workload("1,024 OLS models, unit and year effects, n = 200,000", 50, 200_000, 10, PANEL),
    Workload("a mixed space of 7,680 models, n = 3,000", 50, 3_000, 6, MIXED_SPEC),
    Workload("1,000 bootstrap draws of 1,024 models", 600, 10_000, 10, {"inference": {"draws": 1000}}),
    Workload("65,536 OLS models", 700, 10_000, 16),
    Workload("65,536 OLS models, `cr1`", 500, 10_000, 16, {"se": "cr1(g)"}),
    Workload("65,536 2SLS models", 500, 10_000, 16, {"estimator": IV}),
    Workload("1,024 OLS models, n = 1,000,000", 200, 1_000_000, 10),
    Workload("1,048,576 OLS models, command line with files and plots", 400, 10_000, 20, uses_command_line=True),
]
PANEL_MODEL = {"covariates": ["x0", "x1", "x2"], "fixed_effects": "unit + year"}
OPTION_WORKLOADS = [
    *(
        (
            Workload(
                f"`{kind}(unit)` with 2,000 unit effects, one model",
                10,
                20_000,
                3,
                PANEL_MODEL | {"se": f"{kind}(unit)"},
            ),
            {"se": "cr1(unit)"},
        )
        for kind in ("cr2", "jackknife")
    ),
    (
        Workload(
            "1,000 `score` draws of 65,536 models", 10, 10_000, 16, {"inference": {"method": "score", "draws": 1000}}
        ),
        {"inference": None},
    ),
]
"""Each with the change to its spec that gives the run to compare with. Its target is then a limit on the ratio."""
