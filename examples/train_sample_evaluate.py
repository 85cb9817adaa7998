"""Train on greyscale pictures of soft blobs, turn squares into blobs, and score the results.

Usage: python examples/train_sample_evaluate.py OUT [STEPS]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

out, steps = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "300"
rng = np.random.default_rng(0)
for name, count in [("blobs", 200), ("squares", 8)]:
    (out / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        offsets = (np.indices((24, 24)) - rng.uniform(8, 16, (2, 1, 1))) / rng.uniform(4, 7)
        shape = np.exp(-(offsets**2).sum(0)) if name == "blobs" else abs(offsets).max(0) < 0.8
        Image.fromarray(np.uint8(30 + 200 * shape)).save(out / name / f"{index}.png")

for command in [
    f"train blobs --out run --preset tiny --steps {steps}",
    "sample squares --model run --out results",
    "evaluate results --source squares --json scores.json",
]:
    subprocess.run([sys.executable, "-m", "sddm_fast", *command.split()], cwd=out, check=True)
