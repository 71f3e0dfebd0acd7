"""A sharded fit and a simulation study over several processes, each of which saves its share.

Under Slurm, `srun python several_machines.py OUT` finds the other processes by itself. Elsewhere,
start each process with `OUT ADDRESS:PORT PROCESSES ITS_NUMBER`.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import hatrix as hx

MODELS = 4096  # a multiple of the number of devices


def draw(key):
    z = hx.normal(key, (3, 40))
    return hx.add_intercept(z[:2].T), 1 + 0.5 * z[0] + z[2]


def replicate(key):
    return hx.ols(*draw(key)).tvalue[1]


def main(folder, address=None, processes=None, number=None):
    jax.config.update("jax_enable_x64", True)
    if address is None:
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            address,
            int(processes),
            int(number),
            coordinator_bind_address=address,  # by default it listens on every interface
            cluster_detection_method="deactivate",
        )
    share, me = MODELS // jax.process_count(), jax.process_index()
    mine = range(me * share, (me + 1) * share)

    # One global batch, of which each process holds only its own models.
    mesh = jax.make_mesh((jax.device_count(),), ("models",))
    sharding = jax.NamedSharding(mesh, jax.P("models"))
    X, y = jax.make_array_from_process_local_data(sharding, hx.simulate(draw, mine))
    coef = hx.ols(X, y).coef
    local = np.concatenate([shard.data for shard in coef.addressable_shards])

    # A replicate depends only on the seed and its number, so the ranges join into one study.
    np.savez(Path(folder) / f"part{me}.npz", coef=local, tvalue=hx.simulate(replicate, mine))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
