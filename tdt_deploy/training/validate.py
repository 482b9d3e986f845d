"""Score a network in training as `track` and `score` would: whole recordings, in windows of 100."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from tdt_deploy import spec
from tdt_deploy.decoding import decode
from tdt_deploy.metrics import Accuracy, accuracy
from tdt_deploy.training.cache import Cached


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer is back in its own mode, so that a frozen one stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    with torch.no_grad():
        yield
    for module, training in modes:
        module.training = training


def validate(model: nn.Module, recordings: Sequence[Cached], device: torch.device) -> Accuracy:
    found, truth = [], []
    with evaluating(model):
        for recording in recordings:
            for start in range(0, len(recording), spec.DEFAULT_WINDOW):
                frames, xy = recording.window(start, spec.DEFAULT_WINDOW)
                logits = model(torch.from_numpy(frames)[None].to(device))
                found.append(decode(*(head.cpu().numpy() for head in logits)).xy[0])
                truth.append(xy)
    return accuracy(np.concatenate(found), np.concatenate(truth))
