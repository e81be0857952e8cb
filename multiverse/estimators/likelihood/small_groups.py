"""Which of a model's fixed effects and categories have groups so small that estimating them biases a likelihood.

With G groups in n rows, the bias of a binary model's coefficient is of order G/n, and its error of order 1/√n. The
limits here come from simulations of the coverage of 95% intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from multiverse.core.arrays import Floats, Ints, is_nested, renumber_codes
from multiverse.core.design import Design

_MIN_GROUP_COUNT = 10
"""Fewer dummies bias a model no more than as many ordinary covariates."""
_MIN_LARGE_SIZE = 50
_MAX_SMALL_GROUPS_PER_ROOT_ROW = 0.5
_MAX_LARGE_GROUPS_PER_ROOT_ROW = 1.25
_MAX_DUMMY_CELLS = 20_000_000


@dataclass(frozen=True)
class Grouping:
    """The groups of a fixed effect or of a categorical covariate."""

    index: int
    """Among the design's fixed effects, followed by its covariate blocks."""
    codes: Ints

    @property
    def group_count(self) -> int:
        """G."""
        return int(self.codes.max()) + 1

    @property
    def mean_size(self) -> float:
        """The mean number of rows in a group."""
        return len(self.codes) / self.group_count

    def is_small(self, row_count: int) -> bool:
        """Return whether, with `row_count` rows, the bias can be a material share of the standard error."""
        is_large = row_count >= _MIN_LARGE_SIZE * self.group_count
        limit = _MAX_LARGE_GROUPS_PER_ROOT_ROW if is_large else _MAX_SMALL_GROUPS_PER_ROOT_ROW
        return self.group_count >= _MIN_GROUP_COUNT and self.group_count > limit * row_count**0.5


def find_small_groupings(design: Design, row_count: int | None = None) -> list[Grouping]:
    """Return the groupings of `design` with small groups, except those whose dummies a finer one spans.

    With `row_count`, they are those that would be small in a sample of that size.
    """
    candidates = enumerate([*design.fixed_effects, *map(_decode_dummies, design.covariates)])
    groupings = [Grouping(index, codes) for index, codes in candidates if codes is not None]
    small: list[Grouping] = []
    for grouping in sorted(groupings, key=lambda grouping: -grouping.group_count):
        if grouping.is_small(row_count or design.row_count) and not any(
            is_nested(finer.codes, grouping.codes) for finer in small
        ):
            small.append(grouping)
    return small


def _decode_dummies(block: Floats) -> Ints | None:
    """Return the groups for which `block` has dummies, or None if it holds other values or too few columns."""
    if len(block) + 1 < _MIN_GROUP_COUNT or not ((block == 0) | (block == 1)).all() or block.sum(axis=0).max() > 1:
        return None
    return renumber_codes((np.arange(1, len(block) + 1) @ block).astype(np.intp))


def has_constant_weights(design: Design, groups: Ints) -> bool:
    """Return whether the weights of `design`, if it has any, are the same throughout each of `groups`."""
    if design.weights is None:
        return True
    means = np.bincount(groups, design.weights) / np.bincount(groups)
    return bool(np.allclose(design.weights, means[groups], rtol=1e-6, atol=0))


def can_condition(design: Design, groupings: Sequence[Grouping]) -> bool:
    """Return whether conditioning on the first of the small `groupings` removes a logit's bias."""
    if len(groupings) > 1 or not has_constant_weights(design, groupings[0].codes):
        return False
    level_count = sum(int(codes.max()) for codes in _list_crossed_effects(design, groupings[0]))
    return level_count * design.row_count <= _MAX_DUMMY_CELLS


def build_conditional_design(design: Design, grouping: Grouping) -> Design:
    """Return `design` with `grouping` as its only fixed effect, and the others as its first covariates."""
    dummies = [
        (np.arange(1, codes.max() + 1)[:, None] == codes).astype(float)
        for codes in _list_crossed_effects(design, grouping)
    ]
    blocks = enumerate(design.covariates, len(design.fixed_effects))
    covariates = [*dummies, *(block for index, block in blocks if index != grouping.index)]
    return replace(design, covariates=covariates, fixed_effects=[grouping.codes], covariate_derivatives=None)


def _list_crossed_effects(design: Design, grouping: Grouping) -> list[Ints]:
    return [codes for codes in design.fixed_effects if not is_nested(grouping.codes, codes)]
