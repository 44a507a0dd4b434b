"""How the commands print and fail."""

import sys

import torch
from rich import box
from rich.console import Console
from rich.table import Table


class CommandError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


def show(*things: object) -> None:
    # A pipe has no width, and rich's default of 80 would cut the tables.
    width = None if sys.stdout.isatty() else 200
    Console(width=width, markup=False, highlight=False).print(*things)


def table(*headers: str, title: str | None = None) -> Table:
    """A table with a column of names and columns of figures."""
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index else "left", overflow="fold")
    return result


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def require_gpu(command: str) -> None:
    if not torch.cuda.is_available():
        raise CommandError(f"{command} needs a CUDA GPU, and torch {torch.__version__} finds none")
