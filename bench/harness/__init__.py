"""What the suites share: checking, timing, the machine's limits and the report."""
