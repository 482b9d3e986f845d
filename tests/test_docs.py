"""The docs' `sh` and `python` blocks run, other commands have real flags, and links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tdt_deploy import export
from tdt_deploy.cli import COMMANDS, main
from tdt_deploy.model.checkpoint import load_checkpoint, save_authors_layout
from tdt_deploy.model.checkpoint_file import BUNDLED
from tdt_deploy.runners.open import open_runner
from tdt_deploy.simulator.recordings import simulate

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Other examples need what these two write, so they run first.
INT8 = "--precision int8 --calib event_data --split train_files.txt"
RUN_FIRST = [f"export best.pth -o {output} {INT8}".split() for output in ("tracker.onnx", "live.onnx --live")]


def text_of(page):
    return page.read_text(encoding="utf-8").replace("\\\n", "")


def commands_in(text):
    lines = re.findall(r"^ *tdt-deploy ((?:" + "|".join(COMMANDS) + r")\b.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, cli):
    """The files that the docs take for granted, made of simulated eyes and the bundled weights."""
    folder = tmp_path_factory.mktemp("docs")
    for made, name in zip(simulate(folder, 3, 1.5, seed=31), ["5_1", "7_3", "9_1"], strict=True):
        (made / f"{made.name}.h5").rename(made / f"{name}.h5")
        made.rename(made.with_name(name))
    (folder / "train_files.txt").write_text("5_1\n7_3\n")
    (folder / "val_files.txt").write_text("9_1\n")
    save_authors_layout(load_checkpoint("demo").network, folder / "best.pth")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in RUN_FIRST:
            cli(*command)
    return folder


@pytest.fixture(scope="module")
def ran():
    """A command runs once, however many pages show it."""
    return list(RUN_FIRST)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if re.search("```(sh|python)", text_of(p))], ids=lambda page: page.name
)
def test_examples_run(page, workspace, ran, cli, shared, monkeypatch, brief):
    import faery

    camera = shared / "data" / "cameras" / "sample.aedat4"
    monkeypatch.setattr(faery, "events_stream_from_camera", lambda: faery.events_stream_from_file(camera))
    monkeypatch.chdir(workspace)
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(block, {})
        for command in commands_in(block):
            if command in ran:
                continue
            if command[0] == "compress":  # for seconds, so the bundled student then stands in for its own
                cli(*command, "--minutes", 0.05, "--max-loss", 99, "--val-split", "val_files.txt")
                shutil.copy(BUNDLED["demo-live"], command[command.index("-o") + 1])
            elif command[0] == "tune":
                cli(*command, "--window", 10, "--seconds", 0.1)
            elif command[0] == "bench":
                cli(*command, "--processes", 1, "--seconds", 0.1)
            else:
                cli(*command)
            ran.append(command)


@every_page
def test_commands_have_the_flags_that_are_shown(page):
    for name, *words in commands_in(text_of(page)):
        known = {
            flag
            for parameter in main.get_command(None, name).params
            for flag in parameter.opts + parameter.secondary_opts
        }
        assert {word.strip("[]") for word in words if re.match(r"\[?--?[a-z]", word)} <= known, (name, words)


@every_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_step_graphs_test_vector(tmp_path):
    rows = re.findall(
        r"^\| (\d+) \| (\d+) \| (\d+) \| ([\d.]+) \|$", text_of(ROOT / "docs" / "live.md"), re.MULTILINE
    )
    wanted = np.array(rows, float)
    frames = np.zeros((int(wanted[-1, 0]) + 1, 2, 60, 80), np.uint8)
    for n, frame in enumerate(frames):
        frame[n % 2, 20:26, 30 + n : 36 + n] = 15
    with open_runner(export("demo", tmp_path / "a.onnx", live=True, calib=frames).paths[0]) as runner:
        got = np.array(
            [[n, *np.concatenate(runner.run(frame[None, None]), None)] for n, frame in enumerate(frames)]
        )
    np.testing.assert_allclose(got[wanted[:, 0].astype(int)], wanted, atol=2e-3)


def test_the_architecture_pages_new_network_trains_and_exports(tmp_path, cli):
    [recipe] = re.findall(
        r"^```toml\n(.*?)^```", text_of(ROOT / "docs" / "architecture.md"), re.MULTILINE | re.DOTALL
    )
    (tmp_path / "new.toml").write_text(recipe)
    simulate(tmp_path / "eyes", 1, 0.2)
    cli("train", tmp_path / "eyes", "-o", tmp_path / "run", "--recipe", tmp_path / "new.toml", "--steps", 2,
        "--batch", 2, "--window", 5)  # fmt: skip
    network = export(tmp_path / "run" / "last.pth", tmp_path / "a.onnx", live=True).manifest.network
    assert (network.frames_back, network.frames_ahead, network.map_sizes[-1]) == (2, 0, (6, 8))
