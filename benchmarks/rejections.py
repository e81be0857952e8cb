"""Size and power of the joint tests, and of the test that estimators differ, at the 5% level.

Run `python -m benchmarks.rejections [replications] [substring of a design's name ...]`. It prints the tables of
docs/validation.md.
"""

import sys
import zlib
from functools import partial

from benchmarks.coverage import estimate_rates, run_design
from benchmarks.designs import DESIGNS, define_design, simulate_programme, simulate_rows

DRAW_COUNT = 39
JOINT_TESTS = [
    ("400 rows", None),
    ("100 clusters", None),
    ("first-stage F near 100", None),
    ("30 rows", None),
    ("10 equal clusters", None),
    ("20 unequal clusters", None),
    ("panel, 4 of 40 units treated", None),
    ("20 by 20 clusters", None),
    ("`logit`, 16 clusters", None),
    ("10 equal clusters", "wild"),
    ("10 equal clusters", "permutation"),
    *(
        (name, "score")
        for name in (
            "400 rows",
            "missing values and subsamples",
            "30 rows",
            "6 treated of 100",
            "10 equal clusters",
            "20 unequal clusters",
            "panel, 4 of 40 units treated",
            "20 pairs of rows, pair effects",
            "`logit`, 16 clusters",
            "`negbin`, 16 clusters",
            "`poisson`, 30 clusters of lognormal exposure",
        )
    ),
]
ESTIMATORS = {
    "ols": "ols",
    "ipw": "ipw",
    "doubly_robust": "doubly_robust",
    "did": {"method": "did", "before": "earlier"},
}


def check_joint_tests(name, method, effect, replication):
    """Return whether each test rejects. A `method` of None leaves the choice to the design."""
    inference = {"draws": DRAW_COUNT} | ({"method": method} if method else {})
    seed = [zlib.crc32(name.encode()), 1, replication]
    results = run_design(DESIGNS[name], effect, seed, inference=inference, seed=replication, requests={})
    (ensemble,) = results.summary["ensembles"]
    outcomes = {test_name: test["p_value"] <= 0.05 for test_name, test in ensemble["tests"].items()}
    outcomes["familywise"] = results.table["p_adjusted"].min() <= 0.05
    return outcomes | {"multiplier": ensemble["inference"]["method"] == "multiplier"}


def check_estimator_test(bias, replication):
    """Return whether the estimators differ, where the treated's earlier outcome is shifted by `bias`."""

    def simulate(rng, effect):
        frame = simulate_programme(rng, effect, rows=400)
        return frame.assign(earlier=frame["earlier"] + bias * frame["d"])

    spec = {"estimator": ESTIMATORS, "covariates": {"always": "x0", "optional": "x1"}, "original": {}, "requests": {}}
    (ensemble,) = run_design(define_design(simulate, 1.0, spec), 1.0, [2, replication]).summary["ensembles"]
    return {"rejects": ensemble["estimator_test"]["p_value"] < 0.05}


def check_share_bound(true_count, replication):
    """Return the score test's bound, and whether it is too high, where `true_count` of 8 outcomes have an effect."""

    def simulate(rng, effect):
        frame = simulate_rows(rng, 0.0, count=400)
        noise = frame["y"].to_numpy() + rng.normal(size=(8, len(frame)))
        return frame.assign(
            **{f"y{index}": noise[index] + effect * (index < true_count) * frame["d"] for index in range(8)}
        )

    inference = {"method": "score", "draws": DRAW_COUNT}
    spec = {"outcome": [f"y{index}" for index in range(8)], "ensemble": {"by": "estimator"}, "inference": inference}
    overrides = {"original": {"outcome": "y0"}, "requests": {}, "seed": replication}
    (ensemble,) = run_design(define_design(simulate, 0.5, spec), 0.5, [3, replication], **overrides).summary[
        "ensembles"
    ]
    bound = ensemble["inference"]["min_share_with_effect"]
    return {"bound": bound, "exceeds": bound > true_count / 8 + 1e-9}


def main(replications=1_000, *name_filters):
    replications, columns = int(replications), ["median", "share_significant", "mean_z", "max_t", "familywise"]
    print(f"| design | method | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 2) + "|")
    for name, method in JOINT_TESTS:
        if not name_filters or any(substring in name for substring in name_filters):
            size = estimate_rates(partial(check_joint_tests, name, method, 0.0), replications, -1)
            power = estimate_rates(
                partial(check_joint_tests, name, method, DESIGNS[name].effect), replications // 5, -1
            )
            label = f"`{method}`" if method else f"default: multiplier in {size['multiplier']:.0%}"
            cells = (f"{100 * size[key]:.1f} ({100 * power[key]:.0f}) |" for key in columns)
            print(f"| {name} | {label} |", *cells, flush=True)
    if not name_filters or "estimators" in name_filters:
        for bias, count in ((0.0, replications), (0.5, replications // 5)):
            rate = estimate_rates(partial(check_estimator_test, bias), count, -1)["rejects"]
            print(f"Four estimators, one biased by {bias}: {rate:.1%} reject.")
    if not name_filters or "share" in name_filters:
        for true_count in (0, 4):
            rates = estimate_rates(partial(check_share_bound, true_count), replications, -1)
            print(f"True share {true_count / 8}: mean bound {rates['bound']:.2f}, too high in {rates['exceeds']:.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
