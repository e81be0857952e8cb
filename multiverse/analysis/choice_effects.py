"""Effects of the analytic choices on an ensemble's estimates."""

import numpy as np

from multiverse.analysis.instruments import find_significant_models
from multiverse.core.arrays import Ints, factorize_columns
from multiverse.core.summary import ChoiceEffects, Overturn
from multiverse.engine.fit_results import FitResults
from multiverse.meta_analysis.choice_effects import ChoiceMatrix, compute_choice_effects, find_minimal_changes
from multiverse.specification.enumerated_space import EnumeratedSpace
from multiverse.specification.space import Space


def summarize_choices(
    fits: FitResults,
    space: Space,
    enumerated: EnumeratedSpace,
    spec_indices: Ints,
    original_index: int | None,
    is_filtered: bool,
) -> tuple[ChoiceEffects, list[Overturn]]:
    """Return each choice's influence, and the fewest changes that overturn the original."""
    options = space.option_names
    codes, spec_indices = _include_duplicates(enumerated, spec_indices, is_filtered)
    estimates = fits.estimate[spec_indices]
    overturn: list[Overturn] = []
    if original_index is not None:
        is_significant = find_significant_models(fits, spec_indices, space.settings.alpha)
        ids = fits.specifications.ids[spec_indices]
        overturn = find_minimal_changes(
            ChoiceMatrix(options, space.split_item_codes(codes)), estimates, is_significant, ids, original_index
        )
    for row, decision in enumerate(space.decisions):
        if decision.kind != "se" or len(decision.options) < 2:
            continue
        # Where exclusions tie `se` to another decision, it would be credited with that one's effect.
        first, model_indices = factorize_columns(np.delete(codes, row, axis=0))
        if np.allclose(estimates, estimates[first][model_indices], 1e-9, 0):
            codes, estimates = codes.take(first, axis=1), estimates[first]
            codes[row] = 0
    is_sample = enumerated.counts["not_drawn"] != 0
    return compute_choice_effects(ChoiceMatrix(options, space.split_item_codes(codes)), estimates, is_sample), overturn


def _include_duplicates(enumerated: EnumeratedSpace, spec_indices: Ints, is_filtered: bool) -> tuple[Ints, Ints]:
    """Return every combination of options that resolves to these specifications, and each one's specification index."""
    codes = enumerated.codes.take(spec_indices, axis=1)
    if not len(enumerated.duplicate_of):
        return codes, spec_indices
    is_included = np.isin(enumerated.duplicate_of, spec_indices)
    if not is_included.any():
        return codes, spec_indices
    if is_filtered:
        for selected_codes, duplicate_codes in zip(codes, enumerated.duplicate_codes, strict=True):
            is_included &= np.isin(duplicate_codes, selected_codes)
    return (
        np.hstack([codes, enumerated.duplicate_codes.compress(is_included, axis=1)]),
        np.concatenate([spec_indices, enumerated.duplicate_of[is_included]]),
    )
