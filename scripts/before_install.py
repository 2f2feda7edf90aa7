"""Refuse a Python that the pinned packages lack, and say what will be fetched. make runs this."""

import sys

_SUPPORTED = ["3.11", "3.12", "3.13"]


def main() -> None:
    """Exit with a message under an unsupported Python."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    if version not in _SUPPORTED:
        sys.exit(
            f"make needs Python {', '.join(_SUPPORTED)}, and this is {version}. "
            f"Name another, as in: make train PYTHON=python{_SUPPORTED[-1]}"
        )
    print("Installing about 1 GB of packages into .venv. Training then fetches a model of 270 MB.")


if __name__ == "__main__":
    main()
