"""One variable of a formula, such as `dose`, `log(x)` or `C(block)`, and its values."""

import ast
import builtins
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple, cast

import numpy as np

from hatrix._frames.extras import pd, stateful, transforms
from hatrix._frames.table import Series, as_numbers, as_series, factorize, is_quantity, unknown
from hatrix._frames.times import days, time_kind

# Methods that read neighbouring rows, and with them all that must see a column's gaps to be right.
_LAGS = {"shift", "diff", "pct_change", "rolling", "ewm", "expanding", "cumsum", "cumprod"}
_LAGS |= {"cummax", "cummin", "ffill", "bfill", "interpolate"}
_GAP_AWARE = _LAGS | {"fillna", "combine_first", "nan_to_num", "isnan"}
_GAP_AWARE |= {"isna", "isnull", "notna", "notnull"}


class Numbers(NamedTuple):
    """A covariate of one or more columns, each `(n,)` with NaN where it is missing."""

    columns: Sequence[np.ndarray]
    names: list[str]

    @property
    def missing(self) -> np.ndarray:
        return np.logical_or.reduce([np.isnan(column) for column in self.columns])


class Categories(NamedTuple):
    """A factor: `codes (n,)` into `levels`, and −1 where it is missing."""

    codes: np.ndarray
    levels: Any
    contrasts: Any = None

    @property
    def missing(self) -> np.ndarray:
        return self.codes < 0

    def recoded(self, levels: Any) -> "Categories":
        """In terms of other levels. A level that they lack becomes missing."""
        position = {level: code for code, level in enumerate(levels)}
        codes = np.array([position.get(level, -1) for level in self.levels.tolist()] + [-1])
        return Categories(codes[self.codes], levels, self.contrasts)

    def within(self, levels: Any, name: str) -> "Categories":
        """In terms of other levels, which must include every one that occurs."""
        recoded = self.recoded(levels)
        unseen = self.codes[recoded.missing & ~self.missing]
        if unseen.size:
            raise unknown("level", self.levels.tolist()[unseen[0]], levels, f"the factor {name}")
        return recoded


def categories(data: Any, contrasts: Any = None, *, levels: Any = None) -> Categories:
    """`C` in a formula. formulaic's own would code a value outside `levels` as the baseline."""
    codes, found = factorize(as_series(data))
    if found.dtype.kind == "f" and np.all((found == np.round(found)) & (abs(found) < 2**53)):
        found = found.astype(np.int64)
    result = Categories(codes, found, contrasts)
    return result if levels is None else result.within(pd.Index(levels), "given by levels=")


def _days(values: Any) -> Any:
    """What `center`, `poly` and the like are given. They fail on dates, or read their raw unit."""
    if isinstance(values, pd.Series) and time_kind(values):
        return pd.Series(days(values, "A column"), values.index)
    return values


def _in_days(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_days", ast.Load()), [node], [])


def _remember(summaries: dict[int, Any], rows: int, place: int, value: Any) -> Any:
    """A part of the code that summarises columns, such as `x.median()`, keeps its first value."""
    if place not in summaries:
        several = isinstance(value, np.ndarray | pd.Series) and value.shape[:1] != (rows,)
        one = np.isscalar(value) or isinstance(value, date | timedelta | pd.Period)
        summaries[place] = [value] if several or one else []
    return summaries[place][0] if summaries[place] else value


class _Remember(ast.NodeTransformer):
    """Passes every call, subscript and attribute that reads a column through `_remember`."""

    places = 0

    def visit(self, node: ast.AST) -> ast.AST:
        called = node.func if isinstance(node, ast.Call) else None
        if isinstance(node, ast.Call) and isinstance(called, ast.Attribute):
            called.value = cast(ast.expr, self.visit(called.value))
            node.func = ast.Constant(None)  # a method is no value to remember
        self.generic_visit(node)
        if isinstance(node, ast.Call) and called:
            node.func = called
        wraps = isinstance(node, ast.Call | ast.Subscript | ast.Attribute)
        if not wraps or not re.search(r"\b_c\d+\b", ast.unparse(node)):
            return node
        self.places += 1
        arguments = [ast.Constant(self.places), cast(ast.expr, node)]
        return ast.Call(ast.Name("_remember", ast.Load()), arguments, [])


def _for_code(column: Series) -> Series:
    """Numbers as floats, which do not overflow, unless they are labels too long for a float."""
    if not is_quantity(column) or time_kind(column):
        return column
    numbers = as_numbers(column, "column")
    return (
        column
        if column.dtype.kind in "iu" and np.any(abs(numbers) >= 2**53)
        else pd.Series(numbers)
    )


def _lag(*_: Any, **__: Any) -> None:
    raise ValueError("lag would reach across groups and dropped rows. Add a lagged column instead")


class Expression:
    """A column or Python code. It keeps what transforms such as `center` learn on first use."""

    def __init__(self, name: str, code: bool, names: Sequence[Any], context: Mapping) -> None:
        self.name, self.context = name, context
        self.state: dict[str, Any] = {}
        self.summaries: dict[int, Any] = {}
        self.methods: set[str] = set()
        self.gap_aware: set[str] = set()
        """The aliases of the columns whose gaps the code handles itself."""
        self.code: str | None
        self.code, self.columns = self._rename(names) if code else (None, [name])

    def _namespace(self) -> dict[str, Any]:
        own = {"C": categories, "_days": _days, "lag": _lag, "offset": np.positive, "sqrt": np.sqrt}
        return transforms.TRANSFORMS | own | dict(self.context)

    def _rename(self, names: Sequence[Any]) -> tuple[str, list[str]]:
        """The code with `_c0`, `_c1`, … for its columns, so that a column can have any name."""
        quoted = re.sub(r"`([^`]*)`", lambda match: f"Q({match[1]!r})", self.name)
        # Python normalises identifiers, so that the micro sign arrives as a Greek mu.
        spelt = {unicodedata.normalize("NFKC", n): n for n in names if isinstance(n, str)}
        functions = self._namespace()
        columns: dict[str, str] = {}

        def alias(column: str) -> ast.Name:
            return ast.Name(columns.setdefault(column, f"_c{len(columns)}"), ast.Load())

        class Rename(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.AST:
                return alias(spelt[node.id]) if node.id in spelt else node

            def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
                self.generic_visit(node)
                if isinstance(node.op, ast.Pow):
                    node.left = _in_days(node.left)
                return node

            def visit_Call(self, node: ast.Call) -> ast.AST:
                called = node.func
                if ast.unparse(called) == "Q":
                    return alias(ast.literal_eval(node.args[0]))
                if isinstance(called, ast.Name) or ast.unparse(called).split(".")[0] in functions:
                    node.func = ast.Constant(None)  # a column named C does not hide the function
                    self.generic_visit(node)
                    node.func = called
                    name = ast.unparse(called)
                    function = functions.get(name) or vars(np).get(name.removeprefix("np."))
                    numeric = isinstance(function, np.ufunc) and function.nin == 1
                    if node.args and (numeric or hasattr(function, "__is_stateful_transform__")):
                        node.args[0] = _in_days(node.args[0])
                    return node
                return self.generic_visit(node)

        tree = Rename().visit(ast.parse(quoted.strip(), mode="eval"))
        known = {*functions, *columns.values(), *dir(builtins)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id not in known:
                raise unknown("column or function", node.id, names, "data")
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                self.methods.add(node.func.attr)
                if node.func.attr in _GAP_AWARE:
                    self.gap_aware.update(re.findall(r"\b_c\d+\b", ast.unparse(node)))
        if not columns:
            raise ValueError(f"{self.name} reads no column of data.")
        return ast.unparse(_Remember().visit(tree)), list(columns)

    def takes_days(self, column: str) -> bool:
        """Whether a column of times is only ever used as a number of days."""
        alias = f"_c{self.columns.index(column)}"
        return not re.search(rf"(?<!_days\()\b{alias}\b", self.code or "")

    @property
    def lags(self) -> bool:
        """Whether it reads neighbouring rows."""
        return bool(self.methods & _LAGS)

    def require_no_lag(self) -> None:
        if self.lags and "groupby" not in self.methods:
            raise ValueError(
                f"{self.name} would reach from one group of by into another. Group it, as in "
                "I(x.groupby(g).shift(1)), or add it as a column."
            )

    def evaluate(self, data: Mapping[str, Series]) -> Numbers | Categories:
        """A row that lacks a column is missing, unless the code deals with that column's gaps."""
        if self.code is None:
            return self._classify(data[self.name])
        inputs = {f"_c{i}": _for_code(data[name]) for i, name in enumerate(self.columns)}
        present = np.ones(len(inputs["_c0"]), bool)
        for alias in inputs.keys() - self.gap_aware:
            present &= inputs[alias].notna().to_numpy()
        # A lag must not close up over a row that another column lacks.
        seen = np.ones_like(present) if self.lags else present
        values = self._run({alias: a[seen] for alias, a in inputs.items()}, data)
        if len(values.missing) != seen.sum():
            raise ValueError(f"{self.name} must give one value for each row.")

        def spread(column: np.ndarray, gap: float) -> np.ndarray:
            whole = np.full(len(present), gap)
            whole[present] = column[present[seen]]
            return whole

        if isinstance(values, Categories):
            return values._replace(codes=spread(values.codes, -1))
        return values._replace(columns=[spread(column, np.nan) for column in values.columns])

    def _run(self, inputs: dict[str, Series], data: Mapping[str, Series]) -> Numbers | Categories:
        for alias, column in inputs.items():
            if column.dtype.kind == "b" and not column.hasnans:
                inputs[alias] = column.astype(bool)
        remember = functools.partial(_remember, self.summaries, len(inputs["_c0"]))
        try:
            with np.errstate(all="ignore"):
                scope = self._namespace() | inputs | {"_remember": remember}
                result = stateful.stateful_eval(self.code, scope, None, self.state, None)
        except Exception as error:
            if "^" in str(self.code) and isinstance(error, TypeError):
                raise ValueError(
                    f"Could not evaluate {self.name}: in Python a power is **, not ^. "
                    f"Write {self.name.replace('^', '**')}."
                ) from None
            kinds = ", ".join(f"{name!r} is {data[name].dtype}" for name in self.columns)
            raise ValueError(f"Could not evaluate {self.name}, where {kinds}: {error}") from error
        return result if isinstance(result, Categories) else self._classify(result)

    def _classify(self, result: Any) -> Numbers | Categories:
        fields = getattr(getattr(result, "__formulaic_metadata__", None), "column_names", None)
        result = getattr(result, "__wrapped__", result)
        if isinstance(result, np.ndarray) and result.ndim == 2:
            result = dict(zip(fields or range(result.shape[1]), result.T, strict=True))
        if isinstance(result, dict | pd.DataFrame):
            named = {f"{self.name}[{k}]": v for k, v in result.items() if str(k)[:2] != "__"}
            return Numbers([as_numbers(as_series(v), k) for k, v in named.items()], list(named))
        series = as_series(result)
        if is_quantity(series) or series.dtype.kind == "c":
            return Numbers([as_numbers(series, self.name)], [self.name])
        return categories(series)
