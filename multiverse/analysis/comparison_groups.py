"""The treated and comparison rows of a treatment that is a condition."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from multiverse.core.arrays import Bools, Ints, factorize_columns, group_indices_by_code
from multiverse.core.errors import truncate_text
from multiverse.core.summary import ComparisonGroup
from multiverse.design.samples import SampleSelector
from multiverse.engine.batch import Batch
from multiverse.engine.fit_results import FitResults
from multiverse.engine.planning import separate_fits
from multiverse.expressions.syntax_tree import COMPARISONS, Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Model

_MAX_LISTED_LEVELS = 8
_CONDITION_OPERATORS = (*COMPARISONS, "in", "not", "and", "or", "missing")
_NEGATED_COMPARISONS = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def describe_comparisons(fits: FitResults, spec_indices: Ints) -> list[ComparisonGroup]:
    """Return each distinct pair of treated and comparison groups among the fitted `spec_indices`."""
    models = fits.specifications.list_models(spec_indices)
    if all(resolved.model.treatment.op not in _CONDITION_OPERATORS for resolved in models):
        return []
    counts = Counter[tuple[str, str, str]]()
    for batch_index, members in group_indices_by_code(fits.batch_indices[spec_indices]):
        # A fit that failed in a stack belongs to a later batch.
        is_selected = np.zeros(len(fits.is_ok), bool)
        is_selected[spec_indices[members]] = True
        counts += _count_batch(fits.batches[batch_index], fits.samples, is_selected)
    return _list_groups(counts)


def find_comparison_groups(
    batches: Iterable[Batch], samples: SampleSelector, is_selected: Bools
) -> list[ComparisonGroup]:
    """Return each distinct pair of treated and comparison groups among the selected specifications."""
    return _list_groups(sum((_count_batch(batch, samples, is_selected) for batch in batches), Counter()))


def _count_batch(batch: Batch, samples: SampleSelector, is_selected: Bools) -> Counter[tuple[str, str, str]]:
    is_used = np.bincount(batch.fit_indices, is_selected[batch.spec_indices]) > 0
    parts = batch.partition_fits(np.where(is_used, batch.model_indices, -1)) if batch.is_stack else [batch]
    return sum((_count_comparisons(part, samples, is_selected) for part in parts), Counter())


def _list_groups(counts: Counter[tuple[str, str, str]]) -> list[ComparisonGroup]:
    return [
        {"treatment": treatment, "treated": treated, "comparison": comparison, "k": count}
        for (treatment, treated, comparison), count in counts.most_common()
    ]


def _count_comparisons(batch: Batch, samples: SampleSelector, is_selected: Bools) -> Counter[tuple[str, str, str]]:
    """Count the treatment, treated group and comparison group of the selected fits of a batch with one model."""
    model, counts = batch.model, Counter[tuple[str, str, str]]()
    fits = batch.fit_indices[is_selected[batch.spec_indices]]
    if model.treatment.op not in _CONDITION_OPERATORS or not len(fits):
        return counts
    # What holds for the most rows that a fit of a stack can have, and for the fewest, holds for every fit.
    term_sets = [batch.required_terms, [*batch.required_terms, *batch.terms]][: 1 + batch.is_stack]
    row_sets = [samples.select_rows(model, samples.find_eligible_rows(model, terms)).rows for terms in term_sets]
    indices = [i for i, term in enumerate(batch.terms) if _is_rival_indicator(term, model.treatment, samples)]
    included = batch.included[indices].take(fits, axis=1)
    first, pattern = factorize_columns(included)
    for index, count in zip(first, np.bincount(pattern), strict=True):
        indicators = [batch.terms[i].factors[0] for i in np.compress(included[:, index], indices).astype(int)]
        (treated, comparison), *others = {
            tuple(_describe_groups(model, indicators, rows, samples)) for rows in row_sets
        }
        if others:
            parts = separate_fits(batch, samples, np.bincount(fits, minlength=len(batch.estimands)) > 0)
            return sum((_count_comparisons(part, samples, is_selected) for part in parts), Counter())
        counts[str(model.treatment), treated, comparison] += int(count)
    return counts


def _is_rival_indicator(term: Term, treatment: Node, samples: SampleSelector) -> bool:
    """Return whether `term` is a 0/1 covariate computed from the treatment's own columns."""
    node = term.factors[0]
    return (
        len(term.factors) == 1
        and node.op in _CONDITION_OPERATORS
        and set(node.find_columns()) <= set(treatment.find_columns())
        and samples.evaluator(node).is_binary
    )


def _describe_groups(model: Model, indicators: Sequence[Node], rows: Ints, samples: SampleSelector) -> Iterator[str]:
    """Describe the treated rows, and then the comparison rows."""
    treatment = model.treatment
    is_treated = samples.evaluator(treatment).values[rows] == 1
    for is_member, condition in ((is_treated, treatment), (~is_treated, _negate_condition(treatment))):
        if condition is not treatment and model.estimator.info.is_treated_only:
            yield "the same group before the treatment"
            continue
        group_rows, other_rows = rows[is_member], rows[~is_member]
        for indicator in indicators:
            values = samples.evaluator(indicator).values
            if not len(other_rows) or np.ptp(values[other_rows]):
                continue
            # Rows of one group that have an intercept of their own take no part in the contrast.
            is_shared = values[group_rows] == values[other_rows[0]]
            if is_shared.any() and not is_shared.all():
                retained = indicator if values[other_rows[0]] else _negate_condition(indicator)
                group_rows, condition = group_rows[is_shared], Node("and", (condition, retained))
        if len(group_rows):
            yield f"rows where {_list_levels(treatment, group_rows, samples) or condition}"
        else:
            yield "no rows"


def _negate_condition(condition: Node) -> Node:
    if condition.op in _NEGATED_COMPARISONS:
        return Node(_NEGATED_COMPARISONS[condition.op], condition.args)
    return condition.args[0] if condition.op == "not" else Node("not", (condition,))


def _list_levels(treatment: Node, rows: Ints, samples: SampleSelector) -> str | None:
    """List the values that the treatment's only column takes in `rows`, unless that could disclose a row."""
    nodes = set(treatment.find_columns())
    if len(nodes) != 1:
        return None
    (node,) = nodes
    column = samples.evaluator(node)
    codes, levels = column.levels
    if column.kind == "date" or len(levels) > _MAX_LISTED_LEVELS or (codes[rows] < 0).any():
        return None
    present = np.flatnonzero(np.bincount(codes[rows]))
    if np.bincount(codes[codes >= 0])[present].min() < 2:
        return None
    *texts, last = (
        f'"{truncate_text(column.labels[value], 200)}"' if value in column.labels else f"{value:.15g}"
        for value in levels[present]
    )
    return f"{node} is {', '.join(texts)} or {last}" if texts else f"{node} is {last}"
