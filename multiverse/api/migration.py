"""Migration of a record from results format 1, which adds keys and columns and changes no stored number."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from multiverse.analysis.results_table import build_categorical
from multiverse.analysis.verdicts import decide_verdict
from multiverse.core.arrays import factorize_columns
from multiverse.core.estimator_info import EstimatorInfo
from multiverse.core.record import FORMAT_VERSION, INSTRUMENT_COLUMNS, Record
from multiverse.core.validation import ErrorCollector
from multiverse.engine.study import get_estimator_infos
from multiverse.estimators.linear.normal_theory import build_normal_theory_estimators
from multiverse.estimators.registry import BUILT_IN_ESTIMATORS
from multiverse.specification.decisions import read_space
from multiverse.specification.placeholders import Placeholder
from multiverse.specification.requests import Request, read_requests, resolve_requests
from multiverse.specification.resolution import ModelResolver
from multiverse.specification.rules import read_rules
from multiverse.specification.source import parse_source
from multiverse.specification.space import Option

type _Entry = dict[str, Any]


def migrate_record(record: Record) -> Record:
    """Return `record` in the current format."""
    if record.summary["format"] == FORMAT_VERSION:
        return record
    spec = _StoredSpec(record.spec_text) if record.spec_text else None
    table = _migrate_table(record, spec)
    summary: Any = {"format": FORMAT_VERSION, "conventions": 1}
    summary |= {key: value for key, value in record.summary.items() if key != "format"}
    summary["ensembles"] = [_migrate_ensemble(entry, table) for entry in summary["ensembles"]]
    summary["contrast_tests"] = []
    if spec:
        original_ids = list(dict.fromkeys(entry["original"]["spec_id"] for entry in summary["requests"]))
        summary["requests"] = [
            _migrate_request(
                entry, spec.find_request(original_ids.index(entry["original"]["spec_id"]), entry["name"]), record
            )
            for entry in summary["requests"]
        ]
    return Record(table, summary, record.spec_text)


class _StoredSpec:
    """The models of a stored spec, without their conditions, since `each(...)` would need the data."""

    def __init__(self, text: str) -> None:
        source = replace(parse_source(text, "the stored spec", Path()), is_format_1=True)
        data = source.content.get("data")
        has_only_moments = isinstance(data, dict) and data.get("n") is not None
        estimators = BUILT_IN_ESTIMATORS | (build_normal_theory_estimators(0) if has_only_moments else {})
        infos = get_estimator_infos(estimators, is_format_1=True)
        built_in_names = {name for info in infos.values() for name in (info.name, *info.aliases)}
        infos |= {
            name: EstimatorInfo(name, (), default_covariance_kind="classical", unhashed_covariance_kind="classical")
            for name in _iterate_estimator_names(source.content)
            if name.lower() not in built_in_names
        }
        space = read_space(source, infos)
        originals = read_rules(space, infos, source.error_collector).originals
        self.decisions = tuple(
            replace(decision, options=tuple(map(_remove_conditions, decision.options))) for decision in space.decisions
        )
        requests = tuple(map(_remove_conditions, read_requests(space, infos, source.error_collector)))
        space = replace(space, decisions=self.decisions, requests=requests)
        self.resolver = ModelResolver(space.always, infos["ols"])
        # The run passed these checks, which would now fail for the stand-ins of custom estimators.
        self.requests = [
            resolve_requests(replace(space, requests=(option,)), codes[:, None], self.resolver, ErrorCollector(""))
            for codes in originals.T
            for option in requests
        ]
        self.request_count = len(requests)

    def find_se_method(self, option_names: Mapping[str, str]) -> str:
        """Return the formula of the model with `option_names`, by decision, and otherwise the first options."""
        options = [
            _find_by_name(decision.options, option_names[decision.name])
            if decision.name in option_names
            else decision.options[0]
            for decision in self.decisions
        ]
        return self.resolver.resolve_model(options).se_option.kind

    def find_request(self, original_index: int, name: str) -> Request:
        """Return the request `name` against the original at `original_index`."""
        start = original_index * self.request_count
        return _find_by_name([*resolved for resolved in self.requests[start : start + self.request_count]], name)


def _find_by_name[Named: (Option, Request)](candidates: Sequence[Named], name: str) -> Named:
    """Return the candidate called `name`, or else the one from which `each(...)` expanded it."""
    matches = (candidate for candidate in candidates if f"{name}: ".startswith(f"{candidate.name}: "))
    return max(matches, key=lambda candidate: len(candidate.name))


def _remove_conditions(option: Option) -> Option:
    leaves_one_out = any(
        isinstance(choice.value, Placeholder) and choice.value.call.op == "each_but"
        for choice in option.choices.values()
    )
    return replace(
        option,
        series=option.name if leaves_one_out else None,
        choices={key: choice for key, choice in option.choices.items() if choice.kind != "condition"},
        replacements={key: _remove_conditions(other) for key, other in option.replacements.items()},
    )


def _iterate_estimator_names(content: Any, is_estimator: bool = False) -> Iterator[str]:
    """Yield every text under an `estimator` key, which includes the names of custom estimators."""
    if isinstance(content, dict):
        for key, value in content.items():
            yield from _iterate_estimator_names(value, is_estimator or key == "estimator")
    elif isinstance(content, list):
        for value in content:
            yield from _iterate_estimator_names(value, is_estimator)
    elif is_estimator and content:
        yield content


def _migrate_table(record: Record, spec: _StoredSpec | None) -> pd.DataFrame:
    table = record.table.copy(deep=False)
    columns_by_successor: dict[str, dict[str, Any]] = {
        "weight": {"family": build_categorical(np.zeros(len(table), np.int8), [""])}
    }
    if spec:
        columns_by_successor["n"] = {
            "se_method": _build_se_methods(record, spec),
            "std_error_conventional": table["std_error"],
            "p_value_conventional": table["p_value"],
        }
    if any("first_stages" in entry for entry in record.summary["ensembles"]):
        columns_by_successor["ensemble"] = dict.fromkeys(INSTRUMENT_COLUMNS, np.nan)
    for successor, columns in columns_by_successor.items():
        for name, values in columns.items():
            # Format 1 allowed a decision to have one of these names.
            if name not in table:
                table.insert(list(table).index(successor), name, values)
    return table


def _build_se_methods(record: Record, spec: _StoredSpec) -> Any:
    names = [
        decision.name
        for decision in spec.decisions
        if decision.name in record.decisions
        and any(option.choices.keys() & {"se", "estimator"} for option in decision.options)
    ]
    codes = np.array([pd.factorize(record.table[name])[0] for name in names]).reshape(len(names), len(record.table))
    first_rows, indices = factorize_columns(codes)
    methods = [spec.find_se_method({name: record.table[name].iloc[row] for name in names}) for row in first_rows]
    return build_categorical(indices, methods)


def _migrate_ensemble(stored: _Entry, table: pd.DataFrame) -> _Entry:
    rows = table[(table["ensemble"] == stored["group"]) & (table["status"] == "ok")]
    se_method = next(iter(rows["se_method"][rows["is_original"]]), None) if "se_method" in rows else None
    entry = {"comparison_groups": [], **_migrate_intervals(stored, se_method, stored.get("independent", False))}
    entry |= {"estimator_test": None, "families": {}, "headline": None}
    if inference := entry.get("inference"):
        entry["inference"] = {"adjusted_across": 1, **inference}
    if stages := entry.get("first_stages"):
        entry["first_stages"] = {"undefined": stages["k"] - int(rows["first_stage_f"].notna().sum()), **stages}
    if instruments := entry.get("instruments"):
        tested_count = 0 if instruments["share_ar_unbounded"] is None else instruments["sampled"]
        entry["instruments"] = {"ar_tested": tested_count, **instruments}
    return entry


def _migrate_intervals(value: Any, original_se_method: str | None, is_independent: bool) -> Any:
    """Return a copy of `value` in which each interval and update has the keys of format 2."""
    if isinstance(value, list):
        return [_migrate_intervals(item, original_se_method, is_independent) for item in value]
    if not isinstance(value, dict):
        return value
    entry = {key: _migrate_intervals(item, original_se_method, is_independent) for key, item in value.items()}
    if isinstance(entry.get("se"), str) and ("std_error" in entry or "draws" in entry):
        entry["se"] = re.sub(r"^cluster\(", "cr1(", entry["se"])
    if {"std_error", "conf_low", "df"} <= entry.keys():
        is_bound = entry.get("se") == "perfect-correlation bound" and entry.get("k") != 1
        is_bound |= entry.get("original_is_published", False) and not is_independent and 0 < entry["lambda"] < 1
        entry |= {"interval_method": "bound" if is_bound else "wald", "interval_shape": "bounded"}
    if "mean_std_error" in entry:
        entry |= {"mean_interval_method": entry["interval_method"], "mean_interval_shape": "bounded"}
    if "original_is_published" in entry:
        entry["path"]["interval_shape"] = ["bounded"] * len(entry["path"]["lambda"])
        is_fitted = not entry["original_is_published"]
        entry["original_se_method"] = original_se_method if is_fitted else None
        entry["original_std_error_conventional"] = entry["original_std_error"] if is_fitted else None
        entry["original_p_value_conventional"] = entry["original_interval"]["p_value"] if is_fitted else None
    return entry


def _migrate_request(stored: _Entry, request: Request, record: Record) -> _Entry:
    has_difference = stored["difference"] is not None
    entry: Any = {
        **dict.fromkeys(("expect", "show", "test")),
        "series": request.name if stored["name"].startswith(f"{request.name}: ") and request.series else None,
        "other_units": request.changes_units,
        "changed_comparison": None,
        **_migrate_model(stored, request.alternative.se_option.kind, record),
        "original": _migrate_model(stored["original"], request.original.se_option.kind, record),
        "difference_interval_method": "wald" if has_difference else None,
        "difference_interval_shape": "bounded" if has_difference else None,
    }
    return {**entry, "verdict": decide_verdict(entry, record.summary["alpha"])}


def _migrate_model(stored: _Entry, se_method: str, record: Record) -> _Entry:
    first_stage_f = record.table["first_stage_f"][record.table["spec_id"] == stored["spec_id"]].dropna()
    return {
        "first_stage_f": float(first_stage_f.iloc[0]) if len(first_stage_f) else None,
        **stored,
        "interval_method": "wald",
        "interval_shape": "bounded",
        "se_method": se_method,
        "std_error_conventional": stored["std_error"],
        "p_value_conventional": stored["p_value"],
        **dict.fromkeys(("ar_low", "ar_high", "ar_p_value", "ar_shape", "overidentification_p_value")),
        "is_significant": stored["p_value"] is not None and stored["p_value"] < record.summary["alpha"],
    }
