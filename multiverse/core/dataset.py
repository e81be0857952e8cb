"""In-memory columns and data sets."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from multiverse.core.arrays import Bools, Floats, Ints
from multiverse.core.errors import DataError
from multiverse.core.precision import restore_decimals


class SettingRequiredError(DataError):
    """An ambiguity in the data that the `data` setting named in the message resolves."""


class ParseIssueCode(Enum):
    """The reason that a numeric-looking column was parsed as text."""

    AMBIGUOUS_DECIMAL = auto()
    LONG_INTEGERS = auto()
    COLLIDING_CODES = auto()
    STRAY_TEXT = auto()
    UNSUPPORTED_TYPE = auto()
    INVALID_CELLS = auto()
    """Spreadsheet errors or uncalculated formulas, which are an error in any use of the column."""


@dataclass(frozen=True)
class ParseIssue:
    """A parse problem that is an error only if the column is used as a number."""

    code: ParseIssueCode
    cause: str
    remedies: tuple[str, ...] = ()
    """Sentences that each end by naming a `data` setting, without the full stop."""
    allows_categories: bool = False

    def describe(self, in_spec: bool = True) -> str:
        """Return the message, with remedies for a spec file or else for the `--read` option."""
        location = "under `data`" if in_spec else "with --read"
        sentences = [self.cause, *(f"{remedy} {location}." for remedy in self.remedies)]
        if self.allows_categories and in_spec:
            sentences.append("If the column is categories, write C(...) round its name.")
        return " ".join(sentences)

    def __str__(self) -> str:
        return self.describe()


@dataclass(frozen=True)
class Column:
    """Values as floats, NaN where missing. Text is held as codes, and dates as days since 1970."""

    values: Floats
    kind: Literal["number", "text", "date"] = "number"
    labels: Mapping[float, str] = field(default_factory=dict)
    """The text of each code, or the labels of some numbers."""
    is_factor: bool = False
    """Whether numbers were declared to be categories."""
    parse_issue: ParseIssue | None = None
    """The reason that numeric-looking text was not parsed as numbers, with remedies."""
    aliases: Mapping[float, str] = field(default_factory=dict)
    """The value labels of a column that was stored as text, by code."""
    warning: str | None = None
    """A warning about how the values were parsed."""

    @property
    def is_categorical(self) -> bool:
        """Whether the column enters a model as dummy variables."""
        return self.is_factor or self.kind == "text"

    @cached_property
    def missing_mask(self) -> Bools | None:
        """The mask of missing rows, or None if no value is missing."""
        is_missing = np.isnan(self.values)
        return is_missing if is_missing.any() else None

    @cached_property
    def levels(self) -> tuple[Ints, Floats]:
        """Each row's level (-1 where missing), and the distinct values in ascending order."""
        codes, values = pd.factorize(self.values, sort=True)
        if (decimals := restore_decimals(values)) is values:
            return codes, values
        merged_codes, merged_values = pd.factorize(decimals, sort=True)
        return np.append(merged_codes, -1)[codes], merged_values

    @cached_property
    def decimal_values(self) -> Floats:
        """The values for comparisons, with single-precision rounding error removed."""
        return restore_decimals(self.values)

    @cached_property
    def is_true(self) -> Bools:
        """The mask of rows that meet a condition."""
        return np.asarray(self.values == 1)

    @cached_property
    def is_binary(self) -> bool:
        """Whether every value is 0 or 1."""
        return bool(((self.values == 0) | (self.values == 1) | np.isnan(self.values)).all())


@dataclass(frozen=True)
class Dataset:
    """The columns that a spec uses, under the spec's spelling of their names."""

    columns: Mapping[str, Column]
    row_count: int
    source_names: Sequence[str]
    """Every column in the source, read or not."""
    descriptions: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    has_only_moments: bool = False
    """Whether the rows are synthetic, so that only their covariance matrix is meaningful."""

    def to_frame(self) -> pd.DataFrame:
        """Return the columns as a DataFrame, with categorical and datetime dtypes."""
        columns: dict[str, Any] = {}
        for name, column in self.columns.items():
            if column.kind == "text":
                codes = np.nan_to_num(column.values, nan=-1).astype(int)
                columns[name] = pd.Categorical.from_codes(codes, pd.Index(list(column.labels.values())))
            else:
                columns[name] = (
                    pd.to_datetime(column.values, unit="D").round("ms") if column.kind == "date" else column.values
                )
        return pd.DataFrame(columns)

    @cached_property
    def digests(self) -> dict[str, str]:
        """A hash of each column's values, independent of the file format."""
        digests = {}
        for name, column in sorted(self.columns.items()):
            levels = list(column.labels.values()) if column.kind == "text" else []
            digest = hashlib.sha256(ascii((column.kind, column.is_factor, levels)).encode())
            # NaN has many bit patterns.
            values = (
                column.values if column.missing_mask is None else np.where(column.missing_mask, np.inf, column.values)
            )
            digest.update(np.ascontiguousarray(values, "<f8").data)
            digests[name] = digest.hexdigest()[:16]
        return digests

    def compute_digest(self) -> str:
        """Return a hash of all columns."""
        return hashlib.sha256(ascii(self.digests).encode()).hexdigest()
