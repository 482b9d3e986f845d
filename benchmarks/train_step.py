"""A training step against a plain fp32 loop over the same network, loss and batch."""

import argparse
import copy

import torch
from common import report
from seeded import SMALL

from tdt_deploy.architecture import Widths, paper_network
from tdt_deploy.measure.timing import time_calls
from tdt_deploy.model.network import TDTracker
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.training.loss import heatmap_loss
from tdt_deploy.training.recipe import Phase, Recipe
from tdt_deploy.training.step import Stepper

RATE = 1e-4


def steps(widths: Widths, batch: int, window: int) -> dict:
    network = TDTracker(paper_network(widths=widths))
    frames = torch.from_numpy(probe_frames(batch * window)).unflatten(0, (batch, window))
    xy = torch.rand(batch, window, 2) * 60
    optimizer = torch.optim.AdamW(network.parameters(), RATE)

    def plain() -> None:
        optimizer.zero_grad()
        heatmap_loss(*network(frames), xy, 1).backward()
        optimizer.step()

    def ours(recipe: Recipe):
        stepper = Stepper(copy.deepcopy(network), recipe, torch.device("cpu"))
        stepper.start_phase(Phase())
        return lambda: stepper.step(frames, xy, 1, RATE)

    return {"plain fp32": plain, "train, fp32": ours(Recipe(precision="fp32")), "train": ours(Recipe())}


def profile(step) -> dict[str, float]:
    """Milliseconds in each of the costliest operators."""
    with torch.profiler.profile() as profiler:
        step()
    costliest = sorted(profiler.key_averages(), key=lambda row: -row.self_cpu_time_total)[:8]
    return {row.key.removeprefix("aten::"): round(row.self_cpu_time_total / 1e3, 1) for row in costliest}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a narrow network and a small batch")
    parser.add_argument("--json", metavar="F")
    arguments = parser.parse_args()
    rows = []
    for batch, window in [(2, 4)] if arguments.quick else [(6, 8), (2, 100)]:
        calls = steps(SMALL if arguments.quick else Widths(), batch, window)
        timed = time_calls(calls, seconds=0.2 if arguments.quick else 2)
        print(", ".join(f"{operator} {ms:.0f} ms" for operator, ms in profile(calls["train"]).items()))
        rows.append(
            {
                "windows × frames": f"{batch}×{window}",
                **{f"{name}, ms": round(t.p50) for name, t in timed.items()},
            }
        )
    report(rows, arguments.json)


if __name__ == "__main__":
    main()
