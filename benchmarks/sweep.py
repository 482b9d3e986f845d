"""Time and peak memory of every command and Python entry point, on a small and a large input.

One axis changes at a time. Each case is a fresh process, timed from its start to its exit, on simulated
eyes. Long data go through the bundled student, so that the network does not hide the rest. Memory is that
process's own: `bench` and `compare` run engines in others.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time

from common import Row, report

CHILD = """
import atexit, glob, sys
for status in glob.glob("/proc/self/status"):
    atexit.register(lambda: print(open(status).read(), file=sys.stderr))
if sys.argv[1] == "python":
    import tdt_deploy
    exec(sys.argv[2], {name: getattr(tdt_deploy, name) for name in tdt_deploy.__all__ if name in sys.argv[2]})
else:
    from tdt_deploy.cli import main
    main()
"""
SIZES = {"10s": (1, 10), "5min": (1, 300), "30x10s": (30, 10), "32x1s": (32, 1)}
DATA = ["10s", "5min", "30x10s"]
INT8 = "export demo --precision int8 --calib ranges.json"
STUDENT = "export demo-live --precision int8 --calib 10s --max-drift 1"
LIVE = """python 'from tdt_deploy.tracking.replay import packets
tracker = LiveTracker.open("live.onnx")
for _, events in packets(Data("{}").recordings()[0]): tracker.push(events)'"""
# The label, the command, and the values of the axis. The first is the small input.
CASES = [
    ("--help", "--help", [""]),
    ("simulate", "simulate -o {} --recordings {recordings} --seconds {seconds}", list(SIZES)),
    ("inspect", "inspect {}", ["demo", *DATA]),
    ("doctor", "doctor", [""]),
    ("calibrate", "calibrate demo --data {} -o ranges.json", DATA),
    ("export int8, window", INT8 + " --window {} -o w{}.onnx", ["10", "1000"]),
    ("export int8, batch", INT8 + " --batch {} -o b{}.onnx", ["1", "16"]),
    ("export for TensorRT", INT8 + " --runtime tensorrt -o tensorrt.onnx", [""]),
    ("build", "build tensorrt.onnx -o int8.engine --gpu-arch sm89", [""]),
    ("export a student", STUDENT + " -o student.onnx", [""]),
    ("export a student, live", STUDENT + " --live -o live.onnx", [""]),
    ("postprocess", "postprocess -o postprocess.onnx", [""]),
    ("track 10s, window", "track 10s --engine w{}.onnx -o other.csv", ["10", "1000"]),
    ("track 32x1s, batch", "track 32x1s --engine b{}.onnx -o other.csv", ["1", "16"]),
    ("track, student", "track {} --engine student.onnx -o {}.csv", DATA),
    ("track, live student", "track {} --engine live.onnx -o other.csv", DATA[:2]),
    ("track 10s, video", "track 10s --engine student.onnx -o other.csv --video a.{}", ["mp4", "gif"]),
    ("score", "score {}.csv --truth {}", DATA),
    ("bench, student", "bench --engine student.onnx --data {} --html report.html", DATA),
    ("compare, student", "compare student.onnx student.onnx --data {} --threshold 50%", DATA[::2]),
    ("tune, student", "tune demo-live --data {} -o tuned.onnx --max-drift 1", DATA[2:]),
    ("train, 10 steps", "train {} -o run-{} --recipe cpu --steps 10", DATA),
    (
        "compress, half a minute",
        "compress demo --data {} -o {}.safetensors --minutes 0.5 --max-loss 99",
        DATA[::2],
    ),
    ("demo", "demo", [""]),
    ("Python export", """python 'export("demo", "fp32.onnx")'""", [""]),
    ("Python bench", """python 'bench(["student.onnx"], processes=1)'""", [""]),
    ("Python Tracker", """python 'Tracker.open("student.onnx").track("{}")'""", DATA[:2]),
    ("Python LiveTracker", LIVE, DATA[:2]),
]
QUICK = ("--help", "simulate", "export a student", "track, student", "score", "Python Tracker")


def measure(label: str, command: str, value: str, folder: str, quick: bool) -> Row:
    recordings, seconds = (1, 1) if quick else SIZES.get(value, (0, 0))
    words = shlex.split(command.replace("{}", value).format(recordings=recordings, seconds=seconds))
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", CHILD, *words], cwd=folder, capture_output=True, text=True)
    wall_s = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{shlex.join(words)} exited with {done.returncode}:\n{done.stderr}")
    peak = re.findall(r"^VmHWM:\s*(\d+)", done.stderr, re.MULTILINE)
    row: Row = {
        "case": label,
        "input": value,
        "seconds": round(wall_s, 2),
        "peak MiB": int(peak[0]) // 1024 if peak else None,
    }
    print(*row.values(), file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE")
    parser.add_argument("--quick", action="store_true", help="a few small cases, to check the script")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            measure(label, command, value, folder, given.quick)
            for label, command, values in CASES
            if label in QUICK or not given.quick
            for value in (values[:1] if given.quick else values)
        ]
    report(rows, given.json)


if __name__ == "__main__":
    main()
