"""Detection of expressions that code one variable in the same units, so that their effects can be pooled."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from multiverse.core.arrays import group_indices_by_code
from multiverse.core.dataset import Column
from multiverse.expressions.recodings import list_mean_items
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.families import get_clipped_operand
from multiverse.specification.resolution import ResolvedModel

_MIN_LINK_AGREEMENT = 0.5
"""The agreement from which two functions of the same columns are codings of one variable."""
_MIN_GROUP_AGREEMENT = 0.15
"""Below this, two are different contrasts whatever links them, such as the factors of a factorial design."""

type ColumnEvaluator = Callable[[Node], Column]
type CodingKey = tuple[Node, Node, bool, frozenset[Node]]
"""Representatives of the outcome and the treatment; whether the effect has the treatment; and its other factors."""


@dataclass(frozen=True)
class _Coding:
    """Expressions that are equal but for clipping and filling. `sources` are their texts before substitution."""

    nodes: list[Node]
    sources: set[Node]
    get_column: Callable[[], Column]
    data_columns: frozenset[Node]
    items: frozenset[Node]
    """The items of which it is a score, if any."""
    units: str | None
    """None if no other expression is known to share its units."""


def compute_coding_keys(
    models: Sequence[ResolvedModel],
    original_models: Sequence[Sequence[ResolvedModel]],
    evaluate: ColumnEvaluator,
    standardize: bool,
) -> list[CodingKey]:
    """Return a key for each of `models`, which is equal where they differ at most in codings of the same units.

    `original_models` has the models of each original. Codings that tell two originals apart are kept apart.
    """
    representatives: dict[tuple[str, Node], Node] = {}
    for role in ("outcome", "treatment", "effect"):
        sources = defaultdict(set)
        for resolved in models:
            for node, source in _list_expressions(resolved, role).items():
                sources[node].add(source)
        original_nodes = [{*_list_expressions(resolved, role) for resolved in group} for group in original_models]
        for nodes in _group_expressions(sources, evaluate, role if standardize else None):
            is_ambiguous = len({frozenset(used.intersection(nodes)) for used in original_nodes} - {frozenset()}) > 1
            representatives |= {(role, node): node if is_ambiguous else nodes[0] for node in nodes}
    return [
        (
            representatives["outcome", resolved.model.outcome],
            representatives["treatment", resolved.model.treatment],
            resolved.model.effect is None or resolved.model.treatment in resolved.model.effect.factors,
            frozenset(representatives["effect", node] for node in _list_expressions(resolved, "effect")),
        )
        for resolved in models
    ]


def _list_expressions(resolved: ResolvedModel, role: str) -> dict[Node, Node]:
    """Return the expressions in `role`, each with its text before substitution. The effect's omit the treatment."""
    model = resolved.model
    if role != "effect":
        return {getattr(model, role): resolved.choices[role].value}
    written = resolved.choices[role].value if model.effect else None
    sources = {resolved.variables(node): node for node in written.factors} if isinstance(written, Term) else {}
    factors = model.effect.factors if model.effect else ()
    return {node: sources.get(node, node) for node in factors if node != model.treatment}


def _group_expressions(
    sources: Mapping[Node, set[Node]], evaluate: ColumnEvaluator, standardized_role: str | None
) -> list[list[Node]]:
    """Partition the keys of `sources` into codings of one variable in the same units."""
    if len(sources) < 2:
        return [[node] for node in sources]
    nodes_by_base = defaultdict(list)
    for node in sources:
        # There may be thousands of means of items, and they are related by their items alone.
        is_binary = not list_mean_items(node) and evaluate(node).is_binary
        nodes_by_base[node if is_binary else node.rewrite_nodes(_remove_alteration), is_binary].append(node)
    codings = []
    for (base, is_binary), nodes in nodes_by_base.items():
        get_column = partial(evaluate, nodes[0])
        is_categorical = not list_mean_items(base) and get_column().is_categorical
        is_standardized = standardized_role == "outcome" or (standardized_role == "treatment" and not is_binary)
        items = _find_items(base, allows_sum=is_standardized)
        units = "sd" if is_standardized else "0/1" if is_binary else "item" if items else None
        node_sources = {*sources[node] for node in nodes}
        data_columns = frozenset(base.find_columns())
        codings.append(_Coding(nodes, node_sources, get_column, data_columns, items, None if is_categorical else units))
    return [[*codings[index].nodes for index in group] for group in _group_codings(codings)]


def _group_codings(codings: Sequence[_Coding]) -> list[list[int]]:
    """Return the connected groups of related codings, dissolving any in which two contradict each other.

    Two arms are each a recode of "any arm", and must not be pooled through it.
    """
    indices_by_column, first_with_item = defaultdict(list), dict[object, int]()
    links = []
    for index, coding in enumerate(codings):
        for data_column in coding.data_columns if coding.units else ():
            indices_by_column[coding.units, data_column].append(index)
        links += [
            (index, first_with_item.setdefault((coding.units, item), index)) for item in coding.items if coding.units
        ]
    for indices in indices_by_column.values():
        plain = [index for index in indices if not codings[index].items]
        links += [
            (a, b)
            for a in plain
            for b in indices
            if (b > a or codings[b].items) and _are_related(codings[a], codings[b])
        ]
    edges = np.array(links, np.intp).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), tuple(edges)), (len(codings),) * 2)
    groups = [
        members.tolist() for _, members in group_indices_by_code(csgraph.connected_components(graph, directed=False)[1])
    ]
    partition = []
    for group in groups:
        is_consistent = all(
            _compute_agreement(codings[a], codings[b]) >= _MIN_GROUP_AGREEMENT
            for a in group
            if not codings[a].items
            for b in group
            if b > a or codings[b].items
        )
        partition += [group] if is_consistent else [[index] for index in group]
    return partition


def _are_related(first: _Coding, second: _Coding) -> bool:
    """Return whether two codings that share a data column measure one variable."""
    has_same_source = bool(first.sources & second.sources) or first.data_columns == second.data_columns
    return first.units != "item" and has_same_source and _compute_agreement(first, second) >= _MIN_LINK_AGREEMENT


def _compute_agreement(first: _Coding, second: _Coding) -> float:
    """Return the rank correlation of two codings, or 1 for two nested conditions."""
    values = np.array([first.get_column().values, second.get_column().values])
    a, b = values[:, np.isfinite(values).all(axis=0)]
    if not len(a) or not np.ptp(a) or not np.ptp(b):
        return 0.0
    if not (first.get_column().is_binary and second.get_column().is_binary):
        a, b = pd.Series(a).rank().to_numpy(), pd.Series(b).rank().to_numpy()
    elif (a <= b).all() or (a >= b).all():
        return 1.0
    return float(np.corrcoef(a, b)[0, 1])


def _remove_alteration(node: Node) -> Node:
    """Return the operand of `node` if it only clips or fills some values, which keeps their units."""
    return node.args[0] if node.op in ("fill_missing", "I") else get_clipped_operand(node) or node


def _find_items(node: Node, allows_sum: bool) -> frozenset[Node]:
    """Return the items of a mean such as `(a + b + c) / 3`, or of a sum if `allows_sum`; otherwise none."""
    if node.op == "row_mean" or (node.op == "row_sum" and allows_sum):
        return frozenset(node.positional_args)
    is_divided = node.op == "/" and node.args[1].op == "number"
    items = (node.args[0] if is_divided else node).flatten_operands("+")
    is_mean = is_divided and node.args[1].value == len(items)
    has_items = len(set(items)) > 1 and all(len(set(item.find_columns())) == 1 for item in items)
    return frozenset(items if has_items and (is_mean or allows_sum) else ())
