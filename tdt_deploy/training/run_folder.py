"""What a run leaves on disk: its checkpoints, its history, and the state that it resumes from."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.metrics import Accuracy
from tdt_deploy.model.checkpoint import save_authors_layout, save_checkpoint
from tdt_deploy.model.checkpoint_file import unpack, write_torch_file
from tdt_deploy.model.network import TDTracker
from tdt_deploy.storage import from_json, to_json, write_json
from tdt_deploy.training.recipe import Recipe
from tdt_deploy.training.step import Stepper

_FORMAT = 1


@dataclass(frozen=True)
class Validation:
    step: int
    loss: float  # the mean since the last report
    accuracy: Accuracy | None  # on the held-out recordings


@dataclass
class History:
    recipe: Recipe
    variant: str
    data: str  # a hash of the recordings and their labels
    steps: int
    step: int = 0  # how many are done
    seconds: float = 0
    cpu_seconds: float = 0
    recent_losses: list[float] = field(default_factory=list)  # since the last report
    reports: list[Validation] = field(default_factory=list)
    format: int = _FORMAT

    def best(self) -> Validation | None:
        scored = {at: report.accuracy.mean_px for at, report in enumerate(self.reports) if report.accuracy}
        return self.reports[min(scored, key=scored.__getitem__)] if scored else None


class RunFolder:
    def __init__(self, path: PathLike, recipe: Recipe, resume: bool) -> None:
        self.path, self._format = Path(path), recipe.format
        suffix = ".safetensors" if recipe.format == "fp16" else ".pth"
        self.best, self.last = self.path / f"best{suffix}", self.path / f"last{suffix}"
        self._state, self._history = self.path / "state.pt", self.path / "history.json"
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"The output {self.path} is a file. Give a folder for the run.")
        if self._state.exists():
            if not resume:
                raise BadInput(f"{self.path} already holds a run. Add --resume, or choose another folder.")
        elif taken := [path for path in (self.best, self.last, self._history) if path.exists()]:
            raise BadInput(
                f"{taken[0]} exists, with no {self._state.name} to resume from. Choose another folder."
            )

    def resume(self, fresh: History, stepper: Stepper) -> History:
        """Put the saved state into `stepper` and return its history, or `fresh` if nothing was saved yet."""
        if not self._state.exists():
            return fresh
        stored = unpack(self._state, self._state.read_bytes())
        saved = from_json(str(stored.get("history")), History, _FORMAT, f"The training state {self._state}")
        was, now = (
            msgspec.to_builtins(history.recipe)
            | {"--init": history.variant, "recordings or labels": history.data}
            for history in (saved, fresh)
        )
        if changed := [key for key in now if was[key] != now[key]]:
            raise BadInput(
                f"The run in {self.path} began with other settings: {', '.join(changed)}. Resume it with the "
                f"command that began it, or start a new run with --init {self.last}."
            )
        stepper.restore(stored["stepper"])
        return saved

    def save(self, history: History, stepper: Stepper) -> None:
        """The state goes first. A run that is killed after it writes the other files again on resuming."""
        write_torch_file(self._state, {"history": to_json(history), "stepper": stepper.state()})
        if history.step:
            self._save_network(stepper.network, self.last)
            best = history.best()
            if best and best.step == history.step:
                self._save_network(stepper.network, self.best)
        write_json(self._history, history)

    def _save_network(self, network: TDTracker, path: Path) -> None:
        if self._format == "authors":
            save_authors_layout(network, path)
        else:
            save_checkpoint(network, path, half=self._format == "fp16")
