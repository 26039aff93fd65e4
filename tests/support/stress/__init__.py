"""Stress harnesses: data races, forks, failing allocations, leaks and fuzzed input."""
