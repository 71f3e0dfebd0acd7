"""Hypotheses written with the names of coefficients, as Lβ = value."""

import ast
import re
from collections.abc import Sequence

import numpy as np

from hatrix._frames.table import unknown


def read_hypotheses(
    given: str | Sequence[str], names: list[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Each hypothesis as written, `L (k, p)` and the values `(k,)`.

    formulaic's parser of constraints takes neither `x = -2` nor `1e-3`, so Python's is used.
    """
    given = [given] if isinstance(given, str) else given
    if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        raise TypeError(
            'Write hypotheses as text, such as "x = 1". For a matrix, use the methods of model.fit.'
        )
    # Names hold brackets, colons, commas and spaces, so they are replaced before any parsing.
    longest = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.:])`?({longest})`?(?![\w.:\[(])")
    coded = pattern.sub(lambda match: f"_b{names.index(match[1])}_", ",".join(given))
    *units, constant = np.eye(len(names) + 1)
    aliases = {f"_b{j}_": unit for j, unit in enumerate(units)}

    def spelt(text: str) -> str:
        return re.sub(r"_b(\d+)_", lambda match: names[int(match[1])], text).strip()

    def linear(node: ast.expr) -> np.ndarray:
        """The multiples of each coefficient, and then of 1."""
        match node:
            case ast.Constant(int() | float() as number):
                return number * constant
            case ast.Name(name) if name in aliases:
                return aliases[name]
            case ast.Name() | ast.Subscript() | ast.Call():
                raise unknown("coefficient", spelt(ast.unparse(node)), names, "the model")
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return linear(operand) * (1 if isinstance(sign, ast.UAdd) else -1)
            case ast.BinOp(left, operator, right):
                a, b = linear(left), linear(right)
                if isinstance(operator, ast.Add | ast.Sub):
                    return a + b if isinstance(operator, ast.Add) else a - b
                if isinstance(operator, ast.Mult) and not a[:-1].any():
                    return a[-1] * b
                if isinstance(operator, ast.Mult) and not b[:-1].any():
                    return a * b[-1]
                if isinstance(operator, ast.Div) and not b[:-1].any() and b[-1]:
                    return a / b[-1]
        raise SyntaxError

    def row(text: str) -> np.ndarray:
        try:
            sides = [linear(ast.parse(s.strip(), mode="eval").body) for s in re.split("==?", text)]
        except SyntaxError:
            sides = []
        difference = sum(sides[:1], 0 * constant) - sum(sides[1:])
        if len(sides) > 2 or not difference[:-1].any():
            raise ValueError(
                f"{spelt(text)!r} is not a linear hypothesis about the coefficients {names}."
            )
        return difference

    parts = coded.split(",")
    rows = np.array(list(map(row, parts)))
    return list(map(spelt, parts)), rows[:, :-1], 0 - rows[:, -1]
