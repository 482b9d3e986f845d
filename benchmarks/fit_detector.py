"""Train the post-processing's detector of blinks and eyes, on simulated eyes, scenes and noise alone.

python benchmarks/fit_detector.py tdt_deploy/postprocess/detector.safetensors
"""

import argparse

import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import save_file
from scenes import scene_events
from torch import nn
from torch.nn import functional

from tdt_deploy.postprocess.graph import BLOCK, BLOCKS
from tdt_deploy.simulator.motion import ACTIVITIES, log_uniform
from tdt_deploy.simulator.recordings import frames_of, simulate_recording

SEED = 900
EYE_FRAMES, SCENE_FRAMES, CLIP_FRAMES = 300, 40, 96
SETTLING_FRAMES = 8  # after a cut from one thing to another, which are not scored
UNSCORED = -1


class Detector(nn.Module):
    """Block counts (B, T, 2, 15, 20) to logits (B, T, 2): the lid is shut, and this is an eye."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 16, 5, 2, 2), nn.Conv2d(16, 32, 3, 2, 1)
        self.gru, self.head = nn.GRU(32, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, counts: torch.Tensor) -> torch.Tensor:
        x = (counts.flatten(0, 1) / BLOCK).contiguous(memory_format=torch.channels_last)
        x = self.conv2(self.conv1(x).relu()).relu().amax((2, 3))
        return self.head(self.gru(x.unflatten(0, counts.shape[:2]))[0])


def block_counts(frames: np.ndarray) -> np.ndarray:
    return (frames > 0).reshape(-1, 2, BLOCKS[1], BLOCK, BLOCKS[2], BLOCK).sum((3, 5), dtype=np.uint8)


def simulate(eyes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Block counts of eyes, half of which blink a lot; where they are closed; and block counts of scenes."""
    counts, closed = [], []
    for number in range(eyes):
        activity = ACTIVITIES.index("blinks") if number % 2 else number // 2 % len(ACTIVITIES)
        labels, pieces = simulate_recording(SEED, number * len(ACTIVITIES) + activity, EYE_FRAMES)
        counts.append(block_counts(frames_of(np.concatenate(list(pieces)), EYE_FRAMES)))
        closed.append(labels[:, 2])
    scenes = (scene_events(np.random.default_rng([SEED + 1, n]), 2 * SCENE_FRAMES) for n in range(eyes // 4))
    return (
        np.array(counts),
        np.array(closed),
        np.array([block_counts(frames_of(e, SCENE_FRAMES)) for e in scenes]),
    )


class Clips:
    """Eyes, scenes and empty views, cut one after another, moved, dimmed, and under noise and hot pixels."""

    def __init__(self, random: Generator, eyes: np.ndarray, closed: np.ndarray, scenes: np.ndarray) -> None:
        self.random, self.eyes, self.closed, self.scenes = random, eyes, closed, scenes
        densities = np.geomspace(1e-4, 0.15, 24)
        self.noise = [
            random.binomial(BLOCK**2, d, (2 * CLIP_FRAMES, *BLOCKS)).astype(np.uint8) for d in densities
        ]

    def clip(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts (T, 2, 15, 20) and targets (T, 2)."""
        random = self.random
        counts, targets = self._view()
        if random.random() < 0.3:
            cut = random.integers(CLIP_FRAMES)
            counts[cut:], targets[cut:] = (part[cut:] for part in self._view())
            targets[cut : cut + SETTLING_FRAMES] = UNSCORED
        counts = counts.round()
        if random.random() < 0.6:
            for polarity in range(2):
                noise, start = self.noise[random.integers(len(self.noise))], random.integers(CLIP_FRAMES)
                counts[:, polarity] += noise[start : start + CLIP_FRAMES, polarity]
            for _ in range(random.integers(30)):
                counts[(slice(None), *random.integers(BLOCKS))] += random.integers(1, 3)
        return counts.clip(max=BLOCK**2), targets

    def _view(self) -> tuple[np.ndarray, np.ndarray]:
        random, targets = self.random, np.zeros((CLIP_FRAMES, 2), np.float32)
        kind = random.choice(["eye", "scene", "nothing"], p=[0.83, 0.12, 0.05])
        if kind == "nothing":
            return np.zeros((CLIP_FRAMES, *BLOCKS), np.float32), targets
        speed = log_uniform(random, 0.8, 1.6)
        frames = (np.arange(CLIP_FRAMES) * speed).astype(int)
        if kind == "eye":
            eye = random.integers(len(self.eyes))
            frames += random.integers(EYE_FRAMES - frames[-1])
            counts, closed = self.eyes[eye, frames], self.closed[eye, frames]
            targets[:, 0], targets[:, 1] = closed, 1
            targets[: closed.argmin(), 0] = UNSCORED  # the lid fell before the clip began
        else:
            scene = self.scenes[random.integers(len(self.scenes))]
            counts = np.concatenate([scene, scene[::-1, ::-1]])[frames % (2 * SCENE_FRAMES)]  # there and back
        if random.random() < 0.2:
            return counts.astype(np.float32), targets
        return self._by_another_camera(counts / np.float32(BLOCK**2)) * BLOCK**2, targets

    def _by_another_camera(self, shares: np.ndarray) -> np.ndarray:
        """Shares of active cells (T, 2, 15, 20), from a camera with another place and response."""
        random, zoom = self.random, log_uniform(self.random, 0.75, 1.25)
        by_row = shares.sum((0, 1, 3)) ** 2 + 1e-6
        middle = np.average(np.arange(BLOCKS[1]), weights=by_row) - (BLOCKS[1] - 1) / 2
        height = zoom * random.uniform(0.85, 1.15)
        rows = _resampling(BLOCKS[1], height, random.uniform(-5.5, 5.5) - middle * height)
        columns = _resampling(BLOCKS[2], zoom * random.choice([-1, 1]), random.uniform(-2, 2))
        shares = (shares.reshape(-1, len(columns)) @ columns.T).reshape(shares.shape)
        shares = rows @ shares
        shares[1:] += random.uniform(0, 0.8) ** 3 * shares[:-1]  # slow pixels
        shares += random.uniform(0, 0.55) ** 3 * shares[:, ::-1]  # fine texture gives both polarities
        gain = np.float32(log_uniform(random, 0.7, 2.8) * random.uniform(0.7, 1.4, (2, 1, 1)))
        return np.tanh(gain * shares ** random.uniform(0.9, 1.6))


def _resampling(size: int, zoom: float, shift: float) -> np.ndarray:
    """(size, size): linear interpolation that zooms about the middle, then shifts."""
    places = np.arange(size) - (size - 1) / 2
    return (1 - abs((places[:, None] - shift) / zoom - places)).clip(min=0).astype(np.float32)


def fit(clips: Clips, steps: int, batch: int = 24) -> Detector:
    torch.manual_seed(SEED)
    detector = Detector()
    optimiser = torch.optim.AdamW(detector.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        counts, targets = (
            torch.tensor(np.array(part)) for part in zip(*(clips.clip() for _ in range(batch)), strict=True)
        )
        losses = functional.binary_cross_entropy_with_logits(detector(counts), targets, reduction="none")
        blink, eye = (losses * (targets != UNSCORED)).mean((0, 1))
        optimiser.zero_grad()
        (blink + 0.3 * eye).backward()
        nn.utils.clip_grad_norm_(detector.parameters(), 0.5)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {blink.item():.4f} for blinks, {eye.item():.4f} for eyes", flush=True)
    return detector


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--eyes", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=6000)
    given = parser.parse_args()
    trained = fit(Clips(np.random.default_rng(SEED), *simulate(given.eyes)), given.steps)
    save_file(trained.state_dict(), given.output)
