"""The evaluation of expressions on a data set."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np

from multiverse.core.arrays import Bools, Floats
from multiverse.core.dataset import Column, Dataset, ParseIssueCode
from multiverse.core.errors import truncate_text
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.functions import get_definition
from multiverse.expressions.recodings import compute_date_arithmetic, list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.specification.model import Role

MAX_LEVELS = 1_000
MAX_DUMMY_CELLS = 500_000_000


class Evaluator:
    """A caching evaluator of expressions on the whole data set."""

    def __init__(
        self, dataset: Dataset, day_first: bool | None, overrides: Mapping[Node, Column] | None = None
    ) -> None:
        """Create an evaluator in which `overrides` replaces the values of some expressions, as in a permutation."""
        self.dataset = dataset
        self.day_first = day_first
        self.overrides = dict(overrides or {})
        self._cache = dict(self.overrides)
        self._missing_masks: dict[Node, Bools | None] = {}
        self.warnings = dict.fromkeys(dataset.warnings)

    def __call__(self, node: Node) -> Column:
        """Return the expression's value in every row."""
        column = self.evaluate_column(node)
        return column if column.values.ndim else replace(column, values=np.full(self.dataset.row_count, column.values))

    def get_missing_mask(self, node: Node) -> Bools | None:
        """Return the rows in which `node` is missing, or None if there are none."""
        if node not in self._missing_masks:
            items = list_mean_items(node)
            masks = [mask for mask in map(self.get_missing_mask, items) if mask is not None]
            self._missing_masks[node] = np.any(masks, axis=0) if masks else None if items else self(node).missing_mask
        return self._missing_masks[node]

    def copy_with_overrides(self, overrides: Mapping[Node, Column]) -> Evaluator:
        """Return an evaluator with further `overrides` and separate warnings.

        It reuses the cached values that do not depend on `overrides`, and never changes this evaluator.
        """
        derived = Evaluator(self.dataset, self.day_first, {**self.overrides, **overrides})
        cache = self._cache.copy()  # Another thread may add entries during the iteration.
        if overrides:
            cache = {
                node: column for node, column in cache.items() if overrides.keys().isdisjoint(node.iterate_nodes())
            }
        derived._cache = cache | derived.overrides
        return derived

    def check_role(self, node: Node, role: Role) -> None:
        """Raise SpecValidationError unless the values of `node` are valid for `role`."""
        if role == "number" and list_mean_items(node):
            for item in node.args:
                self.evaluate_numbers(item)
            return
        column = self(node)
        if role == "condition":
            self.evaluate_condition(node)
        elif role in ("binary", "count"):
            if (self.evaluate_numbers(node) < 0).any() or (role == "binary" and not column.is_binary):
                constraint = "0 or 1" if role == "binary" else "0 or more"
                raise SpecValidationError(
                    f"{truncate_text(node)} must be {constraint} for one of the estimators. Recode it, or pair each "
                    "estimator with its own outcome and treatment under `choices`.",
                    node.key_path,
                )
        elif role == "category" or (role == "factor" and column.is_categorical and not column.parse_issue):
            self.check_category_labels(node)
            if role == "factor":
                self._check_dummy_count(node)
        else:
            self.evaluate_numbers(node)
            if role == "factor" and len(column.labels) > 2 and set(column.levels[1]) <= set(column.labels):
                self.warnings[
                    f"{node} has a label for each value, but enters as a number. For categories, write C({node})."
                ] = None

    def list_distinct_values(self, node: Node) -> list[Node]:
        """Return the distinct values of an expression, as constants."""
        column = self(node)
        self.check_category_labels(node)
        values = column.levels[1]
        if not 1 <= len(values) <= MAX_LEVELS:
            message = (
                f"{truncate_text(node)} has {len(values):,} values, and each() takes 1 to {MAX_LEVELS:,}. Group them "
                "first."
            )
            raise SpecValidationError(message, node.key_path)
        if column.kind == "date":
            return [Node("string", value=str(np.datetime64(int(day), "D"))) for day in np.unique(np.floor(values))]
        texts = [column.labels.get(value) for value in values]
        if None not in texts and len(set(texts)) == len(texts):
            return [Node("string", value=str(text)) for text in texts]
        return [Node("number", value=float(value)) for value in values]

    def depends_on_single_precision(self, node: Node) -> bool:
        """Return whether a comparison must read some of the inputs of `node` as the decimals that were typed."""
        return any(column.decimal_values is not column.values for column in self._find_inputs(node).values())

    def _find_inputs(self, node: Node) -> dict[Node, Column]:
        inputs = (
            descendant
            for descendant in node.iterate_nodes()
            if descendant.op in ("column", "number") or descendant in self.overrides
        )
        return {descendant: self.evaluate_column(descendant) for descendant in inputs}

    def evaluate_in_decimals(self, node: Node) -> Column:
        """Evaluate an operand of a comparison. Regressors keep their stored values, which other programs use too."""
        if not self.depends_on_single_precision(node):
            return self.evaluate_column(node)
        inputs = {
            descendant: replace(column, values=column.decimal_values)
            for descendant, column in self._find_inputs(node).items()
        }
        return Evaluator(self.dataset, self.day_first, inputs).evaluate_column(node)

    def evaluate_column(self, node: Node) -> Column:
        """Return the value of `node`, which is 0-dimensional for a constant or a summary."""
        if node not in self._cache:
            try:
                with np.errstate(all="ignore"):
                    column = self._compute_column(node)
            except SpecValidationError as error:
                raise SpecValidationError(str(error), error.key_path or node.key_path) from None
            # The subsets of a few items can number thousands, and each is quick to compute again.
            if list_mean_items(node):
                return column
            self._cache[node] = column
        return self._cache[node]

    def _compute_column(self, node: Node) -> Column:
        op = node.op
        if op == "column":
            return self.dataset.columns[str(node.value)]
        if op == "number":
            return Column(np.array(float(node.value)))
        if op == "NA":
            return Column(np.array(np.nan))
        if op == "string":
            return Column(np.array(0.0), "text", {0.0: str(node.value)})
        if op in ("+", "-") and (result := compute_date_arithmetic(self, node)):
            return result
        definition = get_definition(node)
        if definition.evaluate:
            return definition.evaluate(self, node)
        if definition.kernel:
            return self._apply_kernel(node, definition.kernel)
        if definition.expand:
            return self.evaluate_column(definition.expand(node))
        raise AssertionError(f"{op}(...) must be resolved before evaluation; got {node}.")

    def _apply_kernel(self, node: Node, kernel: Callable[..., Any]) -> Column:
        """Apply `kernel` to the arguments of `node`, converting results that are not finite to missing values."""
        operands = [self.evaluate_numbers(arg) for arg in node.args]
        values = np.asarray(kernel(*operands), float)
        if np.isfinite(values).all():
            return Column(values)
        if not node.find_columns():
            raise SpecValidationError(f"{truncate_text(node)} is not a finite number.")
        is_nonfinite = ~np.isfinite(values) & ~np.isnan(sum(operand * 0 for operand in operands))
        if is_nonfinite.any():
            self.warnings[
                f"{truncate_text(node)} is not finite in {is_nonfinite.sum():,} rows, which count as missing."
            ] = None
        return Column(np.where(np.isfinite(values), values, np.nan))

    def evaluate_numbers(self, node: Node) -> Floats:
        """Return the values of `node`, raising unless they are numbers."""
        column = self.evaluate_column(node)
        if column.kind == "number" and node.op != "C":
            return column.values
        if column.kind == "date":
            explanation = f'is a date. Compare it, as in {node} >= "2020-01-01", or as a covariate write C({node}).'
        elif node.op in ("C", "string"):
            explanation = "is not a number, and one is needed here."
        else:
            example = Node("string", value=min(column.labels.values(), key=len, default="")[:200])
            explanation = f"is text, and a number is needed here. Compare it, as in {node} == {example}."
        raise SpecValidationError(column.parse_issue or f"{truncate_text(node)} {explanation}", node.key_path)

    def evaluate_condition(self, node: Node) -> Floats:
        """Return the values of `node`, raising unless each is 0, 1 or missing."""
        values = self.evaluate_numbers(node)
        if not self.evaluate_column(node).is_binary:
            raise SpecValidationError(
                f"{truncate_text(node)} is not true or false. Write a condition, such as {truncate_text(node)} > 0.",
                node.key_path,
            )
        return values

    def check_category_labels(self, node: Node) -> None:
        """Warn about labels of `node` that look like errors in the data."""
        column = self.evaluate_column(node)
        if column.parse_issue and column.parse_issue.code is ParseIssueCode.STRAY_TEXT:
            self.warnings[f"{column.parse_issue.cause} Each value counts as a category."] = None
        spellings: dict[str, str] = {}
        for label in column.labels.values() if column.kind == "text" else ():
            if (
                first_spelling := spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
            ) != label:
                self.warnings[
                    f"{truncate_text(node)} has both '{truncate_text(first_spelling)}' and '{truncate_text(label)}', "
                    "which count as different categories. If they are one, correct the data."
                ] = None
                break

    def _check_dummy_count(self, node: Node) -> None:
        codes, values = self(node).levels
        is_identifier = len(values) > max(100, 0.9 * (codes >= 0).sum())
        if is_identifier or len(values) > min(MAX_LEVELS, MAX_DUMMY_CELLS // len(codes)):
            remedy = "To control for it, move it to `fixed_effects`, which needs `se` too."
            if len(values) > 0.9 * (codes >= 0).sum():  # As a fixed effect it would drop nearly every row.
                remedy = "Nearly every row has its own, as with an identifier. Remove it."
            raise SpecValidationError(
                f"{truncate_text(node)} has {len(values):,} categories, too many to enter as dummies. {remedy}",
                node.key_path,
            )
