"""A formula's text as responses, terms and offsets. formulaic does the parsing."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hatrix._frames.bars import Bar, split_bars
from hatrix._frames.expressions import Expression
from hatrix._frames.extras import formulaic
from hatrix._frames.table import unknown

Term = tuple[str, ...]
"""The names of the variables that a term multiplies. The intercept has none."""
Grouping = Sequence[Expression]
"""Variables whose combinations of labels are the levels of one factor."""


class Formula(NamedTuple):
    responses: list[Expression]
    terms: list[Term]
    """By degree and then as written, as in R."""
    variables: dict[str, Expression]
    offsets: list[Expression]
    random: Sequence["RandomTerm"] = ()
    absorbed: Sequence[Grouping] = ()

    @property
    def expressions(self) -> list[Expression]:
        return [*self.responses, *self.variables.values(), *self.offsets]

    @property
    def columns(self) -> list[str]:
        return [name for expression in self.expressions for name in expression.columns]


class RandomTerm(NamedTuple):
    effects: Formula
    groups: Grouping
    correlated: bool

    @property
    def name(self) -> str:
        return name_of(self.groups)


def name_of(grouping: Grouping) -> str:
    return ":".join(expression.name for expression in grouping)


def parse(
    text: str,
    names: Sequence[Any],
    reserved: Sequence[str],
    context: Mapping,
    more: Sequence[str] = (),
) -> Formula:
    """`names` are the columns of the data. A dot stands for those that are not `reserved`.

    `more` are further random terms, without their brackets.
    """
    if not isinstance(text, str):
        raise TypeError(f'formula must be text such as "y ~ x", but got {type(text).__name__}.')
    fixed, bars, after = split_bars(text)
    bars += [bar for term in more for bar in split_bars(f"({term})")[1]]

    def groupings(part: str) -> list[Grouping]:
        parsed = _parse(f"~ {part}", names, names, context) if part.strip() else None
        if not parsed or parsed.offsets or parsed.terms[0] or len(parsed.terms) < 2:
            raise ValueError(f"{text!r} must name factors after each |, but has {part.strip()!r}.")
        return [[parsed.variables[name] for name in term] for term in parsed.terms[1:]]

    def terms(bar: Bar) -> list[RandomTerm]:
        effects = _parse(f"~ {bar.effects}", names, names, context)
        if effects.offsets:
            raise ValueError(f"{text!r} has an offset in a random term. Add it on its own.")
        return [RandomTerm(effects, groups, bar.correlated) for groups in groupings(bar.groups)]

    random = [term for bar in bars for term in terms(bar)]
    absorbed = [] if after is None else groupings(after)
    labels = [c for g in (*absorbed, *(t.groups for t in random)) for e in g for c in e.columns]
    formula = _parse(fixed, names, [*reserved, *labels], context)
    if absorbed and not any(formula.terms):
        raise ValueError(f"{text!r} has no term to estimate besides the absorbed effects.")
    return formula._replace(random=random, absorbed=absorbed)


def _parse(text: str, names: Sequence[Any], reserved: Sequence[str], context: Mapping) -> Formula:
    free = [name for name in names if isinstance(name, str) and name not in reserved]
    try:
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": free})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"Could not read the formula. Put a name with spaces or symbols in `backticks`. {error}"
        ) from None
    left, right = getattr(parsed, "lhs", []), getattr(parsed, "rhs", parsed)
    if isinstance(left, tuple) or not isinstance(right, formulaic.SimpleFormula):
        raise ValueError(f"{text!r} has a | out of place. Write y ~ x + (1 | g), or y ~ x | firm.")

    # formulaic ignores whatever is subtracted but absent: a misspelt name, or `after - before ~ x`.
    tokens = [(token.kind.value, token.token) for token in formulaic.parser.algos.tokenize(text)]
    operators = "".join(token for kind, token in tokens if kind == "operator")
    for kind, token in tokens:
        if kind == "name" and token != "." and token not in names:
            raise unknown("column", token, names, "data")
    for (kind, token), after in itertools.pairwise(tokens):
        if kind in ("name", "python") and token != "." and after[1] in ("^", "**"):
            raise ValueError(
                f"In a formula {after[1]} crosses terms, so {token}{after[1]}2 would be {token} "
                f"itself. For a power, write I({token}**2)."
            )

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
