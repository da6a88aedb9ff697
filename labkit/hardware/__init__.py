"""What device this is, what it can do, and its sensors."""

from .detection import detect
from .specs import DeviceSpec, devices, find_device

__all__ = ["DeviceSpec", "detect", "devices", "find_device"]
