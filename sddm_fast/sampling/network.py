from typing import Any

from sddm_fast.models import hardware, runner


def default_precision(model: Any, device: Any) -> str:
    return model.default_precision(hardware.choose(device))


def without_tf32(device: Any) -> Any:
    return runner.without_tf32()
