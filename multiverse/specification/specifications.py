"""Specifications as arrays of resolved models and covariate masks, and their IDs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd

from multiverse.core.arrays import Array, Bools, Ints, factorize_columns, list_distinct
from multiverse.core.estimator_info import CovarianceSpec
from multiverse.core.validation import SpecValidationError
from multiverse.expressions.syntax_tree import Node
from multiverse.expressions.terms import Term
from multiverse.specification.model import Role
from multiverse.specification.resolution import ModelResolver, ResolvedModel
from multiverse.specification.space import Space

MAX_RESOLVED_MODELS = 100_000


@dataclass(frozen=True)
class Specifications:
    """K specifications in columnar form, with no Python object for each."""

    models: Sequence[ResolvedModel]
    model_indices: Ints
    """(K,)"""
    terms: Sequence[Term]
    included: Bools
    """(terms, K)"""

    def __len__(self) -> int:
        return len(self.model_indices)

    def select_subset(self, indices: Ints) -> Specifications:
        """Return the specifications at `indices`."""
        return Specifications(self.models, self.model_indices[indices], self.terms, self.included.take(indices, axis=1))

    def sample_indices(self, indices: Ints, max_count: int) -> Ints:
        """Return a deterministic sample of at most `max_count` of `indices`.

        IDs are hashes, so the smallest form a random sample that is independent of order.
        """
        if len(indices) <= max_count:
            return indices
        return np.sort(indices[np.argpartition(self.ids[indices], max_count)[:max_count]])

    def find_covariance_variants(self, indices: Ints, is_candidate: Bools) -> Ints:
        """Return for each of `indices` a candidate that differs at most in its standard error, or -1."""
        variant_indices = np.where(is_candidate[indices], indices, -1)
        if (is_unmatched := variant_indices < 0).any():
            candidates, ids = np.flatnonzero(is_candidate), self.fit_ids
            unique_candidates = candidates[~pd.Index(ids[candidates]).duplicated()]
            matches = pd.Index(ids[unique_candidates]).get_indexer(pd.Index(ids[indices[is_unmatched]]))
            variant_indices[is_unmatched] = np.append(unique_candidates, -1)[matches]
        return variant_indices

    def list_models(self, selection: Ints | Bools | slice = slice(None)) -> list[ResolvedModel]:
        """Return the distinct resolved models of the specifications in `selection`."""
        return [self.models[index] for index in list_distinct(self.model_indices[selection])]

    def build_estimator_masks(self, indices: Ints) -> dict[str, Bools]:
        """Return which of `indices` have each `estimator` option that occurs among them."""
        model_indices = self.model_indices[indices]
        used = list_distinct(model_indices)
        names = [self.models[index].get_option_name("estimator") for index in used]
        if len(set(names)) == 1:
            return {names[0]: np.ones(len(indices), bool)}
        positions = np.searchsorted(used, model_indices)
        return {name: (np.array(names, object) == name)[positions] for name in dict.fromkeys(names)}

    @cached_property
    def is_instrumented(self) -> Bools:
        """(K,)"""
        return np.array([resolved.model.estimator.info.is_instrumented for resolved in self.models])[self.model_indices]

    def list_terms(self, index: int) -> list[Term]:
        """Return the covariates of the specification at `index`."""
        return list(compress(self.terms, self.included[:, index]))

    @cached_property
    def fit_ids(self) -> Array:
        """64-bit hashes of everything but the standard error, summed so that term order does not matter."""
        hashes = np.array([_hash_text(resolved.model.text) for resolved in self.models], np.uint64)[self.model_indices]
        for term, is_included in zip(self.terms, self.included, strict=True):
            hashes += is_included * np.uint64(_hash_text(f"covariate: {term}"))
        return hashes

    @cached_property
    def ids(self) -> Array:
        """64-bit hashes of the resolved models."""
        covariance_hashes = list(map(_hash_covariance_option, self.models))
        return np.asarray(self.fit_ids + np.array(covariance_hashes, np.uint64)[self.model_indices])

    def iterate_expressions(self) -> Iterator[tuple[Node, Role]]:
        """Yield every expression that any model uses, with its role."""
        for resolved in self.models:
            yield from resolved.model.iterate_expressions()
            yield from ((factor, "category") for term in resolved.se_option.clusters for factor in term.factors)
        yield from ((factor, "factor") for term in self.terms for factor in term.factors)


def build_from_codes(space: Space, codes: Ints, resolver: ModelResolver) -> Specifications:
    """Build the specifications whose options are the columns of `codes`, of shape (decisions, K)."""
    structural_indices = [
        index for index, decision in enumerate(space.decisions) if not decision.affects_only_covariates
    ]
    first_indices, model_indices = factorize_columns(
        codes[[index for index in structural_indices if len(space.decisions[index].options) > 1]]
    )
    if len(first_indices) > MAX_RESOLVED_MODELS:
        raise SpecValidationError(
            f"the decisions other than covariates make {len(first_indices):,} combinations; the limit is "
            f"{MAX_RESOLVED_MODELS:,}. Remove some options, or fit a smaller random sample with `draw: "
            f"{MAX_RESOLVED_MODELS // 10}`."
        )
    models = [
        resolver.resolve_model(space.decisions[d].options[codes[d, k]] for d in structural_indices)
        for k in first_indices
    ]
    masks_by_term: dict[Term, Bools] = {}
    for index, decision in enumerate(space.decisions):
        if not decision.affects_only_covariates:
            continue
        for code, option in enumerate(decision.options):
            for raw_term in option.terms:
                terms_by_variables = {
                    variables: raw_term.map_factors(variables) for variables in {model.variables for model in models}
                }
                for term in set(terms_by_variables.values()):
                    uses_term = _broadcast_flags(
                        [terms_by_variables[model.variables] == term for model in models], model_indices
                    )
                    masks_by_term[term] = masks_by_term.get(term, False) | ((codes[index] == code) & uses_term)
    return _assemble_specifications(models, model_indices, masks_by_term)


def build_from_models(models: Sequence[ResolvedModel]) -> Specifications:
    """Build one specification for each of `models`, with that model's terms."""
    return _assemble_specifications(models, np.arange(len(models)), {})


def _assemble_specifications(
    models: Sequence[ResolvedModel], model_indices: Ints, masks_by_term: dict[Term, Bools]
) -> Specifications:
    terms = sorted(set(masks_by_term).union(*(model.terms for model in models)))
    included = np.empty((len(terms), len(model_indices)), bool)
    for row, term in zip(included, terms, strict=True):
        row[:] = masks_by_term.get(term, False) | _broadcast_flags(
            [term in model.terms for model in models], model_indices
        )
        row &= _broadcast_flags([model.accepts_term(term) for model in models], model_indices)
    used_indices = np.flatnonzero(included.any(axis=1))
    return Specifications(models, model_indices, [terms[term] for term in used_indices], included[used_indices])


def _broadcast_flags(flags_by_model: list[bool], model_indices: Ints) -> Bools | bool:
    return flags_by_model[0] if len(set(flags_by_model)) == 1 else np.array(flags_by_model, bool)[model_indices]


def _hash_covariance_option(resolved: ResolvedModel) -> int:
    """Return the hash of the `se` option. An ID follows the formula, so these texts must never change."""
    spec = resolved.se_option.spec
    if spec.kind == resolved.model.estimator.info.unhashed_covariance_kind:
        return 0
    hashed_kind = {"cr1": "cluster", "cluster": "adaptive cluster"}.get(spec.kind, spec.kind)
    return _hash_text(f"se: {CovarianceSpec(hashed_kind, spec.clusters)}")


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
