"""Tells which of PyTorch's tracers and transforms is running the current call."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def is_traced() -> bool:
    """Whether `torch.compile`, `torch.export` or `torch.jit.trace` is recording."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dynamo_is_exporting() -> bool:
    """Dynamo runs this function instead of tracing it, which PyTorch 2.7 needs.

    That version traces `is_exporting()` as always true, and sets no flag during a strict export.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return torch.compiler.is_exporting() or InstructionTranslator.current_tx().export


def is_exporting() -> bool:
    """Whether `torch.export` is recording. Raises under `torch.jit.trace`."""
    if torch.compiler.is_dynamo_compiling():
        return _dynamo_is_exporting()
    if torch._C._is_tracing():
        raise RuntimeError("Linear: torch.jit.trace is not supported; use torch.export")
    return torch.compiler.is_exporting()


def has_active_modes() -> bool:
    """Whether a dispatch mode or a function mode, such as a tracer's, must see each operator."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def is_unobserved(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor, and nothing would record an operator that took it."""
    return (
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and not (
            (x.requires_grad and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._len_torch_function_stack()
        )
    )


def is_in_make_fx() -> bool:
    if torch.compiler.is_dynamo_compiling() or not has_active_modes():
        return False
    mode = torch._ops._get_dispatch_mode_pre_dispatch(_PROXY_MODE)  # type: ignore[no-untyped-call]
    return (mode or torch._C._get_dispatch_mode(_PROXY_MODE)) is not None


def can_read(tensor: Tensor) -> bool:
    """Whether Python can use the tensor's values, without hiding that from a tracer."""
    return not (
        is_traced()
        or type(tensor) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or is_in_make_fx()
    )
