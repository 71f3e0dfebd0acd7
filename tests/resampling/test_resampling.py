"""Most tests share one shape of data, and so their compiled code."""

import itertools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from oracles import close

import hatrix as hx
from hatrix._distributions.draws import read_seed
from hatrix._execution import Operand
from hatrix._resampling import shuffles

N, MODELS, REPS = 24, 600, 199
_rng = np.random.default_rng(0)
_z = _rng.normal(size=N)
X = np.column_stack([np.ones(N), _z, 2 * _z, _z + _rng.normal(size=N)])  # rank 3
Y = 3 * _z + _rng.normal(size=(MODELS, N))
L, LIVE = np.array([0, 0, 0, 1.0]), [0, 1, 3]


def freedman_lane(Y, nuisance, tested, shuffle):
    """Signed √F of each response, after `shuffle` has acted on its reduced model's residuals."""
    fitted = Y @ np.linalg.pinv(nuisance).T @ nuisance.T
    Y, full = fitted + shuffle(Y - fitted), np.column_stack([nuisance, tested])
    coef, rss = np.linalg.lstsq(full, Y.T)[:2]
    reduced = np.linalg.lstsq(nuisance, Y.T)[1]
    F = np.maximum(reduced - rss, 0) / tested.shape[1] / (rss / (len(full) - full.shape[1]))
    return np.sign(coef[-1]) * np.sqrt(F)


def check_against(test, null):
    """`null (shuffles, models)` starts with the data themselves."""
    close(test.pvalue, np.mean(null >= null[0] - 1e-7, 0))
    close(test.fwer_pvalue, np.mean(null.max(1)[:, None] >= null[0] - 1e-7, 0))
    close(np.sort(test.null_max), np.sort(null[1:].max(1)), rtol=1e-7, atol=1e-7)


def test_permutations_within_blocks_equal_full_enumeration():
    blocks = np.r_[0, 1, 0, 1, 0, 1, 1, 2 : N - 5]
    null = []
    for a, b in itertools.product(*map(itertools.permutations, ([0, 2, 4], [1, 3, 5, 6]))):
        order = np.arange(N)
        order[[0, 2, 4, 1, 3, 5, 6]] = a + b
        null.append(freedman_lane(Y, X[:, :2], X[:, 3:], lambda e, o=order: e[:, o]))
    test = hx.permutation_test(X, Y, L, blocks=blocks, alternative="less")
    close(test.statistic, null[0], rtol=1e-7)
    check_against(test, -np.array(null))


def test_sign_flips_of_an_f_test_equal_full_enumeration():
    blocks = np.arange(N) % 6
    flips = [np.array(signs)[blocks] for signs in itertools.product([1, -1], repeat=6)]
    null = [freedman_lane(Y, X[:, :1], X[:, [1, 3]], lambda e, s=s: e * s) ** 2 for s in flips]
    rows = [[0, 1, 2, 0], [0, 0, 0, 1], [0, 1, 2, 1]]
    test = hx.permutation_test(X, Y, rows, method="flip", blocks=blocks)
    close(test.statistic, null[0])
    check_against(test, np.array(null))
    assert test.pvalue.min() == 2 / 64  # flipping every sign ties with the data


@pytest.fixture(scope="module")
def tested():
    return hx.permutation_test(X, Y, L, REPS)


def test_error_rates_are_nominal(tested):
    assert abs(np.mean(tested.pvalue <= 0.1) - 0.1) < 3 * (0.09 / MODELS) ** 0.5
    rng, families = np.random.default_rng(1), 200
    smallest = [
        hx.permutation_test(
            X, 3 * _z + rng.normal(size=(30, N)) + rng.normal(size=N), L, REPS, seed
        ).fwer_pvalue.min()
        for seed in range(families)
    ]
    assert abs(np.mean(np.array(smallest) <= 0.2) - 0.2) < 3 * (0.16 / families) ** 0.5


def test_bad_responses_leave_the_others_unchanged(tested):
    """A response without a test leaves the others alone."""
    bad = np.array([np.zeros(N), np.full(N, 0.1), X[:, 3], np.r_[np.nan, Y[0, 1:]], Y[0] * np.inf])
    test = hx.permutation_test(X, np.vstack([bad, Y]), L, REPS)
    assert np.isnan([test.statistic[:5], test.pvalue[:5], test.fwer_pvalue[:5]]).all()
    assert (test.status[:5] & ~hx.Status.RANK_DEFICIENT).all()
    np.testing.assert_array_equal(test.pvalue[5:], tested.pvalue)
    np.testing.assert_array_equal(test.fwer_pvalue[5:], tested.fwer_pvalue)


def test_means_and_units_change_no_p_value_and_none_is_zero(tested):
    moved = hx.permutation_test(X + 1e7 * L, 1e-30 * (Y + 1e7), L, REPS)
    close((moved.pvalue, moved.fwer_pvalue), (tested.pvalue, tested.fwer_pvalue))
    strong = hx.permutation_test(X, Y + 1e9 * X[:, 3], L, REPS)
    assert (strong.fwer_pvalue == 1 / (REPS + 1)).all()
    assert np.isnan(hx.permutation_test(X, Y, [0, 1.0, 0, 0], REPS).pvalue).all()  # not estimable


@pytest.mark.parametrize("method", ["residual", "wild"])
def test_bootstrap_errors_approach_their_closed_forms(method):
    boot = hx.bootstrap(X, Y[:3], 4000, method=method)
    for i in range(3):
        fit = sm.OLS(Y[i], X[:, LIVE]).fit(cov_type="HC2" if method == "wild" else "nonrobust")
        close(boot.stderr[i, LIVE], fit.bse, rtol=0.04)
        assert np.all(np.abs(boot.draws[:, i, LIVE].mean(0) - fit.params) < 4 * fit.bse / 4000**0.5)
    assert np.isnan(boot.stderr[:, 2]).all() and (boot.failed[:, LIVE] == 0).all()


def test_residual_intervals_cover_and_are_the_quantiles_of_the_draws():
    boot = hx.bootstrap(X, Y, 4000, method="residual")
    lower, upper = boot.conf_int(0.9, "percentile")
    quantiles = np.quantile(boot.draws[:, :9], [0.05, 0.95], axis=0, method="weibull")
    close((lower[:9], upper[:9]), tuple(quantiles))
    close(boot.conf_int(0.9, "basic"), (2 * boot.coef - upper, 2 * boot.coef - lower))
    # Normal quantiles on 21 df cover 88.5% of the time.
    assert abs(np.mean((lower[:, 3] < 0) & (upper[:, 3] > 0)) - 0.885) < 0.03
    lower, upper = boot.conf_int(0.9)
    close(upper[:9, 3] - lower[:9, 3], np.ptp(hx.ols(X, Y[:9]).conf_int(0.9), 0)[:, 3], rtol=0.06)
    assert np.isnan(boot.conf_int(0.9999)).all()


def test_pairs_equal_refitting_and_count_resamples_that_lose_a_column():
    rare = np.column_stack([X[:, :3], np.arange(N) < 2])
    responses = np.vstack([Y[2:] + 1e6, np.ones(N), np.full(N, np.nan)])
    clusters = np.arange(N) // 2
    boot = hx.bootstrap(rare, responses, 64, 3, clusters=clusters)
    units = Operand(clusters.astype(np.int32))
    counts = shuffles.table(shuffles.counts, read_seed(3), range(64), units).value
    for draw, count in zip(boot.draws, counts, strict=True):
        rows = np.repeat(np.arange(N), count)
        expected = np.linalg.lstsq(rare[rows][:, LIVE], responses[0, rows] - 1e6)[0]
        expected[2] = expected[2] if count[0] else np.nan
        close(draw[0, LIVE] - [1e6, 0, 0], expected, atol=1e-8)
    assert boot.failed[0].tolist() == [0, 0, 64, np.sum(counts[:, 0] == 0)]
    assert np.isnan(boot.draws[:, -1]).all() and not boot.stderr[-2, :2].any()
    assert np.isnan(boot.stderr[:, 3]).all()  # one cluster alone determines it


def test_the_wild_bootstrap_claims_nothing_from_a_row_of_leverage_one():
    boot = hx.bootstrap(np.column_stack([X[:, :3], np.arange(N) == 0]), Y[:1], 4000, method="wild")
    assert boot.failed[0].tolist() == [0, 0, 4000, 4000]


def test_resampling_works_under_transformations(tested):
    def resample(y, key):
        spread = hx.bootstrap(X, y, 16, key, method="residual").stderr[3]
        test = hx.permutation_test(X, y, L, REPS, key)
        return spread, test.pvalue

    both = jax.jit(jax.vmap(jax.value_and_grad(resample, has_aux=True), (0, None)))
    (spread, pvalue), slopes = both(Y[:3], jax.random.key(0))
    close(pvalue, tested.pvalue[:3])
    close(spread, hx.bootstrap(X, Y[:3], 99, method="residual").draws[:16, :3, 3].std(0, ddof=1))
    close((slopes * Y[:3]).sum(1), spread)  # Euler: the spread is homogeneous in y


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hx.permutation_test(X, Y, L, 0), ValueError, "reps must be at least 1"),
        (lambda: hx.permutation_test(X, Y.T, L), ValueError, "axis=0"),
        (lambda: hx.permutation_test(X[None], Y, L), ValueError, "one design"),
        (lambda: hx.permutation_test(X, Y, L[:2]), ValueError, "L must have shape"),
        (lambda: hx.permutation_test(X, Y, [L, L], alternative="less"), ValueError, "one row"),
        (lambda: hx.permutation_test(X, Y, L, blocks=np.arange(N)), ValueError, "No two rows"),
        (lambda: hx.permutation_test(X, Y, L, blocks=[0, 1]), ValueError, "blocks must have"),
        (lambda: hx.bootstrap(X, Y, method="jackknife"), ValueError, "method must be"),
        (lambda: hx.bootstrap(X, Y, clusters=np.zeros(N)), ValueError, "two or more"),
        (lambda: hx.bootstrap(X, Y, 10**9), MemoryError, "slices"),
    ],
)
def test_bad_requests_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


BASE = np.array([1.0, 3, 2, 5, 4, 7])


def test_what_permuting_cannot_test_is_tested_by_flipping_signs():
    assert hx.permutation_test(np.ones((6, 1)), BASE, [1]).pvalue == 0.03125
    pairs, arm = np.arange(N) // 2, np.arange(N) // 12
    for design, rows, blocks, method in [
        (X[:, LIVE], [1, 0, 0], None, "flip"),  # an intercept
        (np.eye(2)[arm], [1, 0], None, "flip"),  # one group's mean
        (np.eye(2)[arm], [1, -1], None, "permute"),
        (100 + X[:, 3:], [1], None, "flip"),
        (hx.add_intercept(arm), [0, 1], pairs, "flip"),  # constant within blocks
        (np.c_[X[:, :2], arm], [[0, 1, 0], [0, 0, 1]], pairs, "flip"),
        (np.c_[X[:, :2], arm], [0, 1, 0], pairs, "permute"),
    ]:
        chosen, named = (
            hx.permutation_test(design, Y[:4], rows, REPS, blocks=blocks, method=m).pvalue
            for m in ("auto", method)
        )
        close(chosen, named)


@pytest.mark.parametrize("sentinel", [999_999, 999_999_999])
def test_a_sentinel_in_float32_changes_no_count(sentinel):
    x, y = np.arange(7) % 2, np.float32([1, 9, 2, 8, 3, sentinel, 4])
    sums = [sum(map(int, three)) for three in itertools.combinations(y, 3)]
    with jax.enable_x64(False):
        design = jax.numpy.asarray(hx.add_intercept(x), np.float32)
        test = hx.permutation_test(design, y, [0, 1], alternative="greater")
    close(test.pvalue, np.mean(np.array(sums) >= int(y[x == 1].astype(int).sum())), rtol=1e-6)


def results(function, X, y, **options):
    if function == "permute" or function == "flip":
        return hx.permutation_test(X, y, L, REPS, method=function, **options).pvalue
    if function == "test":
        return hx.bootstrap_test(X, y, L, REPS, **options).pvalue
    boot = hx.bootstrap(X, y, REPS, method=function, **options)
    return np.stack([boot.stderr, *boot.conf_int()], -1)


@pytest.mark.parametrize("function", ["permute", "flip", "test", "pairs", "residual", "wild"])
def test_row_options_equal_dropping_shifting_and_scaling_by_hand(function):
    kept, y, w = np.arange(N) % 5 != 1, Y[:3], np.linspace(0.5, 3, N)
    gaps, scale = np.where(kept, y, np.nan), np.sqrt(w[kept])
    expected = results(function, X[kept] * scale[:, None], (y - 1 / w)[:, kept] * scale)
    close(results(function, X, gaps.T, weights=w * kept, offset=1 / w, axis=0), expected, rtol=1e-7)
    close(results(function, X, gaps, weights=w, offset=1 / w, nan_policy="omit"), expected, 1e-7)
    with pytest.raises(ValueError, match="holds NaN"):
        results(function, X, gaps, nan_policy="raise")


def test_each_response_is_shuffled_among_its_own_rows():
    design, y = X[:6, [0, 3]], Y[:3, :6].copy()
    y[0, 1], y[1, [2, 5]] = np.nan, np.nan
    test = hx.permutation_test(design, y, [0, 1], nan_policy="omit")
    for i, kept in enumerate(np.isfinite(y)):
        orders = np.array(list(itertools.permutations(y[i, kept])))
        r = np.abs(np.corrcoef(design[kept, 1], orders)[0, 1:])
        close(test[i].pvalue, np.mean(r >= r[0] - 1e-12))
    assert (test.fwer_pvalue >= test.pvalue).all() and test[0].null_max.shape == (719,)


def test_a_bootstrap_indexes_by_batch_and_omits_each_models_own_rows():
    y = Y[:2].copy()
    y[1, :4] = np.nan
    for method, clusters in [("pairs", np.arange(N) // 2), ("wild", np.arange(N)), ("pairs", None)]:
        boot = hx.bootstrap(X, y, 40, method=method, clusters=clusters, nan_policy="omit")
        rest = None if clusters is None else clusters[4:]
        alone = hx.bootstrap(X[4:], y[1, 4:], 40, method=method, clusters=rest)
        close((boot[1].draws, boot[1].conf_int()), (alone.draws, alone.conf_int()), rtol=1e-7)
        assert boot.shape == (2,) and boot.draws.shape == (40, 2, 4)


def test_mapped_designs_keys_and_clusters_equal_a_loop():
    def each(X, y, seed, clusters):
        wild = hx.bootstrap_test(X, y, [0, 1], 39, clusters, seed=seed)
        return wild.pvalue, hx.permutation_test(X, y, [0, 1], 39, seed).fwer_pvalue

    designs = np.stack([X[:, :2], np.c_[_z > 0, _z <= 0]])  # the second needs flips
    labels = np.stack([np.arange(N) % 6, np.arange(N) % 14])
    arguments = designs, Y[:6].reshape(2, 3, N), np.arange(2), labels
    with jax.enable_x64(False):
        found = jax.jit(jax.vmap(each))(*arguments)
    for i in range(2):
        close([a[i] for a in found], list(each(*(a[i] for a in arguments))), rtol=1e-6)


def test_nearly_singular_resamples_of_float32_data_are_kept():
    rng = np.random.default_rng(0)
    X = hx.add_intercept(2000 + rng.normal(size=(30, 8, 3))).astype(np.float32)
    y = (X.sum(-1) + rng.normal(size=(30, 8))).astype(np.float32)
    single, double = (hx.bootstrap(X.astype(t), y.astype(t), 199) for t in (np.float32, float))
    np.testing.assert_array_equal(single.failed, double.failed)
    np.testing.assert_allclose(single.stderr, double.stderr, 1e-3)
