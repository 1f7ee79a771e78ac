"""`thinstream svd` on the same rows in each format, beside a bare PyArrow read of them as CSV."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.command import BARE_READ, COMMAND, cost
from benchmarks.harness import print_table

FLOWS = "--modes src,dst --time ts --weight bytes"
# Each format's options, and the CSV file with the same rows.
CASES = {
    "csv": (FLOWS, "csv"),
    "iso.csv": (FLOWS, "iso.csv"),
    "tsv": (FLOWS, "csv"),
    "parquet": (FLOWS, "csv"),
    "arrow": (FLOWS, "csv"),
    "jsonl": (FLOWS, "csv"),
    "zeek": (FLOWS, "csv"),
    "nfdump": ("--time ts --weight ibyt", "iso.csv"),
    "argus": ("--time StartTime --weight TotBytes", "iso.csv"),
    "snap": ("", "pairs.csv"),
    "tns": ("", "cells.csv"),
    "ttb": ("", "cells.csv"),
    "mtx": ("", "cells.csv"),
}


def write(path: Path, count: int, hosts: int) -> None:
    """Flows between hosts of Zipf popularity, in the format that the name ends with."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv, feather, parquet

    rng, kind = np.random.default_rng(0), path.name.partition(".")[2]
    ends = (rng.zipf(1.3, (2, count)) * np.array([[7919], [104_729]])) % hosts
    names = pa.array([f"10.{k >> 16}.{k >> 8 & 255}.{k & 255}" for k in range(hosts)])
    micros = 1_700_000_000_000_000 + np.cumsum(rng.integers(1, 20_000, count))
    stamps = pa.array(micros, pa.timestamp("us")).cast(pa.string())
    if kind == "argus":
        stamps = pc.replace_substring(stamps, "-", "/")
    table = pa.table(
        {
            "ts": stamps if kind in ("iso.csv", "nfdump", "argus") else micros / 1e6,
            "src": names.take(ends[0]),
            "dst": names.take(ends[1]),
            "proto": pa.array(["tcp", "udp"]).take(rng.integers(0, 2, count)),
            "bytes": rng.integers(40, 1500, count),
        }
    )
    if kind in ("snap", "pairs.csv", "tns", "ttb", "mtx", "cells.csv"):
        table = pa.table({"i": ends[0] + 1, "j": ends[1] + 1, "value": table["bytes"]})
        table = table.select([0, 1]) if kind in ("snap", "pairs.csv") else table
    if kind in ("parquet", "arrow"):
        (parquet.write_table if kind == "parquet" else feather.write_feather)(table, path)
        return
    headers = {
        "zeek": "#separator \\x09\n#fields\t" + "\t".join(table.column_names),
        "nfdump": "ts,sa,da,pr,ibyt",
        "argus": "StartTime,SrcAddr,DstAddr,Proto,TotBytes",
        "snap": "# FromNodeId\tToNodeId",
        "tns": "# cells",
        "ttb": f"sptensor\n2\n{hosts} {hosts}\n{count}",
        "mtx": f"%%MatrixMarket matrix coordinate integer general\n{hosts} {hosts} {count}",
    }
    separator = (
        "\t" if kind in ("tsv", "zeek", "snap") else " " if kind in ("tns", "ttb", "mtx") else ","
    )
    with path.open("wb") as file:
        if kind == "jsonl":
            for batch in table.to_batches(500_000):
                text = [column.cast(pa.string()) for column in batch.columns]
                glue = ['{"ts":', ',"src":"', '","dst":"', '","proto":"', '","bytes":']
                pieces = [piece for pair in zip(glue, text, strict=True) for piece in pair]
                file.write(
                    "".join(pc.binary_join_element_wise(*pieces, "}\n", "").to_pylist()).encode()
                )
            return
        file.write(f"{headers.get(kind, separator.join(table.column_names))}\n".encode())
        form = csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
        csv.write_csv(table, file, form)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--hosts", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse them")
    args = parser.parse_args(argv)

    def written(folder: Path, kind: str) -> Path:
        path = folder / f"rows.{kind}"
        if (
            not path.exists()
        ):  # in a process of its own, since a child's peak memory starts from ours
            call = f"write(Path({str(path)!r}), {args.rows}, {args.hosts})"
            cost([sys.executable, "-c", f"from benchmarks.formats import *; {call}"])
        return path

    def measured(folder: Path, kind: str) -> list[object]:
        options, plain = CASES[kind]
        ours = [*COMMAND, "svd", written(folder, kind), *options.split(), "-o", folder / "m.thin"]
        bare = [sys.executable, "-c", BARE_READ, written(folder, plain), False]
        runs = [(cost(ours), cost(bare)) for _ in range(args.repeats)]
        us, them = (min(side) for side in zip(*runs, strict=True))
        times = (f"{side.wall:.2f} ({side.cpu:.2f})" for side in (us, them))
        ratio = f"{us.wall / them.wall:.2f} ({us.cpu / them.cpu:.2f})"
        return [kind, *times, ratio, f"{us.megabytes:.0f}"]

    with tempfile.TemporaryDirectory() as name:
        header = ["format", "seconds (CPU)", "bare read (CPU)", "ratio (CPU)", "peak MB"]
        print_table(header, (measured(args.folder or Path(name), kind) for kind in args.only))
