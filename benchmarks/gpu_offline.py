"""The `gpu` tests and the GPU suite, on a machine that has torch and Triton and no network.

    python benchmarks/gpu_offline.py fill WHEELS --python-version 3.12    # anywhere, with a network
    python benchmarks/gpu_offline.py run WHEELS [flags of gpu.py]         # there, in a bare checkout

`run` installs nothing and needs no pip: it unpacks the wheels to a temporary folder, first on Python's path.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# Enough for `fused` and the stock baselines. Exported graphs also need scipy and onnxruntime: 60 MiB more.
NEEDS = "click deflate h5py hypothesis msgspec[toml] numpy onnx pytest rich safetensors"
GLIBC_MINORS = range(17, 36)  # pip takes only the tags that it is given. Ubuntu 22.04 has 2.35.


def project_name(text):
    """Of a wheel's file name or a line of `pip freeze`, with its separators made alike."""
    return re.sub(r"[-_.]+", "_", re.split(r"-\d|[=@ ]", text.strip())[0]).lower()


def fill(arguments):
    folder = arguments.wheels
    if any(folder.glob("*.whl")):
        sys.exit(f"Error: {folder} already holds wheels. Name a new folder.")
    lines = arguments.have.read_text(encoding="utf-8-sig").splitlines() if arguments.have else []
    had = {project_name(line) for line in lines}
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
    command += [f"--platform={tag}_{arguments.machine}" for tag in tags]
    command += ["--python-version", arguments.python_version]
    if arguments.python_version == (CHECKOUT / ".python-version").read_text().strip():
        command += ["-c", CHECKOUT / "constraints.txt"]  # some of these have no build for an older Python
    with tempfile.TemporaryDirectory() as scratch:
        if status := subprocess.call([*command, "-d", scratch, *NEEDS.split(), *arguments.also]):
            return status
        folder.mkdir(parents=True, exist_ok=True)
        wheels = [wheel for wheel in Path(scratch).iterdir() if project_name(wheel.name) not in had]
        size_mib = sum(wheel.stat().st_size for wheel in wheels) / 2**20
        for wheel in wheels:
            shutil.move(wheel, folder)
    print(f"Wrote {folder}: {len(wheels)} wheels, {size_mib:.1f} MiB.")
    return 0


def run(arguments):
    """Both parts run even if the first fails, since time on a GPU is scarce."""
    if not arguments.wheels.is_dir():
        sys.exit(f"Error: {arguments.wheels} is not a folder. Make it with the fill command.")
    tests = [path for path in CHECKOUT.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes()]
    with tempfile.TemporaryDirectory() as site:
        for wheel in sorted(arguments.wheels.glob("*.whl")):
            check_python(wheel)
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        path = os.pathsep.join(filter(None, [str(CHECKOUT), site, os.environ.get("PYTHONPATH")]))
        # The machine's pytest plugins were made for its own pytest.
        settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        statuses = [
            subprocess.call([sys.executable, *command], env=os.environ | settings)
            for command in (
                ["-m", "pytest", "-q", "-m", "gpu", *tests],  # other test files need other packages
                [CHECKOUT / "benchmarks" / "gpu.py", *arguments.flags],
            )
        ]
    return next(filter(None, statuses), 0)


def check_python(wheel):
    built_for = re.search(r"-cp3\d+-cp3(\d+)", wheel.name)
    if built_for and int(built_for[1]) != sys.version_info.minor:
        sys.exit(
            f"Error: {wheel} is for Python 3.{built_for[1]}. "
            f"Fill a new folder with --python-version 3.{sys.version_info.minor}."
        )


def main(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True, dest="command")
    filler, runner = commands.add_parser("fill"), commands.add_parser("run")
    for command, action in ((filler, fill), (runner, run)):
        command.add_argument("wheels", type=Path, help="the folder of wheels")
        command.set_defaults(action=action)
    filler.add_argument("--python-version", default=f"3.{sys.version_info.minor}", help="the GPU machine's")
    filler.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    filler.add_argument("--have", type=Path, metavar="FILE", help="its `pip freeze`: these are left out")
    filler.add_argument("--also", nargs="+", default=[], metavar="PACKAGE", help="more packages to take")
    runner.add_argument("flags", nargs=argparse.REMAINDER, help="for gpu.py")
    arguments = parser.parse_args(words)
    try:
        return arguments.action(arguments)
    except (OSError, UnicodeError, zipfile.BadZipFile) as error:
        sys.exit(f"Error: cannot {arguments.command} {arguments.wheels}: {error}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
