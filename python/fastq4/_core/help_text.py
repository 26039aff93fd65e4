"""Keeps the signatures that `help()` shows short."""

import inspect
from collections.abc import Callable
from typing import Any


def hide_annotations(function: Callable[..., Any]) -> None:
    """For generated constructors, whose annotations would be shown with every alias expanded."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    function.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
