"""Run each argument as a bash command on a core of its own, in the order given, as cores come free.

Each log is shown whole when its command ends. All of them run, and the exit code is 1 if any failed.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque

from tdt_deploy.cpus import available_cpus

waiting, passed, screen = deque(sys.argv[1:]), [], threading.Lock()


def work_on(core):
    os.sched_setaffinity(0, [core])  # of this thread, and so of the processes that it starts
    while True:
        with screen:
            if not waiting:
                return
            command, start = waiting.popleft(), time.monotonic()
            print(f"-- Started: {command}", flush=True)
        with tempfile.TemporaryFile("w+", errors="backslashreplace") as log:
            bash = ["bash", "-euo", "pipefail", "-c", command]
            code = subprocess.call(bash, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            log.seek(0)
            with screen:
                verdict = f"FAILED with exit code {code}" if code else "Passed"
                print(f"\n-- {verdict} in {time.monotonic() - start:.0f} s: {command}")
                print(log.read(), flush=True)
        if code == 0:
            passed.append(command)


cores = sorted(os.sched_getaffinity(0))[: available_cpus()]
# As daemons, so that no further command starts after a Ctrl-C.
threads = [threading.Thread(target=work_on, args=[core], daemon=True) for core in cores]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if failed := [command for command in sys.argv[1:] if command not in passed]:
    sys.exit("\n  ".join(["These failed:", *failed]))
