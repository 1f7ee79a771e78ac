"""The errors a caller can cause. The command prints each as one line."""


class InputError(ValueError):
    """Data or a setting that was refused. The model is as it was before the call."""


class ArchiveError(InputError):
    """A .thin file that is damaged, foreign or written by a later release."""
