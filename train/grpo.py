"""`accelerate launch train/grpo.py [flags]` does what `guessgym train [flags]` does."""

import sys

from guessgym_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
