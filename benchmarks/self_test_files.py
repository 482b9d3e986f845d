"""PyTorch's answers for `doctor --self-test`. Run it to write the self-test's two files anew."""

from dataclasses import replace

import numpy as np
import torch
from seeded import SMALL, seeded

from tdt_deploy.architecture import paper_network
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.model.live import carried_logits
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.workflows.self_test import ANSWERS, CHECKPOINT


@torch.inference_mode()
def answers(frames):
    network, stream = load_checkpoint(CHECKPOINT).network, torch.tensor(frames)
    ticks = [torch.cat(pair) for pair in carried_logits(network, stream, len(frames), 0)]
    return {"window": torch.cat(network(stream[None]), -1)[0].numpy(), "live": torch.stack(ticks).numpy()}


if __name__ == "__main__":
    save_checkpoint(seeded(replace(paper_network(widths=SMALL), features=512)), CHECKPOINT, half=True)
    np.savez_compressed(ANSWERS, frames=probe_frames(20), **answers(probe_frames(20)))
