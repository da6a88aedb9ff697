"""What becomes of a variant that cannot run, or runs wrongly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..errors import Unsupported
from ..hardware.device import synchronize
from ..paths import public_text
from ..results import Row


class WrongResult(Exception):
    """A variant failed its parity check. The run goes on, and exits non-zero at its end."""


def relative_error(result: Tensor, reference: Tensor) -> float:
    """|result - reference| / |reference| in the 2-norm, computed in float64.

    It is 1 for a result of zeros, and infinite for a NaN. Another shape raises `WrongResult`.
    """
    result, reference = comparable(result, reference)
    return ((result - reference).norm() / reference.norm()).nan_to_num(torch.inf, torch.inf).item()


def comparable(result: Tensor, reference: Tensor) -> list[Tensor]:
    """Both in float64 on the CPU. If either is complex, each number becomes its two parts."""
    if result.shape != reference.shape:
        raise WrongResult(f"shape {list(result.shape)}, not {list(reference.shape)}")
    pair = [tensor.detach().cpu() for tensor in (result, reference)]
    if any(tensor.is_complex() for tensor in pair):
        return [torch.view_as_real(x.to(torch.complex128).resolve_conj()) for x in pair]
    return [tensor.double() for tensor in pair]


def failure_row(variant: str, metric: str, error: Exception) -> Row:
    """The row that says why `variant` has no value for `metric`.

    The status follows from `error`: `unsupported`, `wrong`, `out_of_memory` or `failed`. Only the
    error's text is kept, so that its traceback holds no memory.
    """
    message = public_text(" ".join(str(error).split()))[:400]
    message = message.encode(errors="backslashreplace").decode()  # a file's name may be no Unicode
    if isinstance(error, Unsupported | WrongResult):
        status = "unsupported" if isinstance(error, Unsupported) else "wrong"
        return Row(variant, metric, status=status, note=message or status)
    status = "out_of_memory" if _is_out_of_memory(error) else "failed"
    return Row(variant, metric, status=status, note=f"{type(error).__name__}: {message}")


@contextlib.contextmanager
def unsupported_on_error(device: torch.device) -> Iterator[None]:
    """Inside, an error becomes `Unsupported`, with its reason. Call a user's function in here.

    `WrongResult` and running out of memory stay as they are. So does a fault that leaves `device`
    unusable, such as an illegal address, since nothing can be measured after it.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        synchronize(device)  # after a fault, this raises it again
        if isinstance(error, Unsupported | WrongResult) or _is_out_of_memory(error):
            raise
        if isinstance(error, NotImplementedError) and str(error):
            raise Unsupported(str(error)) from error
        raise Unsupported(f"{type(error).__name__}: {error}".removesuffix(": ")) from error
    synchronize(device)  # a kernel's fault shows only now, and must not be blamed on the next


def _is_out_of_memory(error: BaseException) -> bool:
    cpu_allocator_failed = "can't allocate memory" in str(error)  # a plain RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or cpu_allocator_failed
