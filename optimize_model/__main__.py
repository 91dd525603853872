"""Starts the command. Signals are handled from before its imports, which take longer than a hasty Ctrl-C."""

import sys

from .signals import Stopped, signals_as_exceptions


def start() -> None:
    try:
        with signals_as_exceptions():
            from .cli import main

            main(prog_name="optimize-model")
    except Stopped as stop:
        print("error: interrupted", file=sys.stderr)
        sys.exit(stop.exit_status)


if __name__ == "__main__":
    start()
