"""The public operations. Each checks its arguments and emits primitive steps."""

from . import at_operator as at_operator  # importing it gives QTensor its `@`
