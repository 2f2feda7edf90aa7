"""The same as `guessgym describe`."""

import sys

from guessgym_cli import main

if __name__ == "__main__":
    sys.exit(main(["describe", *sys.argv[1:]]))
