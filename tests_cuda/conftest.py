"""These tests need `jax[cuda13]`, and no GPU: `JAX_PLATFORMS=cpu pytest tests_cuda`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "bench"))
