"""The other libraries that the suites compare fastq4 with."""
