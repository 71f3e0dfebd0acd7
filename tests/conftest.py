import gc
import os

import jax
import pytest

from hatrix._execution.hardware import keep_temporaries

# Four CPU devices to shard over. They cost nothing where a test does not use them.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share any GPU
os.environ.setdefault("MPLBACKEND", "Agg")
# Optimising takes half of the compiler's time. CI also tests accuracy with XLA_FLAGS empty.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_configure(config):
    """Most of the suite's time is compilation, so workers and later runs share the results."""
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    keep_temporaries()  # or the first test to measure memory would count its untouched block
    # Tracing makes millions of objects, and notes where each step was written: a tenth of the time.
    gc.set_threshold(100_000, 50, 100)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)


@pytest.fixture
def on_a_cpu(monkeypatch):
    """For tests of what hatrix does on a CPU, on a machine that has a GPU too."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # for the processes that a test starts
    jax.config.update("jax_default_device", "cpu")
    yield
    jax.config.update("jax_default_device", None)
