"""qnn-llama upgrade"""

from typing import Annotated

import typer

from qnn_llama.cli.output import showing_progress


def upgrade(path: Annotated[str, typer.Argument(metavar="PATH", help="A pack or a bundle.")]) -> None:
    """Convert an older pack or bundle to today's format, in place."""
    from qnn_llama.targets.upgrade import upgrade_folder

    with showing_progress() as progress:
        changed = upgrade_folder(path, progress)
    print(f"Upgraded {path}." if changed else f"{path} has today's format already.")
