"""Parquet and Arrow files, a batch of the wanted columns at a time."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, coded, text_array, to_numpy, trimmed
from thinstream.formats.chunks import Chunk, Chunks, ReadOptions
from thinstream.formats.frames import as_labels, simplified
from thinstream.formats.rows import shown
from thinstream.formats.schema import Schema, find_columns
from thinstream.formats.sources import Source, damage_named

_BATCH_ROWS = 1 << 17


def read_parquet(source: Source, schema: Schema, options: ReadOptions) -> Chunks:
    from pyarrow import parquet

    with source.seekable() as file, damage_named(source.name):
        metadata = parquet.read_metadata(file)
        names = _names(source, schema, options, metadata.schema.to_arrow_schema().names)
        leaves = set(metadata.schema.names)
        reader = parquet.ParquetFile(
            file,
            metadata=metadata,
            read_dictionary=[names[name] for name in schema.label_columns if names[name] in leaves],
            buffer_size=1 << 20,
            pre_buffer=False,
        )
        wanted = list(dict.fromkeys(names.values()))
        batches = reader.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
        yield from _chunks(source, batches, names, schema, options)


def read_arrow(source: Source, schema: Schema, options: ReadOptions) -> Chunks:
    """The file format, which is also Feather's, or the stream format."""
    with damage_named(source.name):
        if not source.start.startswith(b"ARROW1"):
            stream = pa.ipc.open_stream(source.reader())
            names = _names(source, schema, options, stream.schema.names)
            for chunk in _chunks(source, stream, names, schema, options):
                yield chunk
                if source.input.follow or (source.input.pipe and not source.input.has_more(0.05)):
                    yield None
            return
        with source.seekable() as file:
            every = pa.ipc.open_file(file).schema.names
            names = _names(source, schema, options, every)
            fields = sorted({every.index(name) for name in names.values()})
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
            batches = map(reader.get_batch, range(reader.num_record_batches))
            yield from _chunks(source, batches, names, schema, options)


def _names(
    source: Source, schema: Schema, options: ReadOptions, names: list[str]
) -> dict[str, str]:
    """The file's name for each wanted column."""
    known = [str(k + 1) for k in range(len(names))] if options.header is False else names
    positions = find_columns(schema.columns, known, source.name)
    return {wanted: names[at] for wanted, at in zip(schema.columns, positions, strict=True)}


def _chunks(
    source: Source,
    batches: Iterable[pa.RecordBatch],
    names: dict[str, str],
    schema: Schema,
    options: ReadOptions,
) -> Iterator[Chunk]:
    """A row's line is its number, from 1."""
    done = 0
    for whole in batches:
        whole = whole.select(list(dict.fromkeys(names.values())))
        whole.validate(full=True)  # kernels trust the offsets, and a damaged file's may be anything
        for start in range(0, whole.num_rows, _BATCH_ROWS):
            batch = whole[start : start + _BATCH_ROWS]
            columns = {name: simplified(batch[stored]) for name, stored in names.items()}
            lines, done = np.arange(done + 1, done + 1 + len(batch)), done + len(batch)
            faults: dict[int, tuple[str | None, str]] = {}
            for name, column in columns.items():
                if name in schema.label_columns:
                    columns[name] = _labels(source.name, name, column)
                elif column.null_count and name == schema.weight and options.missing:
                    columns[name] = column.cast(TEXT).fill_null("")
                elif column.null_count:
                    rows = np.flatnonzero(to_numpy(column.is_null())).tolist()
                    faults |= dict.fromkeys(rows, (name, "the cell is empty"))
            yield Chunk(source.name, columns, lines, partial(_text, batch), []).refusing(faults)
            if not source.input.pipe:
                source.input.check()


def _labels(file: str, name: str, column: pa.Array) -> pa.Array:
    """Coded text, as a CSV file would have it, and so empty for a null."""
    try:
        if column.null_count or pa.types.is_floating(column.type):
            present = pc.invert(column.is_null(nan_is_null=True))
            text = as_labels(name, column.filter(present)).cast(TEXT)
            column = pc.replace_with_mask(
                pa.repeat(text_array([""])[0], len(column)), present, text
            )
        column = column.dictionary_encode()
        return trimmed(coded(column.indices, column.dictionary.cast(TEXT)))
    except pa.ArrowException, InputError:
        raise InputError(f"{file}: column {name} holds {column.type}, not labels") from None


def _text(batch: pa.RecordBatch, row: int) -> str:
    return ",".join(shown(column, row) for column in batch.columns)
