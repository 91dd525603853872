"""`optimize-model compare`."""

from __future__ import annotations

from typing import Any

import click

from .paths import path

_EPILOG = "Exit status: 0 compared; 1 unreadable input; 2 wrong usage; 3 OTHER does not run, or misses --max-loss."


@click.command(epilog=_EPILOG, context_settings={"max_content_width": 110}, no_args_is_help=True)
@click.argument("original", type=path)
@click.argument("other", type=path)
@click.option("--data", metavar="PATH", type=path, help="Real inputs. A text model with a tokenizer needs none.")
@click.option("--data-field", metavar="NAME", help="The field of --data to read, or two with a comma for pairs.")
@click.option("--data-label", metavar="NAME", help="The field of --data with the right answers.")
@click.option("--max-loss", metavar="LOSS", type=float, help="Fail if an output loses more, or the data is too little.")
@click.option("--target", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Where to run; cpu by default.")
@click.option("--no-timing", "timed", flag_value=False, default=True, help="Do not time the models.")
@click.option("--threads", metavar="N", type=click.IntRange(1), help="Threads to time on; all cores by default.")
@click.option("--batch", metavar="N", type=click.IntRange(1), help="Batch size to time.")
@click.option("--length", metavar="N", type=click.IntRange(1), help="Tokens or audio samples to time.")
@click.option("--report", metavar="FILE.json", type=path, help="Write the figures as JSON too.")
@click.help_option("-h", "--help")
def compare(**arguments: Any) -> None:
    """Print the accuracy, size and speed of the model or folder OTHER beside those of ORIGINAL, whoever made them."""
    from ..deliver.comparing import compare
    from ..deliver.explaining import explained
    from .display import Display

    display = Display()
    try:
        with display.progress() as show:
            found = compare(**arguments, progress=show)
    except Exception as error:
        display.error(str(cause := explained(error)))
        raise SystemExit(cause.exit_status) from None
    display.compared(found.to_json())
    if found.failure:
        display.error(found.failure)
        raise SystemExit(3)
