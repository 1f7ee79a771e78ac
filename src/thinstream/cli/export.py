"""`thinstream export`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from thinstream.cli.extract import variable_names
from thinstream.cli.printing import progress, say, say_json
from thinstream.cli.run_info import is_run
from thinstream.errors import InputError


def export(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A .thin file.")],
    output: Annotated[
        Path,
        Option("--output", "-o", readable=False, help="The file; for a run, how the names begin."),
    ],
    kind: Annotated[
        str | None,
        Option(
            "--format",
            metavar="NAME",
            help="csv, parquet, npz or ttb (Tensor Toolbox text), if the output's ending does "
            "not say; a run is written as tuckermpi.",
        ),
    ] = None,
    variables: Annotated[
        list[str] | None, Option("--var", metavar="NAME,...", help="Only these variables.")
    ] = None,
    tol: Annotated[
        float | None,
        Option(
            help="The error against the original data. Above the run's (the default), ranks fall."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Write a model's factors with their labels, or a compressed run as TuckerMPI's files.

    Example: thinstream export net.thin -o factors.csv
    """
    if not is_run(file):
        if variables or tol is not None:
            raise InputError(f"--var and --tol are for compressed runs, and {file} is a model")
        written = [str(path) for path in _export_model(file, output, kind)]
        say_json({"files": written}) if as_json else say(f"Wrote {', '.join(written)}.")
        return
    if (kind or "tuckermpi").lower() != "tuckermpi":
        raise InputError(f"--format must be tuckermpi for a compressed run, not {kind!r}")
    if kind is None and output.suffix.lower() in (".csv", ".parquet", ".npz"):
        raise InputError(f"a run has no {output.suffix} export; extract writes its values")
    prefix = output / file.stem if output.is_dir() else output
    summary = _export_run(file, prefix, variables, tol)
    if as_json:
        say_json(summary)
        return
    for name, model in summary["variables"].items():
        sizes, ranks = (" x ".join(map(str, model[key])) for key in ("shape", "ranks"))
        say(f"{name}: {model['prefix']}_*, size {sizes}, ranks {ranks}")
    say(f"Against the original data, each has an error of at most {summary['relative_error']:.3g}.")


def _export_model(file: Path, output: Path, kind: str | None) -> list[Path]:
    import numpy as np

    from thinstream.formats import exports
    from thinstream.formats.buffers import to_arrow
    from thinstream.formats.outputs import refuse_overwriting
    from thinstream.persistence import load
    from thinstream.streams.labelled import core_and_factors

    saved = load(file)
    stream = saved if hasattr(saved, "schema") else None
    model = saved if stream is None else stream.model
    if not all(model.shape or (0,)):
        raise InputError(f"{file} holds an empty model")
    core, factors = core_and_factors(model.result())
    modes = [
        exports.Mode(*stream._labelled(mode, factor))
        if stream
        else exports.Mode(f"mode_{mode + 1}", to_arrow(np.arange(len(factor))), factor)
        for mode, factor in enumerate(factors)
    ]
    kind, output = exports.choose(kind, output, file.stem)
    refuse_overwriting(output, [file])
    return exports.WRITERS[kind](output, core, modes)


def _export_run(
    file: Path, prefix: Path, variables: list[str] | None, tol: float | None
) -> dict[str, Any]:
    from thinstream import runs
    from thinstream.formats.fields import tuckermpi
    from thinstream.runs.exporting import as_tucker

    run = runs.open(file)
    summary, coded = run.summary(), run.contents.layout.coded
    names = variable_names(run, variables) or list(coded)
    if not len(run) or not names:
        raise InputError(f"{file} holds no compressed variable")
    if exact := [name for name in names if name not in coded]:
        raise InputError(f"{exact[0]} is kept exactly and has no model; extract writes it")
    if tol is not None and not summary["tol"] <= tol < 1:
        raise InputError(f"--tol must be from the run's own, {summary['tol']:g}, to below 1")
    stems = [re.sub(r"[^\w.-]", "_", name) for name in names]
    if len({stem.lower() for stem in stems}) < len(stems):  # also where file names ignore case
        stems = [f"{index}_{stem}" for index, stem in enumerate(stems)]
    models: dict[str, Any] = {}
    with tuckermpi.writing() as write:
        for name, stem in zip(names, stems, strict=True):
            with progress(f"Exporting {name}", len(run)) as done:
                model, scaling, error = as_tucker(run, name, tol or summary["tol"], done)
            own = prefix if len(names) == 1 else Path(f"{prefix}_{stem}")
            models[name] = {
                "prefix": str(own),
                "shape": [len(factor) for factor in model.factors],
                "ranks": list(model.core.shape),
                "relative_error": error,
                "files": [str(path) for path in write(own, model, scaling)],
            }
    worst = max(model["relative_error"] for model in models.values())
    return {
        "rows": len(run),
        "shape": summary["shape"],
        "relative_error": worst,
        "variables": models,
    }
