import pytest

from hatrix._execution import data, execute


@pytest.fixture(params=["numpy", "jax"])
def engine(request, monkeypatch):
    """Calls an elementwise function on one engine."""
    monkeypatch.setenv("HATRIX_ENGINE", request.param)
    return lambda function, *arrays: execute(function, *(data(a, 0) for a in arrays))
