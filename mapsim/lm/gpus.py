"""Detect the GPUs that are visible to this process."""

import logging
import os
import sys
from pathlib import Path

log = logging.getLogger(__name__)
VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
DRIVER_DEVICE_FILES = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"]


def count_gpus() -> int:
    """Return the number of GPUs that torch can run on."""
    device_count = _count_devices()
    if not device_count:
        return 0
    import torch

    if torch.cuda.is_available():
        return device_count
    log.warning(
        "torch detects %d GPUs but cannot initialize CUDA %s. The driver may be too old for it.",
        device_count,
        torch.version.cuda,
    )
    return 0


def _count_devices() -> int:
    """Count GPUs without initializing CUDA, after which CUDA_VISIBLE_DEVICES has no effect."""
    # Without a driver's device file there is no GPU, so the slow import of torch is skipped.
    # Windows has no such files.
    if sys.platform != "win32" and not any(Path(path).exists() for path in DRIVER_DEVICE_FILES):
        return 0
    import torch

    return torch.cuda.device_count()


def is_bfloat16_emulated() -> bool:
    """Return whether the GPU predates Ampere: torch emulates bfloat16, and vLLM rejects it."""
    import torch

    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def list_visible_gpus() -> list[str]:
    """Return each visible GPU's index or UUID, as CUDA_VISIBLE_DEVICES accepts it."""
    if VISIBLE_DEVICES_VARIABLE in os.environ:
        return [
            name
            for name in os.environ[VISIBLE_DEVICES_VARIABLE].split(",")
            if name not in ("", "-1")
        ]
    return list(map(str, range(_count_devices())))
