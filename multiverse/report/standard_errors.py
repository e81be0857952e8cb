"""Descriptions of the small-sample standard errors, beside the conventional ones."""

from typing import NamedTuple


class Correction(NamedTuple):
    """A small-sample formula's name, its source, and the conventional `se` option that it replaces."""

    name: str
    authors: str
    year: int
    conventional_option: str

    @property
    def conventional_name(self) -> str:
        """The name of the formula that other software uses."""
        return f"the conventional formula ({self.conventional_option}, as in Stata and fixest)"

    def __str__(self) -> str:
        return f"{self.name} ({self.authors} {self.year})"


CORRECTIONS = {
    "hc2_bm": Correction("HC2 with adjusted degrees of freedom", "Bell and McCaffrey", 2002, "hc1"),
    "jackknife": Correction("the adjusted cluster jackknife", "Hansen", 2026, "cr1"),
}
"""The small-sample formulas, by their value in the column `se_method`."""
CLASSICAL_FLOOR = Correction(
    "the classical formula, the larger where events are rare", "Angrist and Pischke", 2009, "hc1"
)
