"""Every estimator, by the name that a spec gives it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from multiverse.core.errors import MultiverseError, truncate_text
from multiverse.core.estimator import Estimator
from multiverse.estimators.custom import build_custom_estimator, find_installed_estimators
from multiverse.estimators.iterative.mixed import MIXED, MIXED_WITH_NORMAL_TESTS
from multiverse.estimators.iterative.quantile import QUANTILE
from multiverse.estimators.iterative.robust import ROBUST
from multiverse.estimators.likelihood.conditional import CONDITIONAL_LOGIT
from multiverse.estimators.likelihood.estimator import (
    LOGIT,
    NEGATIVE_BINOMIAL,
    POISSON,
    PROBIT,
    UNCORRECTED_LOGIT,
    UNCORRECTED_NEGATIVE_BINOMIAL,
    UNCORRECTED_PROBIT,
)
from multiverse.estimators.linear.estimator import GMM, LIML, OLS, TWO_STAGE
from multiverse.estimators.reference import iterative, likelihood, linear, small_groups, treatment_effects
from multiverse.estimators.reference.correction import fit_with_correction
from multiverse.estimators.reference.frames import ReferenceFunction
from multiverse.estimators.reference.repeated import repeat_fit
from multiverse.estimators.reference.scaling import fit_on_scaled_columns
from multiverse.estimators.treatment_effects.heckman import HECKMAN
from multiverse.estimators.treatment_effects.panels import BEFORE_AFTER, DID
from multiverse.estimators.treatment_effects.score_estimators import SCORE_ESTIMATORS

# Each estimator, with the independent fit that `show` and `verify` use, or None if it has none.
_REGISTRY: list[tuple[Estimator, ReferenceFunction | None]] = [
    (OLS, linear.fit_ols),
    (TWO_STAGE, linear.fit_two_stage),
    (LOGIT, partial(small_groups.fit_binary_model, "logit")),
    (PROBIT, partial(small_groups.fit_binary_model, "probit")),
    (CONDITIONAL_LOGIT, small_groups.fit_conditional_logit),
    (POISSON, partial(likelihood.fit_glm, "poisson")),
    (NEGATIVE_BINOMIAL, partial(likelihood.fit_glm, "negbin")),
    (MIXED, iterative.fit_mixed),
    (QUANTILE, iterative.fit_quantile),
    (ROBUST, iterative.fit_robust),
    (LIML, linear.fit_liml),
    (GMM, linear.fit_gmm),
    (DID, treatment_effects.fit_did),
    (BEFORE_AFTER, treatment_effects.fit_before_after),
    (HECKMAN, treatment_effects.fit_heckman),
    *(
        (estimator, partial(treatment_effects.fit_score_estimator, estimator.info.name))
        for estimator in SCORE_ESTIMATORS
    ),
]
# The estimators that made results of format 1, where they differ from those above.
_FORMAT_1_REGISTRY: list[tuple[Estimator, ReferenceFunction]] = [
    (UNCORRECTED_LOGIT, partial(likelihood.fit_glm, "logit")),
    (UNCORRECTED_PROBIT, partial(likelihood.fit_glm, "probit")),
    (UNCORRECTED_NEGATIVE_BINOMIAL, partial(likelihood.fit_glm, "negbin")),
    (MIXED_WITH_NORMAL_TESTS, partial(iterative.fit_mixed, use_satterthwaite=False)),
]
BUILT_IN_ESTIMATORS = {estimator.info.name: estimator for estimator, _ in _REGISTRY}
REFERENCE_FUNCTIONS = {estimator.info.name: function for estimator, function in _REGISTRY if function}


def collect_estimators(spec_text: str, custom: Mapping[str, Any] | None) -> dict[str, Estimator]:
    """Return the built-in estimators, the `custom` ones, and those of installed packages that `spec_text` mentions."""
    if custom is not None and not isinstance(custom, Mapping):
        raise MultiverseError(
            f"`estimators` must be a dict from names to functions; got a {type(custom).__name__}. "
            'Pass {"mine": my_function}.'
        )
    infos = [estimator.info for estimator in BUILT_IN_ESTIMATORS.values()]
    reserved_names = {name.lower() for info in infos for name in (info.name, *info.aliases)}
    for name in custom or {}:
        if name.lower() in reserved_names:
            raise MultiverseError(f"'{truncate_text(name)}' is a built-in method. Give your estimator another name.")
    installed = {
        name: entry_point.load()
        for name, entry_point in find_installed_estimators().items()
        if name.lower() in spec_text.lower() and name.lower() not in reserved_names
    }
    definitions = {**installed, **(custom or {})}
    return BUILT_IN_ESTIMATORS | {name: build_custom_estimator(name, value) for name, value in definitions.items()}


def build_format_1_estimators() -> dict[str, Estimator]:
    """Return, by name, the estimators that made results of format 1, where those differ from the built-in ones."""
    return {estimator.info.name: estimator for estimator, _ in _FORMAT_1_REGISTRY}


def is_format_1_estimator(estimator: Estimator) -> bool:
    """Return whether `estimator` is one of those that only results of format 1 use."""
    return estimator in build_format_1_estimators().values()


def get_reference_function(estimator: Estimator) -> ReferenceFunction:
    """Return the function that fits one model of `estimator` again: by a library, or else by the estimator itself."""
    format_1_functions = (function for earlier, function in _FORMAT_1_REGISTRY if earlier == estimator)
    if function := next(format_1_functions, REFERENCE_FUNCTIONS.get(estimator.info.name)):
        return partial(fit_on_scaled_columns, partial(fit_with_correction, function), estimator.info)
    return partial(repeat_fit, estimator)
