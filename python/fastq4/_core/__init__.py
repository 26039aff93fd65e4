"""The bottom layer: arrays, argument checks, the format table, primitive steps and settings."""

# The extension module belongs to this layer, so the others import it from here.
from .. import _fastq4 as _fastq4
