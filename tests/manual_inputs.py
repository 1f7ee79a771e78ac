"""Small stand-ins for the user's own files, under the names that the manual gives them."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from sample_fields import waves


def _table(path):
    rng = np.random.default_rng(len(path.name))
    ticks = 1_700_000_000 + 600 * np.arange(3000) + len(str(path))
    when = pd.to_datetime(ticks, unit="s")
    first, second = (rng.zipf(1.5, len(ticks)) % 30 for _ in range(2))
    columns = dict.fromkeys(["src", "area", "community_area", "id.orig_h"], first)
    columns |= dict.fromkeys(["dst", "type", "primary_type", "id.resp_h"], second)
    table = pd.DataFrame(columns | {"ts": ticks, "when": when, "timestamp": when})
    if path.suffix == ".log":
        header = "#separator \\x09\n#fields\t" + "\t".join(table.columns) + "\n"
        path.write_text(header + table.to_csv(sep="\t", header=False, index=False))
    else:
        table.to_csv(path, index=False)


def _field(path):
    sst = ("time", "lat", "lon"), 280 + waves((210, 45, 20))
    xr.Dataset({"sst": sst}, {"time": np.arange(210), "lat": np.arange(45.0)}).to_netcdf(path)


def provide(name):
    """Write the input `name`, or one that matches it, unless an example has made it already."""
    path = Path(name.replace("*", "0"))
    if list(Path().glob(name)):
        return
    path.parent.mkdir(exist_ok=True)
    if name == "flights.csv.gz":
        path.write_bytes((files("thinstream") / "data" / name).read_bytes())
    elif name.endswith((".csv", ".csv.gz", ".log")):
        _table(path)
    elif name.endswith(".nc"):
        _field(path)
    elif name.endswith(".npy"):
        np.save(path, waves((20, 30, 40)))
