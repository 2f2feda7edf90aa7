"""Run `guessgym levels` with this script's arguments."""

import sys

from guessgym_cli import main

if __name__ == "__main__":
    sys.exit(main(["levels", *sys.argv[1:]]))
