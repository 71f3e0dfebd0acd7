import os

import jax
import pytest

# Four CPU devices to shard over. They cost nothing where a test does not use them.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_addoption(parser):
    parser.addoption("--first-case", action="store_true", help="run one case of each test")


def pytest_collection_modifyitems(config, items):
    if config.getoption("first_case"):
        first = {item.function: item for item in reversed(items)}
        items[:] = [item for item in items if first[item.function] is item]


def pytest_configure(config):
    """Most of the suite's time is compilation, so workers and later runs share the results."""
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True, scope="module")
def forget_programs():
    """XLA crashes once its compiled programs hold all the memory maps that Linux allows."""
    yield
    jax.clear_caches()
