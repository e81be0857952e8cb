"""The declaration of a function or operator, which the parser, evaluator, checks and code generators all read."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Protocol

from multiverse.core.arrays import Floats
from multiverse.core.dataset import Column
from multiverse.expressions.syntax_tree import Node


class EvaluationContext(Protocol):
    """The evaluator, as a function sees it. The values of a constant or a summary are 0-dimensional."""

    day_first: bool | None

    def evaluate_column(self, node: Node) -> Column:
        """Return the value of `node`, of any kind."""

    def evaluate_numbers(self, node: Node) -> Floats:
        """Return the values of `node`, raising unless they are numbers."""

    def evaluate_condition(self, node: Node) -> Floats:
        """Return the values of `node`, raising unless each is 0, 1 or missing."""

    def evaluate_in_decimals(self, node: Node) -> Column:
        """Return the value of `node` with single-precision inputs restored to their decimals."""

    def check_category_labels(self, node: Node) -> None:
        """Warn about labels of `node` that look like errors in the data."""


class Parameter(NamedTuple):
    """A positional parameter. A `probability` is a constant from 0 to 1, and `any` includes text and dates."""

    name: str
    kind: Literal["number", "condition", "probability", "count", "list", "any"] = "number"
    is_required: bool = True
    is_repeated: bool = False


class MissingRule(Enum):
    """The rows in which a result is missing because of missing arguments."""

    ANY = auto()
    """Any argument is missing."""
    ALL = auto()
    """Every argument is missing."""
    UNDETERMINED = auto()
    """The result depends on the value that a missing argument would have."""
    SELECTED = auto()
    """The condition is missing, or the branch that it selects is."""
    NEVER = auto()
    """None. A summary skips missing values."""


class Templates(NamedTuple):
    """A format string for each script language, with the arguments as {0}, {1} and so on."""

    python: str
    r: str
    stata: str | None = None
    """None for a summary, whose value is written as a constant: Stata's summaries are commands, and its quantiles
    differ."""


@dataclass(frozen=True)
class Definition:
    """A function or operator.

    It is computed by `kernel`, `evaluate` or `expand`, and one with none is syntax that is resolved before evaluation.
    It is translated by `templates` or through `expand`, and otherwise scripts read its values.
    """

    name: str
    """The canonical spelling, which is hashed into specification IDs."""
    parameters: tuple[Parameter, ...]
    _: KW_ONLY
    aliases: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    """The names of its optional arguments that are written as `name=value`."""
    allows_equality_arguments: bool = False
    """Whether `a == b` may follow the first argument. Elsewhere it is refused as a mistaken keyword argument."""

    kernel: Callable[..., Any] | None = None
    """The computation on numeric arrays. The evaluator converts results that are not finite to missing values."""
    evaluate: Callable[[EvaluationContext, Node], Column] | None = None
    """The computation of a call whose arguments or result need not be numbers."""
    expand: Callable[[Node], Node] | None = None
    """The equivalent of a call in row-wise functions and summaries."""
    missing_rule: MissingRule = MissingRule.ANY

    is_summary: bool = False
    """Whether it aggregates rows. A marginal effect holds summaries fixed."""
    is_continuous: bool = False
    """Whether it has no jumps, so that a marginal effect can differentiate it."""
    is_linear: bool = False
    """Whether it is affine in its arguments, so that a correlation matrix determines its moments."""
    returns_boolean: bool = False

    templates: Templates | Callable[[Node, Column], Templates] | None = None
    """The translations, or a function that selects them from a call and its value."""
    python_helper: str | None = None
    """The source of a function called `name` that the Python template needs."""

    @property
    def required_count(self) -> int:
        """The minimum number of arguments."""
        return sum(parameter.is_required for parameter in self.parameters)
