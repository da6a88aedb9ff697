import pytest
import torch
from attention_support import use_path
from support import KERNEL_DEVICE


@pytest.fixture(params=["torch", "kernel"])
def path(request, monkeypatch):
    """Tensors go to the CPU for the torch path, and to the GPU or interpreter for the kernels."""
    use_path(request.param, monkeypatch)
    with torch.device(KERNEL_DEVICE if request.param == "kernel" else "cpu"):
        yield request.param
