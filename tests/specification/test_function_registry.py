"""The conformance test for every registered expression function."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from multiverse.codegen.expressions import Translator
from multiverse.codegen.python import list_helpers
from multiverse.core.dataset import Column, Dataset
from multiverse.core.validation import SpecValidationError
from multiverse.design.evaluation import Evaluator
from multiverse.expressions.definitions import MissingRule
from multiverse.expressions.functions import FUNCTIONS
from multiverse.expressions.parser import parse_tree
from multiverse.expressions.terms import parse_expression

# Every combination of observed and missing arguments, within the domain of every function.
DATA = pd.DataFrame(
    product([0.5, 2.0, 7.0, np.nan], [1.0, 3.0, np.nan], [4.0, 6.0, np.nan], [0.0, 1.0, np.nan]),
    columns=["x0", "x1", "x2", "flag"],
)
CALLS = [
    pytest.param(definition, count, id=f"{name}/{count}")
    for name, definition in FUNCTIONS.items()
    if definition.templates or definition.expand or name in ("each", "each_but")
    for count in range(definition.required_count, len(definition.parameters) + 1)
]
"""The functions that scripts compute. `test_data_preparation.py` has those whose values they read."""


def list_arguments(definition, count):
    constants = {"probability": ["0.3", "0.6"], "count": ["3", "2"], "condition": ["flag"]}
    return [
        constants[parameter.kind].pop(0) if parameter.kind in constants else f"x{index}"
        for index, parameter in enumerate(definition.parameters[:count])
    ]


def create_evaluator():
    columns = {name: Column(DATA[name].to_numpy()) for name in DATA}
    return Evaluator(Dataset(columns, len(DATA), list(DATA)), None)


def compute_expected_missing(missing_rule, arguments):
    is_missing = DATA[[name for name in arguments if name in DATA]].isna().to_numpy()
    if missing_rule is MissingRule.SELECTED:
        return is_missing[:, 0] | np.where(DATA[arguments[0]] == 1, is_missing[:, 1], is_missing[:, 2])
    return {
        MissingRule.ANY: is_missing.any(axis=1),
        MissingRule.ALL: is_missing.all(axis=1),
        MissingRule.NEVER: np.zeros(len(DATA), bool),
    }[missing_rule]


def run_python_translation(node, evaluator):
    code = Translator(evaluator, "python", {name: name for name in DATA}).translate_value(node)
    namespace = {"np": np, "pd": pd, "df": DATA.astype("Float64")}
    exec("\n".join([*list_helpers(code), f"df['result'] = {code}"]), namespace)
    return namespace["df"]["result"].to_numpy(float, na_value=np.nan)


@pytest.mark.parametrize(("definition", "count"), CALLS)
def test_function_conforms_to_its_definition(definition, count):
    arguments = list_arguments(definition, count)
    text = f"{definition.name}({', '.join(arguments)})"
    for spelling in (definition.name, *definition.aliases):
        assert parse_tree(f"{spelling}({','.join(arguments)})").text == text
    if definition.name in ("each", "each_but"):
        with pytest.raises(SpecValidationError, match="must be a whole option"):
            parse_expression(text, ())
        return
    node, evaluator = parse_expression(text, ()), create_evaluator()

    actual = evaluator(node)

    np.testing.assert_array_equal(np.isnan(actual.values), compute_expected_missing(definition.missing_rule, arguments))
    np.testing.assert_allclose(run_python_translation(node, evaluator), actual.values, rtol=1e-12)
    assert actual.is_binary == definition.returns_boolean
    assert (len(actual.levels[1]) == 1) == definition.is_summary
    if definition.is_linear:
        assert pd.Series(actual.values).corr(DATA["x0"]) == pytest.approx(1, rel=1e-12)
    for language in ("r", "stata"):
        code = Translator(evaluator, language, {name: name for name in DATA}).translate_value(node)
        if definition.is_summary and language == "stata":
            assert float(code.strip("()")) == actual.values[0]
        else:
            assert all(name in code for name in arguments if name in DATA)


@pytest.mark.parametrize("definition", FUNCTIONS.values(), ids=FUNCTIONS)
def test_argument_count_outside_the_declared_range_is_refused(definition):
    has_maximum = not definition.parameters[-1].is_repeated
    for count in (definition.required_count - 1, len(definition.parameters) + 1)[: 1 + has_maximum]:
        with pytest.raises(SpecValidationError, match=rf"takes .* not {count}"):
            parse_tree(f"{definition.name}({', '.join(['x0'] * count)})")


def test_derived_evaluator_recomputes_only_what_depends_on_an_override():
    evaluator = create_evaluator()
    column, dependent, independent = (parse_expression(text, ()) for text in ("x0", "2 * x0", "2 * x1"))
    cached_dependent, cached_independent = evaluator(dependent), evaluator(independent)

    derived = evaluator.copy_with_overrides({column: Column(DATA["x2"].to_numpy())})

    np.testing.assert_array_equal(derived(dependent).values, 2 * DATA["x2"])
    assert derived(independent) is cached_independent
    assert evaluator(dependent) is cached_dependent


def test_derived_evaluator_keeps_overrides_and_has_separate_warnings():
    column, logarithm = (parse_expression(text, ()) for text in ("x0", "log(x0)"))
    evaluator = create_evaluator().copy_with_overrides({column: Column(-DATA["x0"].to_numpy())})

    derived = evaluator.copy_with_overrides({})

    assert np.isnan(derived(logarithm).values).all()
    assert derived.warnings
    assert not evaluator.warnings
