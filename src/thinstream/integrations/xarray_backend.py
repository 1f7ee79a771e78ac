"""`xarray.open_dataset("run.thin")`. xarray imports this for every file, so it loads little."""

import os
from collections.abc import Iterable
from typing import Any

from xarray import Dataset
from xarray.backends import BackendEntrypoint

from thinstream.archive.log import is_run


class ThinBackend(BackendEntrypoint):
    description = "Open thinstream's compressed runs (.thin) lazily"

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        path = os.path.expanduser(filename_or_obj)
        return path.lower().endswith(".thin") or (os.path.isfile(path) and is_run(path))

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        decode_timedelta: Any = None,
        decode_coords: Any = True,
        concat_characters: Any = True,
        use_cftime: Any = None,
        salvage: bool = False,
    ) -> Dataset:
        from thinstream import runs
        from thinstream.runs.datasets import as_dataset

        run = runs.open(os.path.expanduser(filename_or_obj), salvage)
        dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
        return as_dataset(
            run,
            [name for name in run.variables if name not in dropped],
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            decode_timedelta=decode_timedelta,
            decode_coords=decode_coords,
            concat_characters=concat_characters,
            use_cftime=use_cftime,
        )
