"""`--scheduler`: a file a task on a Dask cluster."""

from typing import Any

import thinstream as ts
from thinstream.cli.options import Running
from thinstream.cli.recipes import Recipe
from thinstream.errors import InputError

_CONNECT_SECONDS = 10


def fit_on_cluster(recipe: Recipe, running: Running, address: str) -> Any:
    """The stream of all the recipe's files."""
    for name in ("resume", "follow", "scores", "checkpoint_every", "status_every"):
        if getattr(running, name):
            raise InputError(f"--{name.replace('_', '-')} does not go with --scheduler")
    empty, reading = recipe.stream(), vars(recipe.options) | {"bad_rows": running.bad_rows}
    try:
        from distributed import Client, KilledWorker
    except ModuleNotFoundError:
        raise InputError("--scheduler needs Dask: pip install 'thinstream[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            return ts.fit_shards(empty, recipe.table.files, client, **reading)
        except KilledWorker:
            raise InputError(
                "workers died again and again at one task; check their memory"
            ) from None
