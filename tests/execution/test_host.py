import _thread
import io
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from oracles import close, realistic

import hatrix as hx
from hatrix._execution import for_each, host, on_numpy, progress

X, Y = realistic(0, (512,), 12, 2)


def test_new_sizes_reuse_a_few_compiled_shapes(monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "jax")
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    def work(size):
        rows, y = X.reshape(-1, 2)[: 8 * size], Y.ravel()[: 8 * size]
        hx.ols(X[:size], Y[:size])
        hx.ols_groups(rows, y, np.arange(len(y)) % size)
        hx.ols_stream([(rows[:size], y[:size]), (rows[size:], y[size:])])

    work(300)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for size in range(260, 512, 21):
            work(size)
        assert len(compiled) <= 3
        jax.jit(lambda x: x + 1)(0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_calls_from_several_threads():
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda k: hx.ols(X, k * Y).coef / k, range(1, 25)))
    close(found, [(np.linalg.pinv(X) @ Y[..., None])[..., 0]] * 24, 1e-7)


def test_ctrl_c_stops_every_thread_after_its_tile():
    done = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def work(item, _):
        if item == 5:
            _thread.interrupt_main()
        time.sleep(0.005)
        done.append(item)

    with pytest.raises(KeyboardInterrupt):
        for_each(work, range(10_000), 3)
    assert len(done) < 1000


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_draws_a_bar_only_on_a_terminal(monkeypatch, terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY", -1)
    hx.ols(X, Y)
    assert ("models" in screen.getvalue()) == terminal


def test_running_out_of_device_memory_names_the_remedy(monkeypatch):
    def exhaust(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setenv("HATRIX_ENGINE", "jax")
    monkeypatch.setattr(host, "for_each", exhaust)
    with pytest.raises(MemoryError, match="slices of the batch"):
        hx.ols(X, Y)


def test_what_cannot_be_held_is_refused():
    with pytest.raises(MemoryError, match="slices of the batch"):
        hx.ols(X, np.broadcast_to(Y, (10**9, *Y.shape)))
    with pytest.raises(MemoryError, match="fewer series"):
        hx.ols_rolling(X, np.broadcast_to(Y, (10**9, *Y.shape)), 5)


@pytest.mark.parametrize("skip", [0, 1, 5])
def test_a_large_batch_is_read_in_place_wherever_it_starts(monkeypatch, skip):
    """Its calls hold several tiles each, and both its ends are copied."""
    monkeypatch.setenv("HATRIX_ENGINE", "jax")
    monkeypatch.setattr(host, "cores", lambda: 2)
    monkeypatch.setattr("hatrix._execution.drivers.tile_bytes", lambda _: 1 << 20)
    models, (some, y) = 4001 + 37 * skip, realistic(skip, (4500,), 40, 3)
    some[::7, :, 0] += np.linspace(0, 1, 40)  # not every first column is an intercept
    some, y = (np.r_[np.zeros(skip), a[:models].ravel()][skip:] for a in (some, y))
    some, y = some.reshape(models, 40, 3), y.reshape(models, 40)
    close(hx.ols(some, y).coef, (np.linalg.pinv(some) @ y[..., None])[..., 0], 1e-7, 1e-7)


@pytest.mark.parametrize(("n", "p"), [(61, 1), (333, 15), (1001, 33), (700, 70)])
@pytest.mark.parametrize("kind", [None, bool, float])
def test_cross_products_in_strips_and_runs(n, p, kind):
    rng = np.random.default_rng(p)
    table, origin = rng.normal(size=(13, n, p + 1)), rng.normal(size=(13, p + 1))
    weights = rng.integers(0, 3, (13, n)).astype(kind) if kind else None
    A = np.concatenate([table - origin[:, None], np.ones((13, n, 1))], -1)
    expected = np.einsum("bmi,bmj->ijb", A if kind is None else A * weights[..., None], A)
    if kind:
        table[weights == 0] = np.nan
    found = on_numpy.cross_products(table[..., :p], table[..., p], origin, weights)
    close(found, expected, 1e-11, 1e-11)
