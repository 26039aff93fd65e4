"""Splits a quantized matrix by rows across Dask workers, and checks the result against one process.

pip install . "dask[distributed]"
python examples/dask_shards.py
"""

from typing import Any

import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import fastq4

WORKERS, ROWS, COLS = 2, 4096, 1024


def multiply(shard: fastq4.QTensor, x: NDArray[np.float32]) -> NDArray[np.float32]:
    return fastq4.q4_matvec(shard, x)


def sharded_product(client: Any, w: fastq4.QTensor, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each worker receives only its own rows, still quantized, and packs them on arrival."""
    workers = list(client.nthreads())
    edges = np.linspace(0, len(w), len(workers) + 1, dtype=int)
    parts = []
    for worker, first, end in zip(workers, edges, edges[1:], strict=False):
        shard = client.scatter(w[first:end], workers=[worker], hash=False)
        parts.append(client.submit(multiply, shard, x, workers=[worker]))
    return np.concatenate(client.gather(parts), axis=-1)


def main() -> None:
    rng = np.random.default_rng(0)
    w = fastq4.quantize(rng.standard_normal((ROWS, COLS), dtype=np.float32)).pack()
    x = rng.standard_normal((8, COLS), dtype=np.float32)

    threads = max(fastq4.info()["threads"] // WORKERS, 1)  # the workers share this machine
    with (
        LocalCluster(  # type: ignore[no-untyped-call]
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,  # type: ignore[no-untyped-call]
    ):
        client.run(fastq4.configure, threads=threads)
        y = sharded_product(client, w, x)

    np.testing.assert_array_equal(y, fastq4.q4_matvec(w, x))
    print(f"{WORKERS} workers multiplied by {w}, with the same bits as one process")


if __name__ == "__main__":
    main()
