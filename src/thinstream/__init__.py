"""Keep a low-rank model of a data stream current without revisiting the stream."""

from importlib import import_module
from typing import Any

# Names load on first use, so that a program pays only for the model it runs.
_EXPORTS = {
    "algebra": ["CP", "Events", "Outer", "SVD", "Tucker"],
    "compression": ["StreamingHOSVD", "st_hosvd"],
    "errors": ["ArchiveError", "InputError"],
    "gcp": ["Adam", "Loss", "StreamingCP", "cp_als", "static_gcp"],
    "integrations.shards": ["fit_shards"],
    "integrations.toolboxes": ["as_svd", "from_pyttb", "from_tensorly", "to_pyttb", "to_tensorly"],
    "merging": ["merge"],
    "persistence": ["load", "save"],
    "report": ["figures", "write_report"],
    "runs": ["Compressor", "Run", "open"],
    "streams": ["Stream"],
    "threads": ["set_threads"],
    "tracking": ["StreamingSVD", "StreamingTucker", "hooi", "hosvd"],
    "tracking.rules": ["Brand", "KochLubich", "SparseBrand"],
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'thinstream' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"thinstream.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
