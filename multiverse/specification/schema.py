"""The schema of a spec, which validates plain settings and leaves decisions to `options`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails

from multiverse.core.errors import suggest_name, truncate_text
from multiverse.core.snippets import format_yaml
from multiverse.core.validation import ErrorCollector, KeyPath


def _annotate_schema(description: str, *alternatives: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"description": description, "anyOf": [*alternatives, {"type": "null"}]})


def _annotate_decision(description: str, option: dict[str, Any]) -> WithJsonSchema:
    return _annotate_schema(description, *_list_decision_schemas(option))


def _list_decision_schemas(option: dict[str, Any]) -> list[dict[str, Any]]:
    return [option, {"type": "array", "items": option}, {"type": "object", "additionalProperties": option}]


def _annotate_decision_mapping(description: str, option: dict[str, Any]) -> WithJsonSchema:
    return _annotate_schema(
        description, {"type": "object", "additionalProperties": {"anyOf": _list_decision_schemas(option)}}
    )


def _build_string_validator(convert: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


_TEXT = {"type": ["string", "number", "boolean", "null"]}
_TERMS = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}
_MAPPING = {"type": "object"}
_MAPPINGS = {"type": "array", "items": _MAPPING}
_ESTIMATOR = {"anyOf": [_TEXT, {"type": "object", "required": ["method"]}]}
_INFERENCE_SWITCHES: dict[str, Any] = {"true": {}, "yes": {}, "false": None, "no": None, "none": None}
_TO_LOWER, _TO_UPPER, _TO_LIST = (
    _build_string_validator(str.lower),
    _build_string_validator(str.upper),
    _build_string_validator(lambda text: [text]),
)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class DataSettings(_Section):
    """Where the data are, and how to read them where the file is ambiguous. Rows count from 1."""

    path: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    separator: (
        Annotated[
            str,
            Field(min_length=1, max_length=1),
            _build_string_validator(lambda text: "\t" if text in ("tab", "\\t") else text),
        ]
        | None
    ) = None
    decimal: Literal[".", ","] | None = None
    header_row: Annotated[int, Field(ge=1)] | None = None
    first_row: Annotated[int, Field(ge=2)] | None = None
    last_row: Annotated[int, Field(ge=2)] | None = None
    missing_values: Annotated[
        tuple[str | None, ...], _TO_LIST, _annotate_schema("Codes that mean missing.", _TERMS)
    ] = ()
    day_first: bool | None = None
    correlations: Annotated[
        Any, _annotate_schema("A correlation or covariance matrix, or its file.", _TEXT, _MAPPING, {"type": "array"})
    ] = None
    n: Annotated[int, Field(ge=3)] | None = None
    covariances: bool = False


class SimulationSettings(_Section):
    """A model to draw data from."""

    n: Annotated[int, Field(ge=3)] = 500
    replications: Annotated[int, Field(ge=2, le=1_000_000)] = 1_000
    effect: float | None = None
    correlations: Annotated[
        Any, _annotate_schema("Of jointly normal variables.", _TEXT, _MAPPING, {"type": "array"})
    ] = None
    groups: dict[str, Annotated[int, Field(ge=1, le=10_000_000)]] = {}
    equations: Annotated[dict[str, str], _annotate_schema("Each variable from earlier ones and noise.", _MAPPING)] = {}


class CovariateSettings(_Section):
    """Covariates: fixed, optional, and alternatives."""

    always: Annotated[Any, _annotate_schema("Terms in every model.", _TERMS)] = None
    optional: Annotated[
        Any, _annotate_schema("Terms or named blocks, each in or out.", _TEXT, {"type": "array"}, _MAPPING)
    ] = None
    sets: Annotated[Any, _annotate_decision("Hand-picked covariate sets.", _TERMS)] = None
    one_of: Annotated[dict[str, Any], _annotate_decision_mapping("Each key is a decision among terms.", _TERMS)] = {}
    min_optional: Annotated[int, Field(ge=0)] = 0
    max_optional: Annotated[int, Field(ge=0)] | None = None


class EnsembleSettings(_Section):
    """How estimates are pooled."""

    tau2: Annotated[Literal["DL", "EE", "HE", "HS", "SJ", "ML", "REML", "EB", "PM"], _TO_UPPER] = "DL"
    weights: Annotated[
        Literal["precision", "design", "equal", "instrument_strength", "precision_and_strength"], _TO_LOWER
    ] = "precision"
    update_weight: Annotated[
        Any,
        Field(alias="lambda"),
        _annotate_schema(
            "The original's weight.", {"enum": ["published", "joint"]}, {"type": "number", "minimum": 0, "maximum": 1}
        ),
    ] = "published"
    by: Annotated[
        tuple[str, ...] | None, _TO_LIST, _annotate_schema("Decisions that get separate ensembles.", _TERMS)
    ] = None


class InferenceSettings(_Section):
    """Joint tests of no effect in any specification."""

    method: Annotated[Literal["bootstrap", "multiplier", "permutation", "score", "wild"] | None, _TO_LOWER] = None
    draws: Annotated[int, Field(ge=1, le=1_000_000)] = 1_000
    strata: Annotated[Any, _annotate_schema("Groups within which to shuffle or resample.", _TERMS)] = None
    cluster: Annotated[Any, _annotate_schema("The units that were assigned or sampled.", _TEXT)] = None
    direction: Annotated[Literal["positive", "negative"] | None, _TO_LOWER] = None
    family: Annotated[
        tuple[str, ...], _TO_LIST, _annotate_schema("Decisions across which p-values are adjusted too.", _TERMS)
    ] = ()


class Benchmark(_Section):
    """A known effect, such as an experiment's."""

    value: float
    when: dict[str, Any] = {}


class Prior(_Section):
    """A normal prior on the effect."""

    mean: float
    sd: Annotated[float, Field(gt=0)]


class PublishedResult(_Section):
    """An original that is known from its paper alone."""

    estimate: float
    std_error: Annotated[float, Field(gt=0)]
    when: dict[str, Any] = {}


class Settings(_Section):
    """A multiverse spec."""

    model_config = ConfigDict(title="multiverse spec")

    title: str = ""
    data: Annotated[DataSettings, _build_string_validator(lambda path: {"path": path})] = Field(
        default_factory=DataSettings
    )
    outcome: Annotated[Any, _annotate_decision("The dependent variable: an expression.", _TEXT)] = None
    treatment: Annotated[Any, _annotate_decision("The variable whose effect is studied: an expression.", _TEXT)] = None
    effect: Annotated[Any, _annotate_decision("coefficient, average, or term(a:b) for another term's.", _TEXT)] = None
    covariates: Annotated[
        CovariateSettings, BeforeValidator(lambda value: value if isinstance(value, dict) else {"always": value})
    ] = Field(default_factory=CovariateSettings)
    estimator: Annotated[Any, _annotate_decision("A method's name, or {method: ..., its settings}.", _ESTIMATOR)] = None
    sample: Annotated[Any, _annotate_decision("A condition, all, each(x) or each_but(x).", _TEXT)] = None
    filters: Annotated[
        dict[str, Any], _annotate_decision_mapping("Each key is a decision among conditions.", _TEXT)
    ] = {}
    variables: Annotated[
        dict[str, Any], _annotate_decision_mapping("Each key names an expression, or several codings.", _TEXT)
    ] = {}
    fixed_effects: Annotated[Any, _annotate_decision("none, or categories to absorb: state + region:year.", _TEXT)] = (
        None
    )
    weights: Annotated[Any, _annotate_decision("none, or an expression.", _TEXT)] = None
    se: Annotated[
        Any,
        _annotate_decision(
            "robust, cluster(a) or cluster(a + b), which are corrected in small designs; or one formula: classical, "
            "ml, hc0 to hc3, hc2_bm, cr1(a), cr2(a) or jackknife(a).",
            _TEXT,
        ),
    ] = None
    missing: Annotated[Any, _annotate_decision("Which rows a model uses.", {"enum": ["per_model", "common"]})] = None
    choices: Annotated[dict[str, Any], _annotate_schema("Each key is a decision among sets of changes.", _MAPPING)] = {}
    exclude: Annotated[Any, _annotate_schema("Rules; what matches one is left out.", _MAPPING, _MAPPINGS)] = None
    original: Annotated[
        Any, _annotate_schema("The manuscript's choices, or {estimate, std_error}.", _MAPPING, _MAPPINGS)
    ] = None
    ensemble: EnsembleSettings = Field(default_factory=EnsembleSettings)
    inference: Annotated[
        InferenceSettings | None,
        _build_string_validator(lambda word: _INFERENCE_SWITCHES.get(word.lower(), {"method": word})),
    ] = None
    requests: Annotated[
        dict[str, Any], _annotate_schema("A reviewer's alternatives to the original, by name.", _MAPPING)
    ] = {}
    prior: Annotated[dict[str, Any], _annotate_schema("{mean, sd}, or several by name.", _MAPPING)] = {}
    benchmark: Annotated[
        Any, _annotate_schema("A known effect, or a list of {when, value}.", _TEXT, _MAPPING, _MAPPINGS)
    ] = None
    pre_programme: Annotated[
        str | None, _annotate_schema("An earlier outcome, on which there must be no effect.", _TEXT)
    ] = None
    shrink: Annotated[
        Any, _annotate_schema("A prior for the winner's curse: eef, or {shares, sds}.", _TEXT, _MAPPING)
    ] = None
    simulate: SimulationSettings | None = None
    standardize: bool = False
    draw: Annotated[int, Field(ge=1)] | None = None
    labels: dict[str, str] = {}
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    seed: Annotated[int, Field(ge=0)] = 0


def validate_section[Section: _Section](
    section: type[Section], content: dict[str, Any], key_path: KeyPath, error_collector: ErrorCollector
) -> Section | None:
    """Validate `content`, recording and dropping invalid keys so that the others are still checked."""
    content = _drop_null_values(section, content)
    while True:
        try:
            return section.model_validate(content)
        except ValidationError as error:
            details = error.errors()
        for detail in details:
            error_collector.add_error((*key_path, *detail["loc"]), _describe_error(section, detail))
        if any(
            info.is_required()
            for name, info in section.model_fields.items()
            for detail in details
            if detail["loc"][0] == name
        ):
            return None
        for detail in details:
            content = _drop_key_path(content, detail["loc"])


def parse_data_settings(raw_settings: Mapping[str, Any]) -> DataSettings:
    """Validate `data` settings that were passed with `--read` instead of in a spec."""
    error_collector = ErrorCollector("--read")
    settings = validate_section(DataSettings, dict(raw_settings), (), error_collector)
    error_collector.raise_errors()
    assert settings is not None, "no setting is required"
    return settings


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a spec file, for editors."""
    schema = Settings.model_json_schema()
    for key, shorthand in (("data", {"type": "string"}), ("covariates", _TERMS), ("inference", _TEXT)):
        schema["properties"][key] = {"anyOf": [shorthand, schema["properties"][key]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _get_section_keys(section: type[_Section]) -> dict[str, type[_Section] | None]:
    """Return the keys of `section`, each with its subsection class or None."""
    return {
        info.alias or name: next(
            (kind for kind in (info.annotation, *get_args(info.annotation)) if kind in _Section.__subclasses__()), None
        )
        for name, info in section.model_fields.items()
    }


def _drop_null_values(section: type[_Section], content: dict[str, Any]) -> dict[str, Any]:
    """Remove the known keys whose value is null, so that their defaults apply."""
    keys = _get_section_keys(section)
    return {
        key: _drop_null_values(subsection, value)
        if (subsection := keys.get(key)) and isinstance(value, dict)
        else value
        for key, value in content.items()
        if value is not None or key not in keys
    }


def _drop_key_path(content: dict[str, Any], key_path: KeyPath) -> dict[str, Any]:
    key, *subpath = key_path
    if subpath and isinstance(content.get(str(key)), dict):
        return content | {str(key): _drop_key_path(content[str(key)], tuple(subpath))}
    return {name: value for name, value in content.items() if name != key}


def _describe_error(section: type[_Section], detail: ErrorDetails) -> str:
    *parents, key = map(str, detail["loc"])
    received = truncate_text(detail["input"], 40)
    if detail["type"] == "extra_forbidden":
        if not parents and section is Settings and key in _MISPLACED_KEYS:
            value = detail["input"]
            if key == "cluster" and isinstance(value, list):
                value = " + ".join(map(str, value))
            return f"unknown key here. Write `{_MISPLACED_KEYS[key].format(truncate_text(format_yaml(value), 200))}`."
        if parent_sections := [
            name
            for name, subsection in _get_section_keys(section).items()
            if subsection and key in _get_section_keys(subsection)
        ]:
            return f"unknown key here. It belongs indented under {' or '.join(parent_sections)}."
        if parents and key in _get_section_keys(section):
            return "unknown key here. It belongs at the top level."
        for parent in parents:
            section = _get_section_keys(section)[parent] or section
        return f"unknown key. {suggest_name(_KEY_SYNONYMS.get(key.lower(), key), _get_section_keys(section))}"
    if detail["type"] == "missing":
        return "this key is required."
    if detail["type"] in ("model_type", "dict_type"):
        return f"expected `key: value` pairs, not '{received}'."
    if detail["type"] == "literal_error":
        allowed_values = str(detail["ctx"]["expected"]).replace(" or ", ", ").strip("'").split("', '")
        return f"'{received}' is not allowed. {suggest_name(received, allowed_values)}"
    return f"'{received}' is not allowed. {detail['msg'].replace('Input should', 'It must').split(', unable')[0]}."


# Other packages' names for these keys, used for suggestions.
_KEY_SYNONYMS = {
    "controls": "covariates", "y": "outcome", "x": "treatment", "model": "estimator", "subsets": "sample",
    "vcov": "se", "absorb": "fixed_effects", "fe": "fixed_effects",
}  # fmt: skip
# At the top level these are far likelier to describe the model than `inference` or `simulate`, which have them too.
_MISPLACED_KEYS = {
    "method": "estimator: {}",
    "cluster": "se: cluster({})",
    "groups": "estimator: {{method: mixed, groups: {}}}",
    "instruments": "estimator: {{method: 2sls, instruments: {}}}",
}
