"""Side jobs: flags, models, worked examples, checkpoints and reports. No name here is promised."""

import os
import signal
import sys
from pathlib import Path


def stop_at_once(*_: object) -> None:
    """Ctrl-C while torch is being imported. Nothing has begun, and torch cannot unwind cleanly."""
    print("\nStopped.", file=sys.stderr)
    os._exit(130)


_is_the_command = Path(sys.argv[0]).stem == "msarl"  # a program that imports us keeps its handler
if _is_the_command and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, stop_at_once)  # until `cli.main` takes over
