"""The public operations. Each checks its arguments and emits primitive steps."""
