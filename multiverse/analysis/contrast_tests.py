"""Tests across ensembles: that no arm has an effect, and that the levels of a moderator have the same one."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from multiverse.analysis.covariance import compute_weighted_sums, needs_hotelling
from multiverse.core.arrays import Ints, factorize_columns, group_indices_by_code
from multiverse.core.record import WEAK_FIRST_STAGE_F
from multiverse.core.summary import ContrastTest, EstimatorTest
from multiverse.engine.fit_results import FitResults
from multiverse.engine.study import Study
from multiverse.meta_analysis.equality_test import run_equality_test, run_zero_test
from multiverse.specification.expansion import MAX_CONTRAST_LEVELS
from multiverse.specification.grouping import ContrastSet


def run_contrast_tests(study: Study, fits: FitResults, ok_indices: Ints) -> tuple[list[ContrastTest], list[str]]:
    """Return a test for each family of each set of contrasts among `ok_indices`, and a warning for each omitted one."""
    grouping, alpha = study.grouping, study.space.settings.alpha
    if fits.is_format_1 or not grouping.contrast_sets:
        return [], []
    members = {
        ensemble: ok_indices[indices]
        for ensemble, indices in group_indices_by_code(grouping.ensemble_indices[ok_indices])
    }
    tests: list[ContrastTest] = []
    warnings = []
    for contrast_set in grouping.contrast_sets:
        ensembles = [index for index in contrast_set.ensembles if index in members]
        if not 2 <= len(ensembles) <= MAX_CONTRAST_LEVELS:
            continue
        for family, levels in _match_specifications(study, contrast_set, [members[index] for index in ensembles]):
            instrumented = fits.select_instrumented_models(np.concatenate(levels))
            if not (fits.first_stage_f[instrumented] >= WEAK_FIRST_STAGE_F).all():
                warnings.append(
                    f"The levels of {contrast_set.variable} are not tested against each other in models with "
                    "instruments, because some first stages are weak or undefined."
                )
                continue
            originals = [indices[study.enumerated.is_original[indices]] for indices in levels]
            tests.append(
                {
                    "kind": contrast_set.kind,
                    "variable": contrast_set.variable,
                    "group": contrast_set.name,
                    "family": family,
                    "ensembles": [grouping.names[index] for index in ensembles],
                    "k": len(levels[0]),
                    **_test_levels(fits, levels, contrast_set.kind, alpha),
                    "original": _test_levels(fits, originals, contrast_set.kind, alpha)
                    if all(map(len, originals))
                    else None,
                }
            )
    return tests, list(dict.fromkeys(warnings))


def _match_specifications(
    study: Study, contrast_set: ContrastSet, levels: Sequence[Ints]
) -> Iterator[tuple[str, list[Ints]]]:
    """Yield each family's name, and at each level its specifications whose other choices every level has."""
    spec_indices, grouping = np.concatenate(levels), study.grouping
    other_decisions = [
        index
        for index, decision in enumerate(study.space.decisions)
        if not any(
            choice.contrast
            and (choice.contrast.kind, str(choice.contrast.variable)) == (contrast_set.kind, contrast_set.variable)
            for option in decision.options
            for choice in option.choices.values()
        )
    ]
    names, name_codes = np.unique(grouping.family_names, return_inverse=True)
    families = name_codes[grouping.family_indices[spec_indices]]
    keys = factorize_columns(np.vstack([families, study.enumerated.codes[np.ix_(other_decisions, spec_indices)]]))[1]
    level_codes = np.repeat(np.arange(len(levels)), list(map(len, levels)))
    is_shared = np.isin(keys, reduce(np.intersect1d, (keys[level_codes == level] for level in range(len(levels)))))
    for family in dict.fromkeys(families[is_shared].tolist()):
        is_selected = is_shared & (families == family)
        yield str(names[family]), [spec_indices[is_selected & (level_codes == level)] for level in range(len(levels))]


def _test_levels(fits: FitResults, levels: Sequence[Ints], kind: str, alpha: float) -> EstimatorTest:
    """Test the levels' plain means. Weights that differed by level would turn a model's bias into a contrast."""
    spec_indices, counts = np.concatenate(levels), np.array(list(map(len, levels)))
    sums = compute_weighted_sums(fits, spec_indices, alpha, np.repeat(np.diag(1 / counts), counts, axis=1))
    if kind == "arms":
        return run_zero_test(sums, needs_hotelling(fits, spec_indices, len(levels)))
    return run_equality_test(sums, range(len(levels)), needs_hotelling(fits, spec_indices, len(levels) - 1))
