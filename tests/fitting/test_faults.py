"""Inputs on which a plausible wrong answer is easy to give."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracles import BASE_X, BASE_Y, close, on_numpy, realistic

import hatrix as hx
from hatrix._layouts import dense


@pytest.mark.parametrize("type", [1, 2, 3])
@pytest.mark.parametrize("extra", ["zero", "copy"])
def test_an_aliased_column_takes_no_df_from_a_barely_independent_one(extra, type):
    a, b, y = np.random.default_rng(0).normal(size=(3, 40))
    c = np.cos(np.arange(40))
    X = np.column_stack([a**0, a, a + 1e-13 * b, c, 0 * a if extra == "zero" else 3 * c])
    fit = hx.ols(X, y)
    assert fit.rank == 4
    assert hx.anova(fit, {"a": [1], "b": [2], "c": [3, 4]}, type).df.tolist() == [1, 1, 1]


def test_fits_of_other_rows_are_not_nested():
    weights, small = np.arange(1.0, 7), BASE_X[:, :1]
    assert (
        hx.compare(
            hx.ols(small, BASE_Y, weights=weights), hx.ols(BASE_X, BASE_Y, weights=weights)
        ).df
        == 1
    )
    pairs = [
        (hx.ols(small, BASE_Y, weights=weights), hx.ols(BASE_X, BASE_Y, weights=weights[::-1])),
        (hx.ols(small, BASE_Y), hx.ols(BASE_X, BASE_Y + 1)),
        (hx.ols(small, 2 * BASE_Y), hx.ols(BASE_X, BASE_Y)),
        (hx.ols(small, BASE_Y, weights=weights != 1), hx.ols(BASE_X, BASE_Y, weights=weights != 3)),
        (hx.ols(small, BASE_Y), hx.ols(BASE_X[:, [1, 1]] ** [1, 2], BASE_Y)),
    ]
    assert all(np.isnan(hx.compare(*pair).pvalue) for pair in pairs)
    through_origin = hx.compare(hx.ols(BASE_X[:, 1:], BASE_Y), hx.ols(BASE_X, BASE_Y))
    close(through_origin.pvalue, hx.ols(BASE_X, BASE_Y).pvalue[0])


def test_a_table_of_pvalues_needs_its_family_named():
    p = hx.ols(*realistic(0, (5,), 20, 3)).pvalue
    with pytest.raises(ValueError, match="axis=0"):
        hx.adjust_pvalues(p)
    close(hx.adjust_pvalues(p, axis=None).ravel(), hx.adjust_pvalues(p.ravel()))
    close(hx.adjust_pvalues(p, axis=0)[:, 1:2], hx.adjust_pvalues(p[:, 1:2]))


def test_pandas_rows_are_never_matched_against_their_labels():
    X, y = pd.DataFrame(BASE_X, list("abcdef")), pd.Series(BASE_Y, list("abcdef"))
    close(hx.ols(X, y, weights=y).coef, hx.ols(BASE_X, BASE_Y, weights=BASE_Y).coef)
    design = hx.add_intercept(X[1])
    close(*hx.ols([X, X[::-1]], [y, y[::-1]]).coef)
    close(hx.ols([row for _, row in X.iterrows()], y).coef, hx.ols(xr.DataArray(X), y).coef)
    assert type(design) is np.ndarray
    close(hx.ols(design, y).coef, hx.ols(design[::-1], y[::-1]).coef)
    calls = [
        lambda: hx.ols(X, y[::-1]),
        lambda: hx.ols(X, y, weights=y[::-1]),
        lambda: hx.ols(BASE_X, y, offset=y[::-1]),
        lambda: hx.ols(X, y[::-1].to_frame().T),
        lambda: hx.ols(X, y[::-1].to_frame(), axis=0),
        lambda: hx.ols(X, y, cov="cluster", clusters=y[::-1] > 3),
        lambda: hx.ols_groups(X, y, y[::-1] > 3),
        lambda: hx.ols_stream([(X, y[::-1])]),
        lambda: hx.influence(X, y[::-1]),
        lambda: hx.ols(X, y).residuals(X, y[::-1]),
        lambda: hx.ols(X, y).predict(X, offset=y[::-1]),
        lambda: hx.ols(X, y).predict_interval(X, "observation", weights=y[::-1]),
        lambda: hx.ols(hx.add_intercept(X[[1]]), y[::-1]),
        lambda: hx.ols(X, [y, y[::-1]]),
        lambda: hx.ols([X, X], [y, y[::-1]]),
        lambda: hx.ols(xr.DataArray(X), xr.DataArray(y[::-1])),
        lambda: hx.ols(hx.add_intercept(xr.DataArray(X[1])), xr.DataArray(y[::-1])),
        lambda: hx.ols_rolling(hx.add_intercept(X[1]), y[::-1], 3),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"indexes of .* differ"):
            call()


def test_min_rows_counts_the_rows_in_use():
    y = np.r_[np.nan, np.nan, BASE_Y[2:]]
    fit = hx.ols_rolling(BASE_X, y, 4, min_rows=3, nan_policy="omit")
    close(fit.coef[:, 1], np.array([np.nan] * 4 + [1, 1.4]))
    assert np.isnan(hx.ols_rolling(BASE_X, y, 3, nan_policy="omit").coef[2]).all()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [4, 1, 2, 5, 3, 0]])
def test_a_redundant_dummy_needs_no_careful_solver(order, weighted, monkeypatch):
    rng = np.random.default_rng(0)
    plain, y = realistic(0, (50,), 60, 3)
    X = np.concatenate(
        [plain[..., :1], np.eye(3)[rng.integers(0, 3, (50, 60))], plain[..., 1:]], -1
    )
    X, weights = X[..., order], rng.uniform(0.5, 2, 60) if weighted else np.ones(60)
    redone, redo = [], dense.redo
    monkeypatch.setattr(
        dense, "redo", lambda *a, **k: redone.append((~a[2]).sum()) or redo(*a, **k)
    )
    fit = hx.ols(X, y, weights=weights if weighted else None, ginv="min_norm")
    assert redone[0] <= 2
    assert (fit.rank == 5).all()
    root = np.sqrt(weights)
    close(
        fit.coef, (np.linalg.pinv(X * root[:, None], 1e-12) @ (y * root)[..., None])[..., 0], 1e-6
    )
    assert (fit.estimable == (np.array(order) > 3)).all()


def test_a_column_that_is_nearly_a_redundant_dummy_is_kept():
    rng = np.random.default_rng(1)
    X = hx.add_intercept(np.eye(3)[rng.integers(0, 3, (8, 60))])
    X[..., 3] += np.geomspace(1e-12, 1e-5, 8)[:, None] * rng.normal(size=(8, 60))
    assert (hx.ols(X, rng.normal(size=60)).rank == 4).all()


@pytest.mark.parametrize("p", [17, 70])
def test_wide_designs_are_eliminated_in_blocks(p):
    X, y = realistic(2, (3,), 200, p)
    X[1, :, 9], X[2, :, -1] = 0, X[2, :, 3] - 2 * X[2, :, p - 3]
    fit = hx.ols(X, y)
    assert np.argwhere(fit.aliased).tolist() == [[1, 9], [2, p - 1]]
    for k in range(3):
        Q, R = np.linalg.qr(X[k][:, ~fit.aliased[k]])
        close(fit.coef[k][~fit.aliased[k]], np.linalg.solve(R, Q.T @ y[k]), 1e-7)
        close(fit.stderr[k][~fit.aliased[k]] ** 2, fit.sigma2[k] * (np.linalg.inv(R) ** 2).sum(1))


def test_every_result_indexes_by_batch():
    X, y = realistic(3, (4,), 20, 3)
    L, terms = np.eye(3)[1:], {"a": [1], "b": [2]}
    functions = [
        lambda X, y: hx.ols(X, y).contrast(L),
        lambda X, y: hx.ols(X, y).f_test(L),
        lambda X, y: hx.anova(hx.ols(X, y), terms),
        lambda X, y: hx.compare(hx.ols(X, y), hx.ols(X[..., :2], y)),
        lambda X, y: hx.manova(X, np.stack([y, np.cos(y)], -2), terms),
        lambda X, y: hx.projection(X),
        hx.influence,
        hx.breusch_pagan,
    ]
    for function in functions:
        whole = function(X, y)
        assert whole.shape == (4,) == (len(list(whole)),)
        with on_numpy():
            one, two = function(X[2], y[2]), function(X[[3, 0]], y[[3, 0]])
        close(whole[2], one, atol=1e-12)
        close(whole[[3, 0]], two, atol=1e-12)
        for key in ([], range(0), range(2), pd.Series([True, False, True, True])):
            assert whole[key].shape == np.zeros(4)[key].shape
    moderated = hx.moderate(hx.ols(X, y))
    close([moderated[1].pvalue, moderated[1].df_prior], [moderated.pvalue[1], moderated.df_prior])


def test_row_options_mean_the_same_in_every_function():
    rng = np.random.default_rng(4)
    X, y = realistic(4, (), 20, 3)
    weights, offset, kept = rng.uniform(0.5, 2, 20), rng.normal(size=20), np.arange(20) != 5
    Y = np.where(kept, y + offset, np.nan)[:, None]
    options = {"weights": weights, "offset": offset, "nan_policy": "omit", "axis": 0}
    fit = hx.ols(X[kept], y[kept], weights=weights[kept])
    point = fit.coef, fit.rss / 19
    close(hx.loglik(*point, X, Y, **options), fit.loglik)
    close(hx.score(*point, X, Y, **options), [np.zeros((1, 3)), np.zeros(1)], atol=1e-6)
    found = hx.mle(X, Y, **options)[0]
    close([found.coef, found.sigma2, found.loglik], [*point, fit.loglik], 1e-7)
    close(hx.ols_groups(X, Y, np.zeros(20), **options).coef[0, 0], fit.coef)
    close(hx.ols_stream([(X, Y, weights, offset)], nan_policy="omit", axis=0).coef[0], fit.coef)
    H = hx.projection(np.where(kept[:, None], X, np.nan), weights=weights, nan_policy="omit")
    close([H.hat(y)[kept], H.sum_of_squares(y)[2]], [fit.predict(X[kept]), fit.rss])
    close(H.leverage, hx.influence(X, Y, **options).leverage[0])


def test_a_manova_of_no_rows_has_no_test():
    table = hx.manova(np.zeros((0, 2)), np.zeros((3, 2, 0)), {"a": [1]})
    assert table.pvalue.shape == (3, 1) and np.isnan(table.pvalue).all()


def test_masks_survive_in_a_list():
    y = np.ma.masked_equal([1, -999, 2, 5, 4, 7], -999)
    close(hx.ols(BASE_X, [y, y], nan_policy="omit").coef, np.tile([23, 42], (2, 1)) / 37)


def test_a_stream_of_frames_keeps_its_columns_in_order():
    X = pd.DataFrame(BASE_X, columns=["one", "x"])
    close(hx.ols_stream([(X[:3], BASE_Y[:3]), (X[3:], BASE_Y[3:])]).coef, hx.ols(X, BASE_Y).coef)
    with pytest.raises(ValueError, match="Chunk 1 has the columns"):
        hx.ols_stream([(X[:3], BASE_Y[:3]), (X[3:][["x", "one"]], BASE_Y[3:])])


def test_absorbed_effects_are_compared_as_their_dummies_are():
    X, y = realistic(5, (), 40, 3)
    firm, year, weights = np.arange(40) // 5, np.arange(40) % 5, 1.0 + np.arange(40) % 3
    dummies = np.column_stack([X, np.eye(8)[firm], np.eye(5)[year]])
    with on_numpy():
        written = [hx.ols(dummies[:, :p], y, weights=weights) for p in (3, 11, 16)]
    absorbed = [hx.ols(X, y, weights=weights, absorb=a) for a in (None, firm, [firm, year])]
    for i, j in [(0, 1), (2, 0), (1, 2)]:
        close(hx.compare(absorbed[i], absorbed[j]), hx.compare(written[i], written[j]), 1e-7)
    for other in (hx.ols(X, 2 * y, weights=weights), hx.ols(X, y)):
        assert np.isnan(hx.compare(other, absorbed[1]).pvalue)


def test_an_f_test_that_rounding_decides_is_nan():
    X, y = realistic(6, (), 30, 3)
    scales = np.array([[1, 1, 1e8], [1, 1, 1e20], [1, 1, 1e30]])[:, None]
    fit, expected = hx.ols(X * scales, y), hx.ols(X, y).fvalue
    close(fit.f_test([[0, 1, 1], [0, 1, -1]]).fvalue, np.array([expected, np.nan, np.nan]), 1e-4)
    close(fit.f_test(np.eye(3)[1:]).fvalue, np.full(3, expected))
    with pytest.raises(ValueError, match="at least one row"):
        fit.f_test(np.zeros((0, 3)))


def test_a_saturated_design_is_not_factored_again_for_each_response(monkeypatch):
    rng = np.random.default_rng(5)
    X, Y = hx.add_intercept(rng.normal(size=(12, 11))), rng.normal(size=(200, 12))
    Y[0], redone, redo = 0.1, [], dense.redo
    monkeypatch.setattr(dense, "redo", lambda *a, **k: redone.append(~a[2]) or redo(*a, **k))
    fit = hx.ols(X, Y)
    assert redone[-1].sum() <= 2
    assert fit.status[0] == hx.Status.SATURATED | hx.Status.CONSTANT_RESPONSE
    assert (fit.status[1:] == hx.Status.SATURATED).all()
    close(fit.coef, np.linalg.solve(X, Y.T).T, atol=1e-12)


@pytest.mark.parametrize("twin", ["Alpha ", "ALPHA"])
def test_one_label_in_two_spellings_is_refused(twin):
    labels = ["Alpha", twin, "Alpha", "Beta", "Beta", "Beta"]
    for call in (hx.ols_groups, lambda X, y, labels: hx.ols(X, y, clusters=labels)):
        with pytest.raises(ValueError, match="written in two ways"):
            call(BASE_X, BASE_Y, labels)
    assert hx.ols_groups(BASE_X, BASE_Y, ["AA", "Aa", "aa"] * 2).shape == (3,)
