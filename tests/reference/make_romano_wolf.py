"""Writes romano_wolf.csv. Run `python -m tests.reference.make_romano_wolf` with pyfixest and wildboottest installed."""

import pandas as pd

from tests.helpers import ROOT, STAR

OUTCOMES = ["read", "math", "birth_year", "free_lunch", "girl"]


def build_data():
    star = pd.read_csv(STAR).query("school <= 9").dropna(subset=["read", "math", "birth_year", "lunch", "sex"])
    return star.assign(
        small=1.0 * (star["class_type"] == "small"),
        free_lunch=1.0 * (star["lunch"] == "F"),
        girl=1.0 * (star["sex"] == "F"),
    ).reset_index(drop=True)


if __name__ == "__main__":
    import pyfixest as pf

    fits = [pf.feols(f"{outcome} ~ small + teacher_exp", build_data(), vcov="HC1") for outcome in OUTCOMES]
    p_values = pf.rwolf(fits, "small", reps=20_000, seed=1).loc["RW Pr(>|t|)"].to_numpy(float)
    table = pd.DataFrame({"outcome": OUTCOMES, "p_adjusted": p_values})
    table.to_csv(ROOT / "tests" / "reference" / "romano_wolf.csv", index=False)
