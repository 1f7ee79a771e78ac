"""The list of commands, and the one place where a failure becomes a line and an exit code.

Command modules import nothing heavy at their top, so that `--help` answers at once.
"""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from thinstream.cli.compress import compress
from thinstream.cli.demo import demo
from thinstream.cli.export import export
from thinstream.cli.extract import extract
from thinstream.cli.info import info
from thinstream.cli.merge import merge
from thinstream.cli.models import cp, svd, tucker
from thinstream.cli.printing import say, warn
from thinstream.cli.query import query
from thinstream.cli.report import report
from thinstream.errors import InputError

app = typer.Typer(
    help="Keep a low-rank model of a data stream current. Start with: thinstream demo",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (demo, svd, tucker, cp, compress, extract, export, info, query, report, merge):
    app.command(short_help=(_command.__doc__ or "").partition("\n")[0])(_command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"thinstream {version('thinstream')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code: 1 for refused input, 2 for a usage error."""
    command = typer.main.get_command(app)
    try:
        code = command.main(list(arguments) or ["--help"], "thinstream", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} (see --help)", 2)
    except InputError as error:
        return _fail(str(error), 1)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        named = error.filename is not None and error.strerror
        return _fail(f"{error.filename}: {error.strerror}" if named else str(error), 1)
    except typer.Abort:
        return _fail("the input ended early", 1)
    except MemoryError:
        return _fail("out of memory", 1)
    return code if isinstance(code, int) else 0


def _fail(message: str, code: int) -> int:
    warn(f"error: {message}")
    return code


def _reuse_freed_memory() -> None:
    """glibc hands each block's buffers back to the kernel, only to fault their pages in again."""
    if sys.platform == "linux":
        import ctypes

        if tune := getattr(ctypes.CDLL(None), "mallopt", None):
            tune(-3, 8 << 20)  # M_MMAP_THRESHOLD
            tune(-1, 32 << 20)  # M_TRIM_THRESHOLD


def main() -> None:
    """The console script."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own keeps more memory
    _reuse_freed_memory()
    # Numba's modules are many lasting objects, and searching them for cycles, while they load and
    # again at the exit, would take an eighth of a short run.
    gc.set_threshold(50_000)
    sys.setswitchinterval(1e-4)  # so that the reading thread gets its turns during imports
    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
