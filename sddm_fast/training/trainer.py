"""The training loop."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import owning, write_json
from sddm_fast.io.normalise import Pixels
from sddm_fast.io.terminal import progress_bar, say
from sddm_fast.models.formats import run
from sddm_fast.models.loading import find_device
from sddm_fast.models.model import Model
from sddm_fast.ops import backends
from sddm_fast.training import state as stored
from sddm_fast.training.loss import Loss
from sddm_fast.training.options import TrainOptions
from sddm_fast.training.recipe import make_recipe
from sddm_fast.training.report import Previews, plot_losses

_MIXED = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
_VALIDATION_BATCHES, _LOG_POINTS = 4, 200


def learning_rate_share(step: int, steps: int) -> float:
    """A short warm-up, a plateau, and a straight fall over the last 40%."""
    return min((step + 1) / min(math.ceil(steps / 20), 500), 1.0, (steps - step) / (0.4 * steps))


class Trainer:
    def __init__(self, o: TrainOptions) -> None:
        self.options, wanted = o, find_device(o.device)
        on_gpu = wanted.type == "cuda"
        if on_gpu and wanted.index is not None and "LOCAL_RANK" not in os.environ:
            torch.cuda.set_device(wanted)
        precision = o.precision or (
            "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(False) else "float32"
        )
        if precision == "float16" and not on_gpu:
            raise InputError("--precision float16 needs a GPU: use bfloat16")
        AcceleratorState._reset_state(True)  # it would remember an earlier run in this process
        self.accelerator = Accelerator(cpu=wanted.type == "cpu", mixed_precision=_MIXED[precision])
        self.device, self.main = self.accelerator.device, self.accelerator.is_main_process
        self.backend = backends.choose(o.backend, self.device, torch.float32)

        self.recipe = r = make_recipe(o, on_gpu)
        self.previews = None if o.classify else Previews(r.batches, o)
        unet = r.unet.to(self.device).train()
        unet.use_backend(backends.beside(self.backend))
        if on_gpu and self.backend != "reference":
            unet.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(
            unet.parameters(), r.learning_rate, (0.9, 0.99), weight_decay=0.01, fused=True
        )
        b = r.batches
        identity = {
            "data set": [
                c.fingerprint() for c in (b.targets, b.sources, b.others) if c is not None
            ],
            "network": asdict(unet.config),
            "model setting": asdict(replace(r.model, source=Pixels(), target=Pixels())),
            "batch size": b.batch_size * o.accumulate * self.accelerator.num_processes,
            "crop or augmentation": (b.crop, b.augment),
            "learning rate, EMA or loss": (r.learning_rate, o.ema, o.moment_loss),
            "seed or --init": (o.seed, o.init),
        }
        self.state = stored.State(unet, optimizer, self.accelerator.scaler, identity)
        self.loss, self.optimizer = self.accelerator.prepare(
            Loss(unet, r.model, o.moment_loss, self.backend), optimizer
        )
        self.waiting = self.working = 0.0  # seconds spent on the loader, and on steps

    def run(self) -> None:
        o, r, state = self.options, self.recipe, self.state
        with owning(o.out) if self.main else nullcontext():
            if (o.out / stored.FILE).exists():
                state.restore(o.out)
            elif any((o.out / name).exists() for name in ("config.json", "model.safetensors")):
                raise InputError(
                    f"{o.out} holds a model that this would overwrite: use another --out"
                )
            self.accelerator.wait_for_everyone()
            if self.main:
                weights = sum(parameter.numel() for parameter in state.unet.parameters())
                say(
                    f"{len(r.batches.targets)} images, {weights / 1e6:.2f} M weights, "
                    f"backend {self.backend} on {self.device}, from step {state.step}"
                )
            self._train()
            if self.main:
                self._publish()
                if self.working:
                    say(f"The loader took {self.waiting / self.working:.1%} of the steps' time.")
                flag = "--extractor" if o.classify else "--model"
                say(f"Trained for {state.step} steps. Use it with {flag} {o.out}")
        self.accelerator.end_training()

    def _train(self) -> None:
        o, steps, state = self.options, self.recipe.steps, self.state
        save_every, log_every = (
            o.save_every or min(math.ceil(steps / 5), 2000),
            math.ceil(steps / _LOG_POINTS),
        )
        batches, losses = self._batches(), []
        with progress_bar("training", steps, state.step, self.main) as advance:
            while state.step < steps:
                losses.append(self._step(batches))
                advance(1, f"loss {losses[-1]:.4f}")
                saving = state.step % save_every == 0 or state.step == steps
                if saving or state.step % log_every == 0:
                    state.history.append({"step": state.step, "training": float(np.mean(losses))})
                    losses = []
                if saving and not state.is_finite():
                    raise self._diverged()
                if saving and self.main:
                    state.history[-1]["validation"] = self._validate()
                    state.save(o.out)
                    if state.step < steps:
                        self._publish()

    def _batches(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        rank, world = self.accelerator.process_index, self.accelerator.num_processes
        each = self.options.accumulate * world
        numbers = range(self.state.step * each + rank, self.recipe.steps * each, world)
        # On a CPU the cores are busy with the step, so workers would gain nothing.
        workers = (
            0 if self.device.type == "cpu" else min(8, max((os.cpu_count() or 1) // world - 1, 1))
        )
        loader = torch.utils.data.DataLoader(
            self.recipe.batches,
            None,
            sampler=numbers,
            num_workers=workers,
            pin_memory=self.device.type == "cuda",
        )
        return zip(numbers, loader, strict=True)

    def _moved(self, number: int, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        # Noise, timesteps and dropout follow the batch's number, so a resumed run repeats them.
        torch.manual_seed(
            int(np.random.default_rng([self.options.seed, number, 2]).integers(2**63))
        )
        return {name: value.to(self.device, non_blocking=True) for name, value in batch.items()}

    def _step(self, batches: Iterator[tuple[int, dict[str, Tensor]]]) -> float:
        o, accelerator, began = self.options, self.accelerator, time.perf_counter()
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate * learning_rate_share(
                self.state.step, self.recipe.steps
            )
        total = torch.zeros((), device=self.device)
        for part in range(o.accumulate):
            asked = time.perf_counter()
            batch = self._moved(*next(batches))
            self.waiting += time.perf_counter() - asked
            with nullcontext() if part == o.accumulate - 1 else accelerator.no_sync(self.loss):
                loss = self.loss(batch) / o.accumulate
                accelerator.backward(loss)
            total += loss.detach()
        norm = accelerator.clip_grad_norm_(self.loss.parameters(), 1.0)
        value = float(accelerator.reduce(total, "mean"))
        # In float16 the scaler finds its scale by overflowing, and skips those steps itself.
        if not math.isfinite(value) or not (accelerator.scaler or norm.isfinite()):
            raise self._diverged()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state.update_average(o.ema)
        self.state.step += 1
        self.working += time.perf_counter() - began
        return value

    def _diverged(self) -> InputError:
        return InputError(
            f"the loss stopped being finite at step {self.state.step + 1}; any checkpoint in "
            f"{self.options.out} is from before that. Lower --learning-rate, or check the data"
        )

    @torch.no_grad()
    def _validate(self) -> float:
        loss = Loss(self.state.average, self.recipe.model, 0.0, self.backend).to(self.device)
        batches = replace(self.recipe.batches, held_out=True)
        return float(
            np.mean([float(loss(self._moved(n, batches[n]))) for n in range(_VALIDATION_BATCHES)])
        )

    def _publish(self) -> None:
        """Writes what follows from the state: the model, the losses and a preview."""
        out, state = self.options.out, self.state
        run.save(out, state.average, self.recipe.model)
        write_json(out / "report" / "losses.json", {"history": state.history})
        plot_losses(out / "report" / "losses.png", state.history)
        if self.previews:
            model = Model(state.average, self.recipe.model, self.backend)
            self.previews.save(out / "report" / f"preview-{state.step:06d}.png", model)
