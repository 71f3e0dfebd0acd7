"""A formula's text as responses, terms and offsets. formulaic does the parsing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hatrix._frames.expressions import Expression
from hatrix._frames.extras import formulaic
from hatrix._frames.table import unknown

Term = tuple[str, ...]
"""The names of the variables that a term multiplies. The intercept has none."""


class Formula(NamedTuple):
    responses: list[Expression]
    terms: list[Term]
    """By degree and then as written, as in R."""
    variables: dict[str, Expression]
    offsets: list[Expression]

    @property
    def expressions(self) -> list[Expression]:
        return [*self.responses, *self.variables.values(), *self.offsets]

    @property
    def columns(self) -> list[str]:
        return [name for expression in self.expressions for name in expression.columns]


def parse(text: str, names: Sequence[Any], reserved: Sequence[str], context: Mapping) -> Formula:
    """`names` are the columns of the data. A dot stands for those that are not `reserved`."""
    if not isinstance(text, str):
        raise TypeError(f'formula must be text such as "y ~ x", but got {type(text).__name__}.')
    free = [name for name in names if isinstance(name, str) and name not in reserved]
    try:
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": free})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"Could not read the formula. Put a name with spaces or symbols in `backticks`. {error}"
        ) from None
    left, right = getattr(parsed, "lhs", []), getattr(parsed, "rhs", parsed)
    if isinstance(left, tuple) or not isinstance(right, formulaic.SimpleFormula):
        raise ValueError(f"{text!r} has parts divided by |. For a model per group, pass by=.")

    # formulaic ignores whatever is subtracted but absent: a misspelt name, or `after - before ~ x`.
    tokens = [(token.kind.value, token.token) for token in formulaic.parser.algos.tokenize(text)]
    operators = "".join(token for kind, token in tokens if kind == "operator")
    for kind, token in tokens:
        if kind == "name" and token != "." and token not in names:
            raise unknown("column", token, names, "data")

    def read(term: Any) -> list[Expression]:
        kinds = [factor.eval_method.value for factor in term.factors]
        if "literal" in kinds and (len(kinds) > 1 or str(term) != "1"):
            raise ValueError(f"The term {term} holds a constant. Write arithmetic inside I(...).")
        return [
            Expression(factor.expr, kind == "python", names, context)
            for factor, kind in zip(term.factors, kinds, strict=True)
            if kind != "literal"
        ]

    responses, terms = [read(term) for term in left], [read(term) for term in right]
    if any(len(response) != 1 for response in responses) or (
        left and "-" in operators.split("~")[0]
    ):
        raise ValueError(
            f"The left of {text!r} must be responses joined by +. Write arithmetic inside I(...)."
        )
    offsets = [term for term in terms if any(e.name.startswith("offset(") for e in term)]
    if any(len(term) > 1 for term in offsets):
        raise ValueError(f"{text!r} has an offset in an interaction. Add it on its own.")
    terms = [term for term in terms if term not in offsets]
    if not terms:
        raise ValueError(f"{text!r} has no terms. A model needs at least an intercept.")
    return Formula(
        [response for (response,) in responses],
        [tuple(e.name for e in term) for term in terms],
        {e.name: e for term in terms for e in term},
        [offset for (offset,) in offsets],
    )
