"""What a run leaves on disk: its checkpoints, its history, and the state that it resumes from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

import filelock
import msgspec

from tdt_deploy.architecture import Architecture, Widths, paper_network
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike, write_errors
from tdt_deploy.metrics import Accuracy
from tdt_deploy.model.checkpoint import save_authors_layout, save_checkpoint
from tdt_deploy.model.checkpoint_file import unpack, write_torch_file
from tdt_deploy.model.network import TDTracker
from tdt_deploy.outputs import check_folder
from tdt_deploy.spec import Block, Variant
from tdt_deploy.storage import from_json, to_json, write_json
from tdt_deploy.training.recipe import Recipe
from tdt_deploy.training.step import Stepper

_FORMAT = 2
LOCK_FILE = ".lock"


@dataclass(frozen=True)
class Validation:
    step: int
    loss: float | None  # the mean since the last report; None for the weights that --init gave
    accuracy: Accuracy | None  # on the held-out recordings


@dataclass
class History:
    recipe: Recipe
    network: Architecture
    data: str  # a hash of the recordings and their labels
    steps: int
    fine_tuning: bool = False  # at the recipe's `init_learning_rate`
    init_sha256: str | None = None  # of the weights from --init: empty without it, and None if not recorded
    step: int = 0  # how many are done
    seconds: float = 0
    cpu_seconds: float = 0
    recent_losses: list[float] = field(default_factory=list)  # since the last report
    reports: list[Validation] = field(default_factory=list)
    format: int = _FORMAT

    @property
    def learning_rate(self) -> float:
        return self.recipe.init_learning_rate if self.fine_tuning else self.recipe.learning_rate

    def best(self) -> Validation | None:
        scored = {at: report.accuracy.mean_px for at, report in enumerate(self.reports) if report.accuracy}
        return self.reports[min(scored, key=scored.__getitem__)] if scored else None


def parse_history(text: str, source: str) -> History:
    return from_json(text, History, _FORMAT, source, {1: _from_format_1})


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It had the network as text: "no filter, binary map, Widths(spatial=(32, 64, 128), …)"."""
    blocks, _, widths = fields["variant"].partition(", Widths")
    sizes: list[Any] = [int(size) for size in re.findall(r"\d+", widths)]
    kept = [f"no {block}" not in blocks for block in get_args(Block)]
    variant = Variant(kept[0], kept[1], kept[2], blocks.rpartition(", ")[2].replace(" ", "_"))
    network = paper_network(variant, Widths(tuple(sizes[:3]), tuple(sizes[3:6]), *sizes[6:]))
    return fields | {"network": msgspec.to_builtins(network)}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock however this process ends."""
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(folder / LOCK_FILE).acquire(blocking=False)
        except filelock.Timeout as error:
            raise BadInput(
                f"Another run is training in {folder}. Wait for it, or choose another folder."
            ) from error
    with held:
        yield


class RunFolder:
    def __init__(self, path: PathLike, recipe: Recipe) -> None:
        self.path, self._format = check_folder(path), recipe.format
        suffix = ".safetensors" if recipe.format == "fp16" else ".pth"
        self.best, self.last = self.path / f"best{suffix}", self.path / f"last{suffix}"
        self._state, self._history = self.path / "state.pt", self.path / "history.json"

    def open(self, fresh: History, stepper: Stepper, resume: bool) -> History:
        """Put the saved state into `stepper` and return its history, or `fresh` if no step was saved yet."""
        if not self._state.exists():
            if taken := [path for path in (self.best, self.last, self._history) if path.exists()]:
                raise BadInput(
                    f"{taken[0]} exists, with no {self._state.name} to resume from. Choose another folder."
                )
            return fresh
        stored = unpack(self._state, self._state.read_bytes())
        saved = parse_history(str(stored.get("history")), f"The training state {self._state}")
        if not saved.step:  # it stopped before it had anything to lose, perhaps for want of memory
            if saved.best():
                RunFolder(self.path, saved.recipe).best.unlink(missing_ok=True)
            return fresh
        if not resume:
            raise BadInput(f"{self.path} already holds a run. Add --resume, or choose another folder.")
        was, now = (
            asdict(history.recipe) | {"--init": history.network, "recordings or labels": history.data}
            for history in (saved, fresh)
        )
        del now["learning_rate" if saved.fine_tuning else "init_learning_rate"]  # the run does not use it
        if fresh.init_sha256 and saved.init_sha256 is not None:  # resuming needs no --init, but no other
            was["--init"], now["--init"] = (
                (saved.network, saved.init_sha256),
                (fresh.network, fresh.init_sha256),
            )
        if changed := [key for key in now if was[key] != now[key]]:
            raise BadInput(
                f"The run in {self.path} began with other settings: {', '.join(changed)}. Resume it with the "
                f"command that began it, or start a run in another folder with --init {self.last}."
            )
        stepper.restore(stored["stepper"])
        return saved

    def save(self, history: History, stepper: Stepper) -> None:
        """The state goes first. A run that is killed after it writes the other files again on resuming."""
        write_torch_file(self._state, {"history": to_json(history), "stepper": stepper.state()})
        if history.step:
            self._save_network(stepper.network, self.last)
        if (best := history.best()) and best.step == history.step:
            self._save_network(stepper.network, self.best)
        write_json(self._history, history)

    def _save_network(self, network: TDTracker, path: Path) -> None:
        if self._format == "authors":
            save_authors_layout(network, path)
        else:
            save_checkpoint(network, path, half=self._format == "fp16")
