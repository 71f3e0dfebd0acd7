"""These tests need `jax[cuda13]`, and no GPU: `JAX_PLATFORMS=cpu pytest tests_cuda`."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "bench"))
# These spare only the polishing of each kernel's machine code. The kernels stay the same.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations"
)
