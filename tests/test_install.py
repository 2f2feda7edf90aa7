"""make installs the build of PyTorch that suits the machine. The indexes are on loopback."""

import os
import subprocess
import sys
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pip
import pytest

from samples import ROOT, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several builds")


class Machine:
    """An empty environment, and three indexes: `pypi`, `cpu`, and a `mirror` that has both."""

    def __init__(self, folder, origin):
        self.folder = folder
        self.origin = origin
        venv.create(folder / "venv", symlinks=True)
        (folder / "tools").mkdir()
        (folder / "tools/pip").symlink_to(Path(pip.__file__).parent)
        (folder / "constraints.txt").write_text("rich==1.0\ntorch==2.0\n")
        self.publish("pypi", "2.0")
        self.publish("cpu", "2.0+cpu", "2.1+cpu")
        self.publish("mirror", "2.0", "2.0+cpu")

    def publish(self, index, *versions):
        (self.folder / index / "torch").mkdir(parents=True)
        for version in versions:
            info = f"torch-{version}.dist-info"
            path = self.folder / index / f"torch/torch-{version}-py3-none-any.whl"
            with zipfile.ZipFile(path, "w") as wheel:
                metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
                wheel.writestr(f"{info}/METADATA", metadata)
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{info}/RECORD", "")

    def add_driver(self, script):
        (self.folder / "tools/nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "tools/nvidia-smi").chmod(0o755)

    def install(self, default_index="pypi", cpu_index=None, index=""):
        environment = {
            "PATH": str(self.folder / "tools"),
            "PYTHONPATH": str(self.folder / "tools"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{self.origin}/{default_index}",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
        }
        command = [self.folder / "venv/bin/python", ROOT / "scripts/install_torch.py"]
        command += ["--constraints", self.folder / "constraints.txt", "--index", index]
        command += ["--cpu-index", cpu_index or f"{self.origin}/cpu"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def builds(self):
        return [path.stem for path in self.folder.glob("venv/lib/*/site-packages/*.dist-info")]


@pytest.fixture
def machine(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Machine(tmp_path, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture
def unreachable():
    return f"http://127.0.0.1:{free_port()}/cpu"


@pytest.mark.slow
def test_without_a_gpu_the_pinned_cpu_build_is_installed(machine):
    machine.add_driver("echo No devices were found; exit 6")
    assert machine.install().returncode == 0
    assert machine.builds() == ["torch-2.0+cpu"]


@pytest.mark.slow
def test_pips_own_sources_need_no_other_index(machine, unreachable):
    assert machine.install("mirror", unreachable).returncode == 0
    assert machine.builds() == ["torch-2.0+cpu"]


@pytest.mark.slow
def test_without_the_cpu_index_the_install_goes_on_and_says_what_that_costs(machine, unreachable):
    result = machine.install(cpu_index=unreachable)
    assert result.returncode == 0 and machine.builds() == []
    assert unreachable in result.stdout and "3 GB of CUDA" in result.stdout


def test_a_gpu_keeps_the_default_build(machine):
    machine.add_driver("echo GPU 0: NVIDIA L4")
    result = machine.install()
    assert result.returncode == 0 and machine.builds() == []
    assert "comes with CUDA" in result.stdout


@pytest.mark.slow
def test_a_named_index_is_obeyed_and_its_build_stays(machine):
    assert machine.install(index=f"{machine.origin}/empty").returncode != 0
    assert machine.install(index=f"{machine.origin}/pypi").returncode == 0
    assert machine.install().returncode == 0
    assert machine.builds() == ["torch-2.0"]
