"""From files to a saved stream and its summary: what `svd` and `cp` share."""

import errno
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from thinstream import persistence
from thinstream.cli.options import Running
from thinstream.cli.printing import progress, say, say_json, size_text
from thinstream.cli.recipes import Recipe
from thinstream.cli.summary import say_summary, summarise
from thinstream.errors import InputError
from thinstream.formats.ahead import reading_ahead
from thinstream.formats.events import EventFiles, bad_rows_file, refuse_overwriting
from thinstream.formats.rows import Rows

if TYPE_CHECKING:
    from thinstream.streams import Stream
    from thinstream.streams.audit import Audit


def fit(recipe: Recipe, running: Running) -> None:
    output, bad_rows, top, as_json = running.output, running.bad_rows, running.top, running.as_json
    sliced = recipe.kind == "StreamingCP"
    schema = recipe.stream("cpu").schema if sliced else recipe.schema
    half_life = None if sliced else recipe.model.get("half_life")
    files = EventFiles(recipe.table.files, schema, recipe.options, half_life)
    started = time.perf_counter()
    paths, outputs = files.paths, [output] if output else []
    for path in outputs:
        _require_writable(path)
        refuse_overwriting(path, paths)
    with ExitStack() as stack:
        if bad_rows:
            files.on_bad_row = stack.enter_context(bad_rows_file(bad_rows, [*paths, *outputs]))
        parts = stack.enter_context(reading_ahead(files))
        show = stack.enter_context(progress("Reading", files.total_bytes))

        def shown(parts: Iterable[Rows]) -> Iterator[Rows]:
            for part in parts:
                show(files.bytes_read)
                yield part

        stream = recipe.stream(running.device)
        audit = _audit(stream, stack)
        if not stream.feed(shown(parts)).refresh().rows:
            aside = f" but the {files.bad_rows:,} in {bad_rows}" if files.bad_rows else ""
            raise InputError(f"there are no rows in {', '.join(paths)}{aside}")
        summary = summarise(stream, top)
        if audit:
            summary["relative_error"], summary["error_is_exact"] = audit.relative_error(
                stream.model
            )
    if output:
        persistence.save(stream, output)
    seconds = time.perf_counter() - started
    rate = stream.rows / seconds
    if as_json:
        run = {"bad_rows": files.bad_rows, "seconds": seconds, "rows_per_second": rate}
        say_json(summary | run | {"output": output and str(output)})
        return
    say_summary(summary)
    say()
    say(f"Read {stream.rows:,} rows in {seconds:.2f} s: {rate:,.0f} rows a second.")
    if files.bad_rows:
        say(f"Set {files.bad_rows:,} bad row{'s' * (files.bad_rows > 1)} aside in {bad_rows}.")
    if output:
        say(f"Saved {output} ({size_text(output.stat().st_size)}).")


def _audit(stream: "Stream", stack: ExitStack) -> "Audit | None":
    from thinstream.streams.audit import Audit

    if stream.slicer is None:
        return None
    audit = Audit(stack.enter_context(tempfile.SpooledTemporaryFile(32 << 20)))  # noqa: SIM115
    stream.slicer.on_slice = audit.record
    return audit


def _require_writable(path: Path) -> None:
    """Find out now, and not after an hour of reading."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot save to {path}, which is no ordinary file")
    folder = path.resolve().parent
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        code = errno.EACCES if folder.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(path))
