"""Measures an endpoint's latency and throughput, for `bench`, `tune` and the benchmarks."""
