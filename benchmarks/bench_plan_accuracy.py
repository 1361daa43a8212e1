"""Every option of `plan` against the fullest of four simulated GPUs, each run by the code that `plan` gives.

Each run is a process of its own, capped at the least memory for which `plan` says "yes". So it also tests
that verdict. Words on the command line choose the models whose names contain them.
"""

import contextlib
import io
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from mgpu_lessons.machine.startup import import_tensorflow
from tests.gpu_sim import build as driver
from tests.gpu_sim.node import Node, boards

BAR, ENOUGH, DEVICES = 0.25, 8, 4
MICRO_BATCHES = 4
# Tracing these for every option would take most of the time.
SINGLE_ONLY = (
    "MobileNetV2",
    "ResNet50",
    "EfficientNetB0",
    "GRU, 2 x 512, 50 steps",
    "transformer, 256 tokens",
)

if "GPU_SIM_NODE" not in os.environ:
    if reason := driver.why_unavailable():
        sys.exit(f"Not run: {reason}.")
    with tempfile.TemporaryDirectory() as folder:
        variables = Node(Path(folder), boards(DEVICES)).variables()
        variables |= {
            "GPU_SIM_MEMORY_ONLY": "1",
            "MGPU_CONFIG_DIR": folder,
            "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        }
        command = [sys.executable, "-m", "benchmarks.bench_plan_accuracy", *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | variables).returncode)

tf = import_tensorflow()  # imported once, and started only in the forked processes

import keras
import numpy as np

import mgpu_lessons as mgpu
from benchmarks.measure import compiled
from benchmarks.plan_models import MODELS
from mgpu_lessons.analysis.allocator import peak_bytes
from mgpu_lessons.analysis.plan.footprint import Updates
from mgpu_lessons.analysis.plan.options import Planner
from mgpu_lessons.analysis.plan.trace import trace
from mgpu_lessons.machine import runtime
from mgpu_lessons.private_names import same_ops_on_any_machine
from mgpu_lessons.units import GIB, MIB


def predicted(name: str) -> dict[str, tuple[mgpu.Option, int]]:
    """Each option, and the least memory that gets it a "yes". The number of micro-batches is fixed."""
    build, batch_size = MODELS[name]
    runtime.start(devices=1)
    with same_ops_on_any_machine():
        planner = Planner(trace(build), Updates.of(keras.optimizers.Adam()), batch_size, 80 * GIB)
        options = {"single": planner.single()}
        if name not in SINGLE_ONLY:
            options = planner.options(DEVICES, trace(build, "mixed_float16"))
            options["accumulate"] = planner.in_micro_batches(MICRO_BATCHES)
    return {kind: (option, planner.sure_memory(option.peak_bytes)) for kind, option in options.items()}


def measured(name: str, option: mgpu.Option, memory: int) -> int | None:
    """The peak, or None if the run is out of memory."""
    build, batch_size = MODELS[name]
    rt = runtime.start(devices=DEVICES, memory=math.ceil(memory / MIB) * MIB)
    names: dict[str, Any] = {"build": build, "keras": keras, "mgpu": mgpu, "rt": rt, "tf": tf}
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(option.code, names)
        model = names["model"]
        with model.distribute_strategy.scope():
            compiled(model)
        x = np.ones((batch_size, *model.inputs[0].shape[1:]), model.inputs[0].dtype)
        return peak_bytes(lambda: model.train_on_batch(x, np.zeros(batch_size, "int64")), *rt.devices)
    except tf.errors.OpError as error:
        # When cuDNN's trials find no room, the error is a NotFoundError.
        if isinstance(error, tf.errors.ResourceExhaustedError) or "RESOURCE_EXHAUSTED" in error.message:
            return None
        raise


def cell(option: mgpu.Option, peak: int | None) -> str:
    if peak is None:
        return "OUT OF MEMORY"
    return f"{option.peak_bytes / peak:.2f} of {peak / 1e6:,.0f} MB" + ", FLOOR ABOVE" * (
        option.floor_bytes > peak
    )


warnings.simplefilter("ignore")  # most numbers are zeros here, which misleads the checks of `exact`
chosen = [name for name in MODELS if not sys.argv[1:] or any(word in name for word in sys.argv[1:])]
within: dict[str, list[bool]] = {}
out_of_memory = 0
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    plans = dict(zip(chosen, pool.map(predicted, chosen, chunksize=1), strict=True))
    runs = {
        (name, kind): pool.apply_async(measured, (name, *option_and_memory))
        for name in chosen
        for kind, option_and_memory in plans[name].items()
    }
    print("Predicted peak as a multiple of the measured one")
    print(f"| Model | Batch | {' | '.join(max(plans.values(), key=len))} |")
    for name in chosen:
        options = {kind: option for kind, (option, _) in plans[name].items()}
        peaks = {kind: runs[name, kind].get() for kind in options}
        cells = [cell(options[kind], peak) for kind, peak in peaks.items()]
        print(f"| {name} | {MODELS[name][1]} | {' | '.join(cells)} |", flush=True)
        for kind, peak in peaks.items():
            out_of_memory += peak is None
            within.setdefault(kind, []).append(bool(peak and abs(options[kind].peak_bytes / peak - 1) <= BAR))
for kind, met in within.items():
    print(f"{kind}: {sum(met)} of {len(met)} within {BAR:.0%} (bar: {ENOUGH})")
print(f'Out of memory where plan says "yes": {out_of_memory} of {len(runs)} (bar: 0)')
sys.exit(out_of_memory > 0 or any(sum(met) < min(ENOUGH, len(met)) for met in within.values()))
