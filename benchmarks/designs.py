"""Simulated designs in which the effect is known.

Each has an outcome `y`, a treatment `d`, prognostic covariates `x0` and `x1`, an irrelevant one `x2`, and `retained`,
which marks a random three quarters of the independent units.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

IV = {"method": "2sls", "instruments": "z0"}
CLUSTERED = {"se": "cluster(g)"}
PANEL = {"fixed_effects": "g + t", **CLUSTERED}


@dataclass(frozen=True)
class SimulatedDesign:
    simulate: Callable
    """A function of a random generator and the effect."""
    effect: float
    spec: dict = field(default_factory=dict)
    estimand: float | None = None
    """The true value of what the spec reports, where that is not `effect`."""


def draw_clusters(cluster_count, row_count, spread=0.0):
    """Return cluster codes. The logarithms of the clusters' sizes are evenly spaced over a range of `spread`."""
    shares = np.exp(np.linspace(0, spread, cluster_count))
    return np.repeat(np.arange(cluster_count), np.maximum(np.rint(row_count * shares / shares.sum()), 1).astype(int))


def build_frame(rng, g, **columns):
    """Return the covariates and `columns`, with the covariates' contribution to the outcome."""
    x = rng.normal(size=(len(g), 3))
    is_retained = rng.permutation(g.max() + 1) >= (g.max() + 1) // 4
    frame = pd.DataFrame({"x0": x[:, 0], "x1": x[:, 1], "x2": x[:, 2], "g": g, "retained": is_retained[g], **columns})
    return frame, 0.5 * x[:, 0] + 0.3 * x[:, 1]


def draw_treatment(rng, count, kind):
    if kind == "normal":
        return rng.normal(size=count)
    if kind == "lognormal":
        return rng.lognormal(size=count)
    return 1.0 * (rng.permutation(count) < round(kind * count))


def simulate_clusters(rng, effect, count, rows=400, spread=0.0, treatment="normal", cluster_covariates=0, weights=0.0):
    """Return clusters with a shared treatment, a shared shock and heteroskedastic noise."""
    g = draw_clusters(count, rows, spread)
    d = draw_treatment(rng, count, treatment)[g]
    extra = {f"c{index}": rng.normal(size=count)[g] for index in range(cluster_covariates)}
    frame, signal = build_frame(rng, g, d=d, w=rng.lognormal(0, weights, len(g)), **extra)
    noise = 0.7 * rng.normal(size=count)[g] + rng.normal(size=len(g)) * np.sqrt(0.5 + 0.5 * np.abs(d))
    return frame.assign(y=effect * d + signal + noise, incomplete=frame["x0"].mask(rng.random(len(g)) < 0.25))


def simulate_rows(rng, effect, count, **options):
    return simulate_clusters(rng, effect, count, count, **options)


def simulate_panel(rng, effect, treated, units=40, periods=10, is_staggered=False):
    """Return a panel with autocorrelated shocks, in which `treated` units adopt, and lognormal populations `w`."""
    g, t = np.divmod(np.arange(units * periods), periods)
    adoption = rng.integers(2, periods - 1, units) if is_staggered else np.full(units, periods // 2)
    d = 1.0 * ((g < treated) & (t >= adoption[g]))
    shocks = rng.normal(size=(units, periods))
    for period in range(1, periods):
        shocks[:, period] += 0.7 * shocks[:, period - 1]
    frame, signal = build_frame(rng, g, t=t, d=d, w=rng.lognormal(size=units)[g])
    return frame.assign(y=effect * d + signal + rng.normal(size=units)[g] + 0.2 * t + shocks.ravel())


def simulate_two_way(rng, effect, first, second):
    g, t = np.divmod(np.arange(first * second), second)
    d, noise = rng.normal(size=(2, first))[:, g] + rng.normal(size=(2, second))[:, t] + rng.normal(size=(2, len(g)))
    frame, signal = build_frame(rng, g, t=t, d=d)
    return frame.assign(y=effect * d + signal + noise)


def simulate_pairs(rng, effect, count, size):
    """Return pairs of clusters of `size` rows, with one of each pair treated."""
    g = draw_clusters(2 * count, 2 * count * size)
    frame, signal = build_frame(rng, g, pair=g // 2, d=1.0 * (g % 2))
    shocks = rng.normal(size=count)[g // 2] + rng.normal(size=2 * count)[g] + rng.normal(size=len(g))
    return frame.assign(y=effect * frame["d"] + signal + shocks)


def simulate_skewed(rng, effect, outcome, rows=800):
    """Return a trial with a fifth treated and eight `site`s. The effect on a binary outcome is on its probability."""
    frame, signal = build_frame(rng, np.arange(rows), d=draw_treatment(rng, rows, 0.2), site=np.arange(rows) % 8)
    if outcome == "binary":
        return frame.assign(y=1.0 * (rng.random(rows) < 0.05 + effect * frame["d"]))
    noise = rng.lognormal(size=rows) if outcome == "lognormal" else rng.normal(size=rows)
    return frame.assign(y=effect * frame["d"] + 0.3 * signal + noise)


def simulate_instruments(rng, effect, strength, count=400, rows=400, instruments=1, endogeneity=0.8):
    """Return data in which each instrument has a first-stage F of about 1 + `strength` if rows are independent."""
    g = draw_clusters(count, rows, 0.0 if count == rows else 1.5)
    z = rng.normal(size=(instruments, count))[:, g]
    first, second = (rng.normal(size=(2, count))[:, g] + rng.normal(size=(2, len(g)))) / np.sqrt(2)
    d = np.sqrt(strength / count) * z.sum(axis=0) + first
    frame, signal = build_frame(rng, g, d=d, **{f"z{index}": values for index, values in enumerate(z)})
    return frame.assign(y=effect * d + signal + endogeneity * first + np.sqrt(1 - endogeneity**2) * second)


def simulate_small_groups(rng, effect, size, link="logit", rows=800):
    g = np.arange(rows) // size
    intercepts = 0.7 * rng.normal(size=g.max() + 1)[g]
    frame, _ = build_frame(rng, g, d=0.5 * intercepts + rng.normal(size=rows))
    return frame.assign(y=draw_outcome(rng, link, effect * frame["d"] + intercepts))


def draw_outcome(rng, link, index):
    if link == "count":
        return rng.poisson(np.exp(index) * rng.gamma(2, 0.5, len(index)))
    return 1.0 * (index + (rng.logistic(size=len(index)) if link == "logit" else rng.normal(size=len(index))) > 0)


def simulate_nonlinear(rng, effect, link, count, rows=400, is_cluster_level=False, exposure=0.0):
    """Return a binary or count outcome whose covariates are irrelevant, so that every model has one coefficient."""
    g = draw_clusters(count, rows, 0.0 if count == rows else 1.5)
    d = draw_treatment(rng, count, 0.5)[g] if is_cluster_level else draw_treatment(rng, len(g), 0.5)
    frame, _ = build_frame(rng, g, d=d, size=rng.lognormal(0, exposure, count)[g])
    if link == "count":
        index = effect * d + np.log(frame["size"]) + 0.4 * rng.normal(size=count)[g]
        return frame.assign(y=draw_outcome(rng, link, index))
    # A Gaussian copula leaves the marginal model true while rows of a cluster are dependent.
    latent = np.sqrt(0.2) * rng.normal(size=count)[g] + np.sqrt(0.8) * rng.normal(size=len(g))
    noise = latent if link == "probit" else special.logit(special.ndtr(latent))
    return frame.assign(y=1.0 * (effect * d + noise > 0))


def simulate_programme(rng, effect, rows=200, selection=0.0):
    """Return about a sixth treated, selected on `x0` and two instruments, with an `earlier` outcome."""
    frame, signal = build_frame(rng, np.arange(rows))
    z0, z1, taste, noise, earlier = rng.normal(size=(5, rows))
    d = 1.0 * (0.4 * frame["x0"] + 0.8 * z0 + 0.5 * z1 + taste > 1.4)
    y = effect * d + signal + noise * (1 + 0.5 * d) + selection * taste
    return frame.assign(d=d, z0=z0, z1=z1, y=y, earlier=signal + earlier)


def fit_difference(outcome, treatment, covariates):
    """Return a slope and its error, without influence values."""
    solver = np.linalg.pinv(x := np.column_stack([treatment, np.ones(len(outcome)), covariates]))
    return solver[0] @ outcome, np.linalg.norm(solver[0] * (outcome - x @ solver @ outcome))


def define_design(simulate, effect, spec=None, estimand=None, **options):
    return SimulatedDesign(partial(simulate, **options), effect, spec or {}, estimand)


def define_programme(method, selection=0.0, **settings):
    spec = {"estimator": {"method": method, **settings}, "covariates": {"always": "x0", "optional": "x1"}}
    return define_design(simulate_programme, 1.0, spec | {"original": {"with": "x1"}}, selection=selection)


DISJOINT = {"sample": {f"site {site}": f"site == {site}" for site in range(8)}, "original": {"sample": "site 0"}}
NESTED = {"sample": ["all", "site < 6", "site < 4", "site < 2"]}
FOUR_INSTRUMENTS = {"estimator": {f"iv{index}": {**IV, "instruments": f"z{index}"} for index in range(4)}}
MIXED = {"method": "mixed", "groups": "g"}
CLUSTER_COVARIATES = {"covariates": {"always": [f"c{index}" for index in range(40)], "optional": ["x0", "x1"]}}
FIXED_EFFECT = {"fixed_effects": "g", **CLUSTERED}
TWO_INSTRUMENTS = {"instruments": "z0 + z1"}

DESIGNS = {
    "10 equal clusters": define_design(simulate_clusters, 0.6, CLUSTERED, count=10),
    **{
        f"{count} unequal clusters": define_design(simulate_clusters, 0.5, CLUSTERED, count=count, rows=600, spread=3)
        for count in (20, 30, 50)
    },
    **{
        f"panel, {treated} of 40 units treated": define_design(simulate_panel, 1.5, PANEL, treated=treated)
        for treated in (8, 4, 2)
    },
    "panel written with `C(g)` and `C(t)`": define_design(
        simulate_panel,
        1.0,
        {"covariates": {"always": ["C(g)", "C(t)"], "optional": "x0"}, **CLUSTERED},
        treated=10,
        units=20,
        periods=6,
    ),
    "20 by 20 clusters": define_design(simulate_two_way, 0.3, {"se": "cluster(g + t)"}, first=20, second=20),
    "30 rows": define_design(simulate_rows, 0.7, count=30),
    "6 treated of 100": define_design(simulate_rows, 1.5, count=100, treatment=0.06),
    "lognormal treatment": define_design(simulate_rows, 0.3, count=200, treatment="lognormal"),
    "effective count near 100, rows": define_design(simulate_rows, 0.2, count=310),
    "effective count near 100, clusters": define_design(simulate_clusters, 0.15, CLUSTERED, count=310, rows=930),
    "400 clusters, 40 cluster-level covariates": define_design(
        simulate_clusters, 0.15, CLUSTERED | CLUSTER_COVARIATES, count=400, rows=1_200, cluster_covariates=40
    ),
    "`logit`, 3 clusters": define_design(
        simulate_nonlinear, 1.0, {"estimator": "logit", **CLUSTERED}, link="logit", count=3
    ),
    "`mixed`, 12 groups": define_design(
        simulate_clusters, 1.2, {"estimator": MIXED}, count=12, rows=240, treatment=0.5
    ),
    "OLS beside a strong 2SLS": define_design(
        simulate_instruments, 0.2, {"estimator": {"iv": IV, "ols": "ols"}}, strength=200, endogeneity=0.3
    ),
    "samples trimmed on a lognormal outcome": define_design(
        simulate_skewed, 0.5, {"sample": ["all", "y < quantile(y, 0.95)", "y < quantile(y, 0.9)"]}, outcome="lognormal"
    ),
    **{
        f"{label} samples, {outcome} outcome": define_design(simulate_skewed, effect, samples, outcome=outcome)
        for label, samples in (("8 disjoint", DISJOINT), ("nested", NESTED))
        for outcome, effect in (("lognormal", 0.5), ("binary", 0.0), ("normal", 0.25))
    },
    "weak instrument": define_design(simulate_instruments, 1.0, {"estimator": IV}, strength=3),
    "four alternative weak instruments": define_design(
        simulate_instruments, 1.0, FOUR_INSTRUMENTS, strength=3, instruments=4
    ),
    "first-stage F near 100": define_design(simulate_instruments, 0.3, {"estimator": IV}, strength=100),
    **{
        f"`logit`, fixed effect in groups of {size}": define_design(
            simulate_small_groups, 0.8, {"estimator": "logit", **FIXED_EFFECT}, size=size
        )
        for size in (2, 4, 8)
    },
    "`standardize`, large effect": define_design(
        simulate_rows,
        2.0,
        {"standardize": True},
        2 / np.sqrt(4 + 0.34 + 0.49 + 0.5 + 0.5 * np.sqrt(2 / np.pi)),
        count=400,
    ),
    "no influence values": define_design(simulate_rows, 0.2, {"estimator": "custom"}, count=400),
    # Further designs.
    "nested samples, binary outcome with an effect": define_design(simulate_skewed, 0.05, NESTED, outcome="binary"),
    "400 rows": define_design(simulate_rows, 0.2, count=400),
    "missing values and subsamples": define_design(
        simulate_rows,
        0.2,
        {"covariates": {"optional": ["incomplete", "x1"]}, "sample": ["all", "x1 > -0.5"], "original": {}},
        count=400,
    ),
    "5 clusters": define_design(simulate_clusters, 1.5, CLUSTERED, count=5, rows=200),
    "100 clusters": define_design(simulate_clusters, 0.3, CLUSTERED, count=100, spread=1),
    "30 clusters, the largest 400 times the smallest": define_design(
        simulate_clusters, 0.8, CLUSTERED, count=30, rows=2_000, spread=6
    ),
    "5 of 40 unequal clusters treated": define_design(
        simulate_clusters, 1.5, CLUSTERED, count=40, spread=2, treatment=0.125
    ),
    "40 by 8 clusters": define_design(simulate_two_way, 0.4, {"se": "cluster(g + t)"}, first=40, second=8),
    "lognormal sampling weights": define_design(simulate_rows, 0.4, {"weights": "w"}, count=200, weights=1.0),
    "panel weighted by population": define_design(simulate_panel, 1.5, {**PANEL, "weights": "w"}, treated=20),
    "panel, staggered adoption": define_design(simulate_panel, 1.0, PANEL, treated=10, units=20, is_staggered=True),
    "60 pairs of clusters, pair effects": define_design(
        simulate_pairs, 0.6, {"fixed_effects": "pair", **CLUSTERED}, count=60, size=4
    ),
    "20 pairs of rows, pair effects": define_design(
        simulate_pairs, 1.2, {"fixed_effects": "pair", "se": "robust"}, count=20, size=1
    ),
    "`2sls`, 60 rows": define_design(simulate_instruments, 0.5, {"estimator": IV}, strength=40, count=60, rows=60),
    **{
        f"`{method}`, 25 clusters": define_design(
            simulate_instruments,
            0.5,
            {"estimator": {"method": method, **TWO_INSTRUMENTS}, **CLUSTERED},
            strength=20,
            count=25,
            instruments=2,
        )
        for method in ("2sls", "liml", "gmm")
    },
    **{
        f"`{method}`, 16 clusters": define_design(
            simulate_nonlinear, 0.8, {"estimator": method, **CLUSTERED}, link=link, count=16, is_cluster_level=True
        )
        for method, link in (("logit", "logit"), ("probit", "probit"), ("negbin", "count"))
    },
    "`logit`, average effect, 80 rows": define_design(
        simulate_nonlinear,
        1.0,
        {"estimator": "logit", "effect": "average"},
        special.expit(1) - 0.5,
        link="logit",
        count=80,
        rows=80,
    ),
    "`poisson`, 30 clusters of lognormal exposure": define_design(
        simulate_nonlinear,
        0.7,
        {"estimator": {"method": "poisson", "exposure": "size"}, **CLUSTERED},
        link="count",
        count=30,
        is_cluster_level=True,
        exposure=1.0,
    ),
    "`probit`, fixed effect in groups of 20": define_design(
        simulate_small_groups, 0.5, {"estimator": "probit", **FIXED_EFFECT}, size=20, link="probit"
    ),
    **{
        f"`{name}`, 15 clusters": define_design(
            simulate_clusters, 1.0, {"estimator": estimator, **CLUSTERED}, count=15, rows=300, spread=1.5, treatment=0.4
        )
        for name, estimator in (("mixed", MIXED), ("quantile", "quantile"), ("robust", "robust"))
    },
    **{
        f"`{method}`, 200 rows": define_design(simulate_rows, 0.3, {"estimator": method}, count=200)
        for method in ("quantile", "robust")
    },
    "`heckman`, about 32 treated": define_programme("heckman", 0.7, **TWO_INSTRUMENTS),
    **{
        f"`{method}`, about 32 treated": define_programme(method, **settings)
        for method, settings in {
            "did": {"before": "earlier"},
            "nearest_neighbor": {},
            "radius": {"caliper": 0.1},
            "stratified": {},
            "kernel": {},
            "local_linear": {},
            "ipw": {},
            "doubly_robust": {},
        }.items()
    },
    "`before_after`, about 32 treated": define_design(
        simulate_programme,
        1.0,
        {"estimator": {"method": "before_after", "before": "earlier"}, "covariates": [], "original": {}},
    ),
}
