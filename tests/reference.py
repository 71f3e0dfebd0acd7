"""Reads NIST's certified answers and R's, which are kept outside the project."""

import json
import os
from pathlib import Path

import numpy as np
import polars
import pytest

ROOT = Path(os.environ.get("HATRIX_REFERENCE", Path(__file__).parents[2] / "shared" / "reference"))

if "HATRIX_REFERENCE" in os.environ and not ROOT.is_dir():
    raise FileNotFoundError(f"HATRIX_REFERENCE names {ROOT}, which is no folder.")


def _cases(names):
    absent = pytest.mark.skip(reason=f"no reference data in {ROOT}; set HATRIX_REFERENCE")
    return names() if ROOT.is_dir() else [pytest.param(None, marks=absent)]


def _json(*parts):
    if not ROOT.is_dir():
        pytest.skip(f"no reference data in {ROOT}; set HATRIX_REFERENCE")
    return json.loads(ROOT.joinpath(*parts).read_text())


def _csv(path):
    """With correctly rounded numbers, which the default parser of older pandas does not give."""
    return polars.read_csv(path, infer_schema_length=None).to_pandas()


def r_names(kind="lm"):
    """The names of R's cases of one kind, for `parametrize`."""
    return _cases(
        lambda: [n for n in _json("r", "index.json")["cases"] if r_case(n)["kind"] == kind]
    )


def r_case(name):
    return _json("r", f"{name}.json")


def r_frame(file):
    return _csv(ROOT / "r" / file)


def numbers(values):
    """An array with NaN for each null."""
    return np.array(values, dtype=float)


def r_problem(case):
    """X, y and the options for `hx.ols`."""
    frame = r_frame(case["data"])
    options = {key: frame[case[key]].to_numpy(float) for key in ("weights", "offset") if case[key]}
    if case["nobs"] < case["n_rows"]:
        options["nan_policy"] = "omit"
    y = frame[case["formula"].split("~")[0].strip()].to_numpy(float)
    return numbers(case["model_matrix"]), y, options


def r_terms(case):
    assign = np.array(case["assign"])
    return {term: np.flatnonzero(assign == i + 1).tolist() for i, term in enumerate(case["terms"])}


def agree(actual, expected, rtol=1e-8):
    """Equal to R's answer, with NaN in the same places. Zeros are judged by the largest entry."""
    expected = numbers(expected)
    scale = np.max(np.abs(expected), where=~np.isnan(expected), initial=0)
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=rtol, atol=1e-12 * scale)


def nist_names(kind):
    return _cases(lambda: list(_json("nist", kind, "certified.json")))


def nist_case(kind, name):
    case = _json("nist", kind, "certified.json")[name]
    return case, _csv(ROOT / "nist" / kind / case["file"])


def nist_regression(name):
    case, frame = nist_case("regression", name)
    powers = range(1, case["degree"] + 1)
    columns = [frame[x].to_numpy(float) ** k for x in case["predictors"] for k in powers]
    X = np.column_stack([np.ones(len(frame))] * case["intercept"] + columns)
    return case, X, frame[case["response"]].to_numpy(float)


def nist_limits(name):
    """The digits that exact arithmetic gets from the float64 data, from the README's tables."""
    rows = [line.split("|") for line in (ROOT / "README.md").read_text().splitlines()]
    return [float(x) for x in next(r[2] for r in rows if r[1:2] == [f" {name} "]).split("/")]


def digits(actual, exact):
    """The fewest correct digits, absolute where the exact value is 0."""
    exact = numbers(exact)
    error = np.abs(np.asarray(actual) - exact) / np.where(exact == 0, 1, np.abs(exact))
    return -np.log10(max(error.max(), 1e-15))


def errors_case(name):
    """R's answers for a model with correlated errors, and its data, with factors as text."""
    case = _json("errors", f"{name}.json")
    return case, _csv(ROOT / "errors" / case["data"]).astype(dict.fromkeys(case["factors"], str))
