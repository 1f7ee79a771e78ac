"""From files to a saved stream and its summary: what `svd`, `tucker` and `cp` share."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from typer import Exit

from thinstream.cli.alerts import Alarm, scores_file
from thinstream.cli.cluster import fit_on_cluster
from thinstream.cli.options import Running
from thinstream.cli.printing import progress, say, say_json, size_text, warn
from thinstream.cli.recipes import Recipe
from thinstream.cli.summary import say_summary, summarise
from thinstream.cli.unattended import Checkpoints, Status, catching_signals, sole_writer
from thinstream.errors import InputError
from thinstream.formats.ahead import reading_ahead
from thinstream.formats.clock import Clock
from thinstream.formats.events import EventFiles
from thinstream.formats.outputs import BadRowsFile, refuse_overwriting
from thinstream.formats.sources import Stopped

if TYPE_CHECKING:
    from thinstream.streams import Stream
    from thinstream.streams.feeding import Feeder


def fit(recipe: Recipe, running: Running, scheduler: str | None = None) -> None:
    started = time.perf_counter()
    paths, output = recipe.table.files, running.output
    if output is None and (running.resume or running.checkpoint_every):
        raise InputError(f"{'--resume' if running.resume else '--checkpoint-every'} needs -o FILE")
    written = [path for path in (output, running.bad_rows, running.scores) if path]
    for index, path in enumerate(written):
        if str(path) == "-":
            raise InputError("-o, --scores and --bad-rows take the name of a file, not -")
        refuse_overwriting(path, [*paths, *written[:index]])
    with ExitStack() as stack:
        if output:
            stack.enter_context(sole_writer(output))
        if scheduler:
            stream, before = fit_on_cluster(recipe, running, scheduler), 0
            Checkpoints(running).finish(stream)
        else:
            stream, before = _read(recipe, running, stack)
    _report(stream, running, stream.rows - before, time.perf_counter() - started)


def _read(recipe: Recipe, running: Running, stack: ExitStack) -> tuple[Stream, int]:
    """The stream, finished and saved, and how many rows it had to begin with."""
    output, stream = running.output, None
    status, checkpoints = Status(running.status_every), Checkpoints(running)
    if running.resume and output and output.exists():
        stream = recipe.resumed(output)
    elif recipe.schema.every:
        stream = recipe.stream()
    clock = Clock.under(recipe.model.get("half_life"), recipe.model.get("window"), None)
    files = EventFiles(
        recipe.table.files,
        stream.schema if stream else recipe.schema,
        recipe.options,
        stream.clock() if stream else clock,
        stream.ledger if stream else None,
        resume=running.resume,
        follow=running.follow,
        tolerant=running.bad_rows is not None,
    )
    files.numbered = running.scores is not None
    signals = stack.enter_context(catching_signals(files.stop.set))
    parts = stack.enter_context(reading_ahead(files))
    stream = stream or recipe.stream()  # slow to load, so reading has begun
    before, alarm = stream.rows, Alarm(stream)
    with ExitStack() as outputs:
        feeder = _feeder(stream, files, running, outputs)
        show = outputs.enter_context(progress("Reading", files.total_bytes, status.every is None))

        def tick() -> None:
            show(files.bytes_read)
            while files.known.remarks:
                warn(files.known.remarks.pop(0))
            checkpoints.tick(feeder)
            status.tick(stream, checkpoints.rows)
            alarm.tick(files.live)

        feeder.tick = tick
        _run(lambda: feeder.run(parts), feeder, checkpoints, signals)
        tick()
        if not stream.rows and not signals:
            bad = stream.ledger.bad_rows
            aside = f" but the {bad:,} in {running.bad_rows}" if bad else ""
            raise InputError(f"there are no rows in {', '.join(files.paths)}{aside}")
        _finish(stream, running)
    checkpoints.finish(stream)
    return stream, before


def _feeder(stream: Stream, files: EventFiles, running: Running, stack: ExitStack) -> Feeder:
    from thinstream.streams.audit import Audit
    from thinstream.streams.feeding import Feeder

    aside = None
    if running.bad_rows:
        aside = stack.enter_context(BadRowsFile(running.bad_rows, stream.ledger.notes.get("aside")))
    if stream.slicer and stream.slicer.audit is None:
        stream.slicer.audit = Audit(len(stream.model))
    feeder = Feeder(stream, files, aside)
    if running.scores:
        if any(entry.unfinished for entry in stream.ledger.entries):
            raise InputError("--scores cannot begin amid a sorted run; finish that first")
        feeder.on_sorted = stack.enter_context(scores_file(running.scores, stream, files))
    return feeder


def _run(
    run: Callable[[], None], feeder: Feeder, checkpoints: Checkpoints, signals: list[int]
) -> None:
    """A signal is how a live feed ends. Any other stop keeps the work so far, and is a failure."""
    try:
        run()
    except Stopped:
        if not (feeder.files.live and feeder.settled):
            warn(f"stopped{checkpoints.interrupted(feeder)}")
            raise Exit(128 + signals[0]) from None
    except InputError as error:
        raise InputError(f"{error}{checkpoints.failed(feeder)}") from None
    except OSError as error:
        if error.strerror:
            error.strerror += checkpoints.failed(feeder)
        raise


def _finish(stream: Stream, running: Running) -> None:
    notes, slicer = stream.ledger.notes, stream.slicer
    if notes.get("finished") != stream.rows:  # a second refresh would move the last digits
        stream.refresh()
    notes["finished"] = stream.rows
    if slicer and slicer.audit:
        if len(stream.model):
            slicer.error = slicer.error or slicer.audit.relative_error(stream.model)
        if not running.resume:  # its cells are large, and are the user's data
            slicer.audit = None


def _report(stream: Stream, running: Running, rows: int, seconds: float) -> None:
    summary, output, bad = summarise(stream, running.top), running.output, stream.ledger.bad_rows
    for label in filter(None, (labels.lookalike() for labels in stream._sets)):
        twin = label.replace("\xa0", " ")
        warn(f"warning: {label!r}, with a no-break space, and {twin!r} are two labels")
    if running.as_json:
        run: dict[str, Any] = {
            "new_rows": rows,
            "seconds": seconds,
            "rows_per_second": rows / seconds,
        }
        say_json(summary | run | {"output": output and str(output)})
        return
    say_summary(summary)
    say()
    new = " new" * (rows != stream.rows)
    say(f"Read {rows:,}{new} rows in {seconds:.2f} s: {rows / seconds:,.0f} rows a second.")
    if bad:
        where = f" in {running.bad_rows}" if running.bad_rows else ""
        say(f"Set {bad:,} bad row{'s' * (bad > 1)} aside{where}.")
    if output:
        say(f"Saved {output} ({size_text(output.stat().st_size)}).")
