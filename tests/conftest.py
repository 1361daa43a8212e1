import gc
import os
import shutil
import tempfile

import pytest

from mgpu_lessons.machine import inventory, runtime, startup, visibility
from tests import fake_nvml


def pytest_addoption(parser):
    parser.addoption("--gpus", action="store_true", help="run on the granted GPUs instead of logical CPUs")
    parser.addoption("--examples", type=int, default=15, help="how many combinations Hypothesis draws")


def pytest_configure(config):
    """Keep the user's own picks and data out, and start TensorFlow before any test module can."""
    home = tempfile.mkdtemp(prefix="mgpu-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in ("MGPU_CONFIG_DIR", "MGPU_CACHE_DIR", "TFDS_DATA_DIR"):
        os.environ[name] = f"{home}/{name.lower()}"
    slurm = [name for name in os.environ if name.startswith("SLURM_") and name != "SLURM_CPUS_PER_TASK"]
    for name in ("MGPU_DATASET", "MGPU_SITE", "SSH_CONNECTION", "TF_CONFIG", *slurm):
        os.environ.pop(name, None)
    devices = 4
    if config.getoption("--gpus"):
        granted = len(visibility.granted_gpus(inventory.list_gpus()))
        devices = granted if granted in (2, 3) else devices
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    startup.import_tensorflow()
    config.runtime = runtime.start(devices=devices, precise=True)
    if config.getoption("--gpus") and config.runtime.kind == "cpu":
        raise pytest.UsageError("TensorFlow can use no GPU here; `mgpu doctor` says why.")


def pytest_collection_finish():
    """Modules stay to the end, so spare the garbage collector from searching them while graphs are traced."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("MGPU_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"MGPU_NO_SKIPS allows no skip: {report.longrepr}"
    return report


@pytest.fixture
def rt(request):
    return request.config.runtime


@pytest.fixture(autouse=True)
def own_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("MGPU_CONFIG_DIR", str(tmp_path / "config"))


@pytest.fixture
def node(monkeypatch):
    """Call it with fake boards to make them this machine's GPUs."""

    def install(boards, grant=None, **driver):
        fake_nvml.install(boards, monkeypatch.setattr, **driver)
        monkeypatch.setattr(visibility, "cuda_uuids", lambda: None)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
        if grant is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", grant)
        return inventory.list_gpus()

    return install
