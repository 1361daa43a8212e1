import gc
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pynvml
import pytest
import tensorflow as tf

import mgpu_lessons as mgpu
from mgpu_lessons.machine import faults, runtime, startup
from mgpu_lessons.machine.choice import Choice, save_choice
from tests import processes
from tests.fake_nvml import GIB, Board, boards


@pytest.fixture
def gpu_tensorflow(monkeypatch):
    """A TensorFlow that finds some GPUs, and records what is asked of it."""

    def finding(count):
        config = mock.create_autospec(tf.config)
        config.LogicalDeviceConfiguration = tf.config.LogicalDeviceConfiguration
        config.list_physical_devices.side_effect = {"GPU": list(range(count)), "CPU": ["cpu"]}.get
        monkeypatch.setattr(runtime, "import_tensorflow", lambda: SimpleNamespace(config=config))
        monkeypatch.setattr(runtime, "_started", None)
        return config

    return finding


def test_takes_the_freest_of_the_grant_and_leaves_the_grant_alone(node, gpu_tensorflow, capsys):
    machine = boards(8)
    machine[6].load = 99
    node(machine, grant="5,6,2")
    config = gpu_tensorflow(3)
    rt = mgpu.setup()
    assert (rt.kind, rt.devices, rt.host) == ("gpu", ["GPU:0", "GPU:1"], "CPU:0")
    config.set_visible_devices.assert_called_once_with([0, 2], "GPU")
    assert config.experimental.set_memory_growth.call_args_list == [mock.call(0, True), mock.call(2, True)]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,6,2"
    assert capsys.readouterr().out == "Using 2 GPUs, physical 5, 2: GPU:0, GPU:1; host CPU:0.\n"


def test_cuts_one_gpu_when_there_are_too_few(node, gpu_tensorflow):
    node(boards(1))
    config = gpu_tensorflow(1)
    assert mgpu.setup(devices=3, memory="1GiB").kind == "shared-gpu"
    parts = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * 3
    config.set_logical_device_configuration.assert_called_once_with(0, parts)
    config.experimental.set_memory_growth.assert_not_called()  # TensorFlow refuses it on a cut GPU


def test_honours_the_pick(node, gpu_tensorflow):
    node(boards(4))
    save_choice(Choice(3, ("GPU-11aa", "GPU-22aa", "GPU-33aa")))
    config = gpu_tensorflow(4)
    assert len(mgpu.setup().devices) == 3
    config.set_visible_devices.assert_called_once_with([1, 2, 3], "GPU")


def test_a_pick_outside_the_grant_is_ignored_with_a_notice(node, gpu_tensorflow):
    node(boards(8), grant="2,3")
    save_choice(Choice(4, tuple(board.uuid for board in boards(8)[4:])))
    config = gpu_tensorflow(2)
    with pytest.warns(mgpu.MgpuWarning, match="cannot use now: GPU-44aa"):
        assert mgpu.setup().kind == "gpu"
    config.set_visible_devices.assert_called_once_with([0, 1], "GPU")


def test_a_pick_made_after_the_start_asks_for_a_restart(node, gpu_tensorflow):
    node([])
    gpu_tensorflow(0)
    first = mgpu.setup()
    assert mgpu.setup() == mgpu.setup(devices=2) == first
    save_choice(Choice(3))
    with pytest.raises(mgpu.MgpuError, match=r"picked something else.*restart the kernel"):
        mgpu.setup()
    assert mgpu.setup(devices=2) == first


def test_short_memory_names_my_other_kernels(node, gpu_tensorflow):
    with subprocess.Popen([sys.executable, "-c", "input()", "ipykernel"], stdin=subprocess.PIPE) as kernel:
        node([Board("GPU-a", free=GIB, processes={kernel.pid: 15 * GIB, 2**22 + 1: 0})])
        gpu_tensorflow(1)
        with pytest.raises(mgpu.MgpuError, match=rf"process {kernel.pid} \(a notebook kernel, 15,360 MiB\)"):
            mgpu.setup(memory="1GiB")
        kernel.communicate(b"\n")


@pytest.mark.parametrize(
    ("machine", "options", "cudnn", "reason"),
    [
        (boards(2), {}, None, "CUDA libraries for TensorFlow are not installed"),
        ([Board("GPU-a", capability=(3, 7))], {}, "9.10.2", "capability 3.7"),
        ([Board("GPU-a", capability=(7, 0))], {}, "9.12.0", "cuDNN 9.12.0 dropped"),
        (boards(1), {"cuda": 11040}, "9.10.2", "too old for CUDA 12"),
        (boards(2), {"grant": "4,5"}, "9.10.2", "names no GPU here"),
        (boards(1), {"init_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "9.10.2", "does not answer"),
        (boards(1), {}, "9.10.2", "TensorFlow says: failed call to cuInit"),
    ],
)
def test_warns_why_gpus_are_unused(node, gpu_tensorflow, monkeypatch, machine, options, cudnn, reason):
    node(machine, **options)
    gpu_tensorflow(0)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(faults, "installed_version", lambda package: cudnn)
    monkeypatch.setattr(faults, "cuda_complaints", lambda: ["failed call to cuInit"])
    with pytest.warns(mgpu.MgpuWarning, match=reason) as caught:
        assert mgpu.setup().kind == "cpu"
    assert caught[0].filename == __file__


@pytest.mark.parametrize("grant", ["", "-1", "NoDevFiles"])
def test_gpus_hidden_on_purpose_draw_no_warning(node, grant):
    assert faults.why_gpus_are_unused(node(boards(2), grant=grant), found=0) is None


@pytest.mark.parametrize(
    "request_",
    [{"devices": value} for value in (0, -1, 2.0, "2", True, 65)]
    + [{"memory": value} for value in ("lots", "2 parsecs", -1, 0, 2048, float("nan"), [1])],
)
def test_refuses_a_bad_request_by_name(request_):
    with pytest.raises(mgpu.MgpuError, match=f"^{next(iter(request_))}"):
        mgpu.setup(**request_)


def test_threads_follow_the_smallest_grant(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(80)), raising=False)
    monkeypatch.setattr(startup, "CGROUP_QUOTA", tmp_path / "cpu.max")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    startup.CGROUP_QUOTA.write_text("max 100000\n")
    assert startup.granted_cpus() == 80
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert startup.granted_cpus() == 6
    startup.CGROUP_QUOTA.write_text("250000 100000\n")
    assert startup.granted_cpus() == 3


@pytest.mark.equality
def test_first_device_is_the_default_and_the_host_is_apart(rt):
    assert (tf.ones([2, 2]) @ tf.ones([2, 2])).device.endswith(rt.devices[0])
    assert rt.host not in rt.devices
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.equality
def test_strategies_of_several_sizes_train_like_one_device(rt):
    x = np.tile(np.float32([[1], [2], [3], [4]]), (6, 1))
    for replicas in range(len(rt.devices), 0, -1):
        assert rt.strategy(replicas) is rt.strategy(replicas)
        assert rt.strategy(replicas).num_replicas_in_sync == replicas
        with rt.strategy(replicas).scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
            model.compile(keras.optimizers.SGD(0.01), "mse", steps_per_execution=2)
        model.fit(x, 0 * x, batch_size=12, shuffle=False, verbose=0)
        assert model.get_weights()[0].item() == pytest.approx(0.85**2)


def test_too_many_replicas_is_refused(rt):
    with pytest.raises(mgpu.MgpuError, match=r"from 1 to 4, not 5.*setup\(devices"):
        rt.strategy(5)


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_import_leaves_the_garbage_collector_as_it_was(switch):
    switch()
    try:
        startup.import_tensorflow()
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_fresh_start_is_one_quiet_line(tmp_path):
    result = processes.python(
        f"""
        import json, os, sys
        import mgpu_lessons as mgpu
        mgpu.list_gpus(), mgpu.pick_gpus(), mgpu.Xray
        assert "tensorflow" not in sys.modules
        rt = mgpu.setup(memory="100MiB")
        import tensorflow as tf
        product = tf.function(lambda x: x @ x)(tf.ones([500, 500]))
        facts = dict(
            devices=[device.name for device in tf.config.list_logical_devices()],
            threads=tf.config.threading.get_intra_op_parallelism_threads(),
            peak=tf.config.experimental.get_memory_info("CPU:0")["peak"],
            environment=dict(os.environ),
        )
        json.dump(facts, open({str(tmp_path / "facts")!r}, "w"))
        """,
        SLURM_CPUS_PER_TASK=1,
    )
    assert result.stdout == "Using 2 logical CPU devices: CPU:0, CPU:1, at most 100 MiB each; host CPU:2.\n"
    assert result.stderr == ""
    facts = json.loads((tmp_path / "facts").read_text())
    assert facts["devices"] == ["/device:CPU:0", "/device:CPU:1", "/device:CPU:2"]
    assert facts["threads"] == 1
    assert facts["peak"] >= 2 * 500 * 500 * 4
    expected = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true", "CUDA_VISIBLE_DEVICES": ""}
    assert expected.items() <= facts["environment"].items()


@pytest.mark.slow
def test_after_tensorflow_has_started_it_says_to_restart():
    result = processes.python(
        """
        import tensorflow as tf, mgpu_lessons as mgpu
        tf.ones(3) + 1
        try:
            mgpu.setup()
        except mgpu.MgpuError as error:
            print(error)
        """
    )
    assert "already started" in result.stdout
    assert "restart the kernel" in result.stdout
