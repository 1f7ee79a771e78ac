"""`thinstream compress`."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from thinstream.cli.options import Threads
from thinstream.cli.printing import progress, say, say_json, warn
from thinstream.cli.run_info import say_run
from thinstream.errors import InputError

if TYPE_CHECKING:
    from thinstream.formats.fields.layout import Fields
    from thinstream.runs import Compressor
    from thinstream.runs.ranks import Ranks


def compress(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", readable=False, help="NetCDF, HDF5, Zarr, .npy, .npz or raw."),
    ],
    output: Annotated[Path, Option("--output", "-o", readable=False, help="The .thin file.")],
    tol: Annotated[float | None, Option(help="Each variable's relative error, as 1e-2.")] = None,
    relative_to: Annotated[
        str | None,
        Option(metavar="spread|norm", help="The spread about the mean (default), or the norm."),
    ] = None,
    max_error: Annotated[
        float | None, Option(help="Also bound each value's error, in its own units.")
    ] = None,
    time_dim: Annotated[
        str | None, Option(metavar="DIM", help="The dimension, or axis, that is time.")
    ] = None,
    one_per_file: Annotated[
        bool, Option("--one-per-file", help="Each file is one snapshot, with no time axis.")
    ] = False,
    variable_axis: Annotated[
        str | None,
        Option(
            metavar="DIM", help="A dimension, or a snapshot's axis, whose indices are variables."
        ),
    ] = None,
    shape: Annotated[
        str | None,
        Option(metavar="NX,NY,...,NT", help="A raw file's sizes, fastest first and time last."),
    ] = None,
    dtype: Annotated[str, Option(metavar="TYPE", help="A raw file's numbers.")] = "float64",
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="For the open segment. More gives smaller files.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the output, skipping what it already holds.")
    ] = False,
    mpi: Annotated[
        bool, Option("--mpi", help="Under mpiexec: each rank compresses a block of the grid.")
    ] = False,
    threads: Threads = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Compress a simulation's output so that every variable meets a stated error."""
    began = time.perf_counter()
    with _ranks(mpi) as ranks:
        from thinstream import runs
        from thinstream.formats.fields.joining import open_fields

        with ranks.agreeing():
            if tol is None and not (resume and output.exists()):
                raise InputError("give the tolerance, such as --tol 1e-2")
            if output.exists() and any(file.exists() and file.samefile(output) for file in files):
                raise InputError(f"{output} is both an input and the output")
            inputs = open_fields(files, time_dim, one_per_file, _sizes(shape), dtype)
            if not any(fields.length for fields in inputs):
                raise InputError(f"{inputs[0].source} holds no snapshots")
        options: dict[str, Any] = {"tol": tol, "relative_to": relative_to, "max_error": max_error}
        options |= {"memory": memory, "comm": ranks.comm, "mode": "a" if resume else "w"}
        if variable_axis is not None:
            is_number = variable_axis.removeprefix("-").isdecimal()
            options["variable_axis"] = int(variable_axis) if is_number else variable_axis
        with ExitStack() as destination:
            path = ranks.from_root(lambda: destination.enter_context(_destination(output, resume)))
            with runs.Compressor(path, **options) as out:
                before, skipped = len(out), _add(out, inputs, ranks)
        if ranks.rank:
            return
    summary = runs.open(output).summary()
    summary |= {"added": len(out) - before, "skipped": skipped}
    summary["seconds"] = time.perf_counter() - began
    if as_json:
        say_json(summary)
        return
    say_run(output, summary)
    resumed = f", after skipping {skipped:,} that it held," if skipped else ""
    say(f"Added {summary['added']:,} snapshots{resumed} in {summary['seconds']:.1f} s.")


@contextmanager
def _ranks(mpi: bool) -> Iterator[Ranks]:
    """Errors are raised on all ranks, and rank 0 alone reports them."""
    launched = max(int(os.environ.get(name, "1")) for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
    comm = _world() if mpi else None
    from thinstream.runs.ranks import Ranks

    ranks = Ranks(comm)
    if mpi and launched > ranks.size:
        raise InputError("this mpiexec belongs to another MPI library than mpi4py uses")
    if launched > 1 and not mpi and os.environ.get("PMI_RANK", "0") == "0":
        warn("under mpiexec without --mpi, each rank compresses all of its input")
    try:
        yield ranks
    except (InputError, OSError, MemoryError, Exit) as error:
        if ranks.rank:
            raise Exit(error.exit_code if isinstance(error, Exit) else 1) from None
        raise
    finally:
        ranks.free()


def _world() -> Any:
    from thinstream import threads

    try:
        from mpi4py import MPI
    except ImportError, RuntimeError:
        raise InputError(
            "--mpi needs mpi4py and an MPI library: pip install mpi4py mpich"
        ) from None
    threads.set_threads(threads.count())  # or BLAS would take every core on each rank
    return MPI.COMM_WORLD


def _sizes(shape: str | None) -> list[int] | None:
    if shape is None:
        return None
    words = shape.lower().replace("x", " ").replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) for word in words):
        raise InputError(f"--shape must be sizes such as 192,192,12,200, not {shape!r}")
    return [int(word) for word in words]


@contextmanager
def _destination(output: Path, resume: bool) -> Iterator[Path]:
    """Where to write. A file that is being replaced stays whole until its successor is complete."""
    from thinstream.archive import log

    target = output.resolve() if output.is_symlink() else output
    partial = target.with_name(f"{target.name}.partial")
    replacing = target.exists() and (
        not resume or (partial.exists() and partial.stat().st_mtime >= target.stat().st_mtime)
    )
    path = partial if replacing else target
    existed = path.exists()
    with ExitStack() as held:
        if replacing:
            if not target.is_file():
                raise InputError(f"{output} is no plain file, so it is not replaced")
            log.lock(held.enter_context(target.open("rb+")), output)
            partial.touch(target.stat().st_mode & 0o777)  # a private file stays private
        try:
            yield path
        except BaseException as error:
            kept = _snapshots_in(path)
            if not kept and not existed:
                with suppress(InputError, OSError), path.open("rb+") as empty:
                    log.lock(empty, path)  # or else another writer has just begun it
                    path.unlink()
            note = f"{path} holds {kept:,} snapshots, and --resume continues it"
            if kept and isinstance(error, _Stopped):
                warn(f"stopped: {note}")
            elif kept and type(error) is InputError and not (existed and resume):
                raise InputError(f"{error}; {note}") from None
            raise
    if replacing:
        os.replace(partial, target)


def _snapshots_in(path: Path) -> int:
    from thinstream import runs

    try:
        return len(runs.open(path))
    except InputError, OSError:
        return 0


class _Stopped(Exit):
    """A signal asked the command to stop."""


def _add(out: Compressor, inputs: list[Fields], ranks: Ranks) -> int:
    """Returns how many snapshots were skipped."""
    total = sum(fields.length for fields in inputs)
    bar = nullcontext(lambda _: None) if ranks.rank else progress("Compressing", total)
    with bar as done, _deferred_signals() as caught:

        def between_blocks(held: int) -> None:
            done(held)
            with ranks.agreeing(2) as signals:
                signals[:] = signal.SIGINT in caught, signal.SIGTERM in caught
            if signals.any():
                raise _Stopped(128 + (signal.SIGINT if signals[0] else signal.SIGTERM))

        skipped = out.add_files(inputs, between_blocks)
        out.close()
    return skipped


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and a scheduler's SIGTERM wait for the end of a block, so that all read is sealed."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once

    main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, catch) for number in numbers if main}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
