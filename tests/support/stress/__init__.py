"""Harnesses that strain the library: races, forks, lack of memory, and fuzzed input."""
