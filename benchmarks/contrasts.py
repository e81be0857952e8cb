"""Size and power, at the 5% level, of the tests of arms, moderators, joint requests and several outcomes.

Run `python -m benchmarks.contrasts [replications] [substring of a design's name ...]`. It prints a table of
docs/validation.md.
"""

import sys
import warnings
import zlib
from functools import partial

import numpy as np

import multiverse as mv
from benchmarks.coverage import estimate_rates
from benchmarks.designs import build_frame, draw_clusters

DESIGNS = {
    "300 rows": (300, 300, 0.0, [1, 1, 1], 0.5),
    "60 rows, arms of 6, 12 and 42": (60, 60, 0.0, [7, 2, 1], 1.5),
    "18 clusters": (18, 360, 0.0, [1, 1, 1], 1.5),
    "40 unequal clusters, arms of 4, 8 and 28": (40, 400, 3.0, [7, 2, 1], 1.5),
    "400 clusters, 8 arms": (400, 800, 0.0, [1] * 8, 0.7),
}
"""Units, rows, spread of the units' sizes, relative sizes of the arms, and the effect for power."""
OUTCOMES = ["y", "y1", "y2", "y3"]


def simulate_trial(rng, name, effect):
    """Return a heteroskedastic trial in which arm 1 shifts `y`, and also changes the slope of `d` on `moderated`."""
    count, rows, spread, shares, _ = DESIGNS[name]
    g = draw_clusters(count, rows, spread)
    arm = rng.permutation(np.repeat(np.arange(len(shares)), np.multiply(shares, count) // sum(shares)))[g]
    frame, signal = build_frame(rng, g, arm=arm, d=rng.normal(size=len(g)))
    shared = signal + 0.7 * rng.normal(size=count)[g]
    frame[OUTCOMES] = (shared + rng.normal(size=(len(OUTCOMES), len(g))) * np.sqrt(0.7 + 0.3 * arm)).T
    frame["moderated"] = frame["y"] + frame["d"] * (0.3 + effect * (arm == 1))
    return frame.assign(y=frame["y"] + effect * (arm == 1))


def check_tests(name, effect, replication):
    """Return whether each test rejects."""
    frame = simulate_trial(np.random.default_rng([zlib.crc32(name.encode()), replication]), name, effect)
    se = "robust" if DESIGNS[name][0] == DESIGNS[name][1] else "cluster(g)"

    def run_spec(**spec):
        with warnings.catch_warnings(action="ignore", category=mv.MultiverseWarning):
            shared = {"covariates": {"optional": ["x0"]}, "se": se, "seed": replication}
            return mv.run(shared | spec, data=frame, jobs=1)

    def rejects_contrast(results):
        return results.summary["contrast_tests"][0]["p_value"] < 0.05

    inference = {"draws": 39, "family": ["outcome", "treatment"], "method": "score"}
    arms = run_spec(outcome=OUTCOMES, treatment="arms(arm, reference=0)", inference=inference)
    slope = {"outcome": "moderated", "treatment": "d"}
    requests = {"joint": {"outcome": "y", "test": "C(arm)"}, "half": {"restrict": "g % 2 == 0"}}
    levels = run_spec(**slope, effect="by(C(arm))")
    joint, half = run_spec(**slope, requests=requests).summary["requests"]
    return {
        "arms": rejects_contrast(arms),
        "by": rejects_contrast(levels),
        "each": rejects_contrast(run_spec(**slope, sample="each(arm)")),
        "request": joint["p_value"] < 0.05,
        "familywise": arms.table["p_adjusted"].min() <= 0.05,
        "half": half["verdict"] != "similar",
    }


def main(replications=1_000, *name_filters):
    columns = ["arms", "by", "each", "request", "familywise"]
    print(f"| design | {' | '.join(columns)} | half |\n" + "| --- " * (len(columns) + 2) + "|")
    for name, (*_, effect) in DESIGNS.items():
        if not name_filters or any(substring in name for substring in name_filters):
            size = estimate_rates(partial(check_tests, name, 0.0), int(replications), -1)
            power = estimate_rates(partial(check_tests, name, effect), int(replications) // 5, -1)
            cells = (f"{100 * size[key]:.1f} ({100 * power[key]:.0f}) |" for key in columns)
            print(f"| {name} |", *cells, f"{100 * size['half']:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
