"""Run a command on a simulated node: python -m tests.gpu_sim --gpus 4 -- mgpu doctor"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.gpu_sim import build
from tests.gpu_sim.node import Node, boards

parser = argparse.ArgumentParser(prog="python -m tests.gpu_sim", description=__doc__)
parser.add_argument("--gpus", type=int, default=4, help="how many (default: 4)")
parser.add_argument("--mib", type=int, default=16384, help="the memory of each (default: 16384)")
parser.add_argument("--skip-if-unavailable", action="store_true", help="say why, and end with status 0")
parser.add_argument("command", nargs="+")
options = parser.parse_args()
if reason := build.why_unavailable():
    may_skip = options.skip_if_unavailable and not os.environ.get("MGPU_NO_SKIPS")
    parser.exit(0 if may_skip else 2, f"Not run: {reason}.\n")

with tempfile.TemporaryDirectory() as folder:
    node = Node(Path(folder), boards(options.gpus, total=options.mib * 2**20))
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= node.variables() | {"MGPU_CONFIG_DIR": folder}  # a pick of real GPUs does not apply here
    status = subprocess.run(options.command, env=environment).returncode
    for event, count in Counter(node.events()).items():
        if not event.startswith("context"):
            print(f"simulated driver: {event} ({count}x)", file=sys.stderr)
sys.exit(status)
