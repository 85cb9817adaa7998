"""python -m sddm_fast.doctor"""

from sddm_fast.command import application
from sddm_fast.io.terminal import say


def doctor() -> None:
    """List the backends, say why any is missing, and check each against the reference."""
    import torch

    from sddm_fast.models.loading import find_device
    from sddm_fast.ops import backends, native, selfcheck

    best, cpu = find_device("auto"), torch.device("cpu")
    gpu = torch.cuda.get_device_name(best) if best.type == "cuda" else "no GPU"
    say(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {gpu}")
    say("reference  ok")
    wrong = False
    for name in backends.NAMES[1:]:
        device = cpu if name == "cpu" else best
        if obstacle := backends.obstacle(name, device.type):
            say(f"{name:<10} missing: {obstacle}")
        elif problems := selfcheck.mismatches(name, device):
            say(f"{name:<10} WRONG: {'; '.join(problems)}")
            wrong = True
        else:
            say(f"{name:<10} ok ({native.INSTRUCTION_SETS[0] if name == 'cpu' else device})")
    say(f"auto picks {backends.choose('auto', best, torch.float32)} on {best}")
    raise SystemExit(int(wrong))


if __name__ == "__main__":
    application(doctor)()
