"""The benchmark suites, by their names on the command line."""

from suites import (
    caches,
    downloads,
    encoders,
    floats,
    formats,
    fusion,
    gpu,
    loading,
    main,
    model,
    ops,
    peers,
    sampling,
    strategies,
    threads,
    tune,
)

SUITES = {
    "main": main.SUITE,
    "formats": formats.SUITE,
    "floats": floats.SUITE,
    "downloads": downloads.SUITE,
    "model": model.SUITE,
    "caches": caches.SUITE,
    "sampling": sampling.SUITE,
    "peers": peers.SUITE,
    "ops": ops.SUITE,
    "encoders": encoders.SUITE,
    "loading": loading.SUITE,
    "fusion": fusion.SUITE,
    "strategies": strategies.SUITE,
    "threads": threads.SUITE,
    "gpu": gpu.SUITE,
    "tune": tune.SUITE,
}
