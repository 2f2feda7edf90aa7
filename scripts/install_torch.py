"""Install the build of PyTorch that suits this machine. make runs this before it installs the rest.

PyPI's build for Linux depends on about 3 GB of CUDA libraries, and cannot be imported without
them. So a Linux machine without an NVIDIA GPU gets the CPU build, if that can be had. Wherever
this installs nothing, the next step takes PyPI's build.
"""

import argparse
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_INSTALL = [sys.executable, "-m", "pip", "install", "--quiet"]
# An index that does not answer must not hold up the install.
_IMPATIENT = ["--timeout", "10", "--retries", "1"]


def main() -> None:
    """Choose a build and install it into the running Python's environment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--constraints", type=Path, required=True, help="the file that pins torch")
    parser.add_argument("--cpu-index", required=True, help="the index that has the CPU build")
    parser.add_argument("--index", help="an index to take torch from, whatever the machine")
    args = parser.parse_args()
    version = _pinned_version(args.constraints)

    if args.index:
        named = subprocess.run([*_INSTALL, f"torch=={version}", "--index-url", args.index])
        sys.exit(named.returncode)
    if sys.platform != "linux" or _installed_version() == version:
        return
    if _has_nvidia_gpu():
        print("Found an NVIDIA GPU, so PyTorch comes with CUDA. That adds about 3 GB.")
    elif _install_cpu_build(version, args.cpu_index):
        print("Found no NVIDIA GPU, and installed PyTorch's CPU build.")
    else:
        print(
            f"Found no NVIDIA GPU, but could not get PyTorch's CPU build from {args.cpu_index}.\n"
            "Its default build runs on the CPU too, but adds about 3 GB of CUDA libraries. To "
            "avoid them, press Ctrl-C and name a mirror of that index: make install TORCH_INDEX=URL"
        )


def _pinned_version(constraints: Path) -> str:
    pin = re.search(r"^torch==(\S+)", constraints.read_text("utf-8"), re.MULTILINE)
    if not pin:
        sys.exit(f"{constraints} pins no version of torch.")
    return pin[1]


def _installed_version() -> str | None:
    """Return the version of the installed torch without its build's name, such as +cpu."""
    try:
        return metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _has_nvidia_gpu() -> bool:
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True)
    except OSError:  # no driver is installed
        return False
    return listing.returncode == 0 and b"GPU" in listing.stdout


def _install_cpu_build(version: str, cpu_index: str) -> bool:
    """Try pip's own sources, which may hold a mirror or a folder of wheels, and then the index."""
    print("Looking for PyTorch's CPU build.", flush=True)
    # Its dependencies come with the next step, in their pinned versions.
    command = [*_INSTALL, *_IMPATIENT, "--no-deps", "--no-input", f"torch=={version}+cpu"]
    if subprocess.run(command, capture_output=True).returncode == 0:
        return True
    return subprocess.run([*command, "--index-url", cpu_index], capture_output=True).returncode == 0


if __name__ == "__main__":
    main()
