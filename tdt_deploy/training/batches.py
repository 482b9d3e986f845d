"""The batches of one phase. Each depends on the seed and its number alone, so a run can resume anywhere."""

import math
import sys
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tdt_deploy.training.augment import augment
from tdt_deploy.training.cache import Cached
from tdt_deploy.training.recipe import Recipe

_GPU_LOADERS = 2  # processes that prepare batches. On a CPU they would only take cores from the network
# Python's default way to start them imports the caller's script again, and so would begin its training anew.
_START_METHOD = "fork" if sys.platform == "linux" else None


class Batches(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """An epoch visits, in random order, every window that starts at a multiple of half its length."""

    def __init__(
        self, recordings: Sequence[Cached], recipe: Recipe, phase: int, rank: int = 0, processes: int = 1
    ) -> None:
        self.recordings, self.how, self.phase = recordings, recipe.augment, recipe.phase[phase]
        self.seed, self.share = (recipe.seed, phase), range(rank, self.phase.batch, processes)
        window = self.phase.window
        stride = math.ceil(window / 2)
        self.windows = np.array(
            [
                (index, start)
                for index, recording in enumerate(recordings)
                for start in range(0, max(len(recording) - window, 0) + stride, stride)
            ]
        )
        self._epoch, self._order = -1, self.windows

    def __len__(self) -> int:
        return self.phase.steps or math.ceil(self.phase.epochs * len(self.windows) / self.phase.batch)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        """This process's frames (B, T, C, 60, 80) and labels (B, T, 2)."""
        frames, xy = zip(*(self._sample(step * self.phase.batch + at) for at in self.share), strict=True)
        return torch.from_numpy(np.stack(frames)), torch.from_numpy(np.stack(xy)).float()

    def loader(self, steps: range, for_gpu: bool) -> Iterable[tuple[Tensor, Tensor]]:
        return torch.utils.data.DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=_GPU_LOADERS if for_gpu else 0,
            multiprocessing_context=_START_METHOD if for_gpu else None,
            pin_memory=for_gpu,
        )

    def _sample(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, place = divmod(number, len(self.windows))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([*self.seed, 0, epoch]).permutation(self.windows)
        index, start = self._order[place].tolist()
        recording, window = self.recordings[index], self.phase.window
        random = np.random.default_rng([*self.seed, 1, number])
        every = min(int(random.integers(self.how.speed_up)) + 1, max(len(recording) // window, 1))
        start = max(min(start, len(recording) - window * every), 0)
        frames, xy = recording.window(start, window, every)
        return augment(frames, xy, self.how, random)
