"""scikit-learn transformers that learn from batches of rows, dense or sparse."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from thinstream import settings
from thinstream.algebra.arrays import Floats
from thinstream.errors import InputError
from thinstream.integrations.pca import moments as at
from thinstream.integrations.pca.scatter import Scatter, refuse

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.decomposition import IncrementalPCA
    from sklearn.exceptions import NotFittedError
    from sklearn.utils import metadata_routing
    from sklearn.utils.validation import check_array, validate_data
except ModuleNotFoundError as error:
    error.add_note("thinstream.sklearn needs scikit-learn: pip install 'thinstream[sklearn]'")
    raise

__all__ = ["StreamingPCA", "StreamingTruncatedSVD"]

_AT_ONCE = 1024  # columns, up to which `fit` sums the whole covariance of many rows
_BLOCK = 1 << 17  # numbers that `transform` centres at a time
_DERIVED = (  # worked out when first read after an update
    *("components_", "singular_values_", "mean_", "var_"),
    *("explained_variance_", "explained_variance_ratio_", "noise_variance_"),
)


class _Streaming(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What both transformers share. They differ in whether `_centred`."""

    __metadata_request__partial_fit: ClassVar = {"check_input": metadata_routing.UNUSED}
    _centred: bool
    n_components: int | None
    batch_size: int | None
    half_life: float | None
    n_features_in_: int
    n_samples_seen_: int
    _dtype: np.dtype[Any]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Forget everything and learn from the rows of `X`, which may be a memory map."""
        self._restart(X, whole=True)
        for name in _DERIVED:
            getattr(self, name, None)
        return self

    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        """Learn from any number of further rows. A refused batch changes nothing.

        Checking costs next to nothing here, so it is done whatever `check_input` says.
        """
        state = self.__dict__
        if "_scatter" not in state:
            self._restart(X, whole=False)
            return self
        if (self.n_components, self.half_life) != self._started_with:
            raise InputError(
                f"n_components and half_life were {self._started_with} and cannot change "
                "between calls to partial_fit; fit starts anew"
            )
        rows = self._rows(X)
        if count := rows.shape[0]:
            self._scatter.add(rows)
            self.n_samples_seen_ += count
            if rows.dtype != self._dtype and getattr(X, "dtype", None) != self._dtype:
                self._dtype = np.dtype(np.float64)
            for name in _DERIVED:
                state.pop(name, None)
        return self

    def _restart(self, X: Any, whole: bool) -> None:
        rank, size, half_life = self.n_components, self.batch_size, self.half_life
        rank = None if rank is None else settings.whole_number("n_components", rank)
        size = None if size is None else settings.whole_number("batch_size", size)
        half_life = None if half_life is None else settings.positive_number("half_life", half_life)
        if not isinstance(whiten := getattr(self, "whiten", False), bool | np.bool_):
            raise InputError(f"whiten must be True or False, not {whiten!r}")
        columns = copy.copy(self)  # learns the columns' names, so that a refusal changes nothing
        if _is_plain(X) and X.size:
            rows, columns.n_features_in_ = X, X.shape[1]
            columns.__dict__.pop("feature_names_in_", None)
        else:
            rows = _checked(columns, X, reset=True, ensure_min_samples=int(whole))
        count, width = rows.shape
        if rank and rank > width:
            raise InputError(f"n_components={rank} invalid for n_features={width}: too many")
        if not count:
            return
        size = size or 5 * width
        step = size if whole else count
        scatter = Scatter(width, rank or min(step, count, width), half_life, self._centred)
        # Tiny batches would only cost time and accuracy.
        step = max(step, 4 * scatter.kept)
        if width <= 128 or width <= min(_AT_ONCE, count // 4):
            step = count
        for start in range(0, count, step):
            try:
                scatter.add(rows if step >= count else rows[start : start + step])
            except InputError:
                refuse(rows)  # by its place in X, and not in the batch
        self.__dict__ = {key: value for key, value in vars(columns).items() if key not in _DERIVED}
        self._scatter, self._started_with = scatter, (self.n_components, self.half_life)
        single = np.float32 in (rows.dtype, getattr(X, "dtype", None))
        self._dtype = np.dtype(np.float32 if single else np.float64)
        self.n_components_, self.n_samples_seen_, self.batch_size_ = scatter.rank, count, size

    def _rows(self, X: Any) -> Any:
        names = self.__dict__.get("feature_names_in_")
        if names is None:
            rows = X
        else:
            same = hasattr(X, "to_numpy") and list(getattr(X, "columns", ())) == names.tolist()
            rows = X.to_numpy() if same else None
        if _is_plain(rows) and rows.shape[1] == self.n_features_in_:
            return rows
        return _checked(self, X, reset=False, ensure_min_samples=0)

    @classmethod
    def merged(cls, models: Sequence[Self]) -> Self:
        """One transformer of the rows of all `models`, which stay as they are."""
        first, *others = models
        for model in models:
            if model.half_life is not None:
                raise InputError("transformers with a half_life have no common clock to merge by")
            if model._layout() != first._layout():
                raise InputError("transformers merge only with the same columns and n_components")
        merged = copy.copy(first)
        merged.__dict__ = {key: value for key, value in vars(first).items() if key not in _DERIVED}
        merged._scatter = copy.deepcopy(first._fitted)
        merged._scatter.absorb([model._fitted for model in others])
        merged._dtype = np.result_type(*(model._dtype for model in models))
        merged.n_samples_seen_ = sum(model.n_samples_seen_ for model in models)
        return merged

    def _layout(self) -> tuple[Any, ...]:
        return self._fitted.rank, self.n_features_in_, list(getattr(self, "feature_names_in_", ()))

    def _project(self, X: Any, mean: Floats | None = None) -> Floats:
        """(X - mean) components', for an `X` that is checked here."""
        components = self.components_
        rows = self._rows(X)
        given = getattr(X, "dtype", rows.dtype)
        dtype = np.float32 if given == np.float32 == components.dtype else np.float64
        out: Floats = np.empty((rows.shape[0], len(components)), dtype)
        pivot = rest = None
        if mean is not None:  # subtracting after the product would cancel where a mean is large
            large = np.abs(mean) > 30 * np.sqrt(self.var_)
            pivot, rest = np.where(large, mean, 0), np.where(large, 0, mean) @ components.T
        with np.errstate(invalid="ignore", over="ignore"):
            if sparse.issparse(rows):
                out[:] = (rows if pivot is None else at.shifted(rows, pivot)) @ components.T
            elif pivot is None or not pivot.any():
                np.matmul(rows, components.T, out=out)
            else:
                step = max(64, _BLOCK // len(pivot))
                for start in range(0, len(rows), step):
                    part = slice(start, start + step)
                    out[part] = (rows[part] - pivot) @ components.T
        if not np.isfinite(out).all():
            refuse(rows)
        if rest is not None:
            out -= rest
        return out

    @property
    def _fitted(self) -> Scatter:
        if "_scatter" not in self.__dict__:
            raise NotFittedError(f"this {type(self).__name__} is not fitted: it has seen no rows")
        return self._scatter.settle()

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    @cached_property
    def components_(self) -> Floats:
        return self._fitted.components.astype(self._dtype)

    @cached_property
    def singular_values_(self) -> Floats:
        return self._fitted.values.astype(self._dtype)

    @cached_property
    def mean_(self) -> Floats:
        return self._fitted.moments[at.MEAN].astype(self._dtype)

    @cached_property
    def var_(self) -> Floats:
        moments = self._fitted.moments
        return (moments[at.SQUARES] / moments[at.WEIGHT, 0]).astype(self._dtype)

    @cached_property
    def explained_variance_(self) -> Floats:
        return (self._explained() / self._divisor()).astype(self._dtype)

    @cached_property
    def explained_variance_ratio_(self) -> Floats:
        explained = self._explained()
        just_above = explained.sum() * (1 + 8 * float(np.finfo(self._dtype).eps))
        total = max(self._fitted.moments[at.SQUARES].sum(), just_above, 1e-300)
        return (explained / total).astype(self._dtype)

    def _explained(self) -> Floats:
        """The weighted squares about the mean along each component."""
        raise NotImplementedError

    def _divisor(self) -> float:
        """What turns weighted squares into a variance."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _is_plain(X: Any) -> bool:
    """Whether `X` can skip scikit-learn's checks, which take longer than a small update."""
    return type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.dtype.kind in "biuf"


def _checked(estimator: Any, X: Any, **options: Any) -> Any:
    """`X` as a NumPy array of real numbers, not yet copied, or as our own float64 CSR array."""
    if np.ma.is_masked(X):
        raise InputError("X has masked entries; fill or drop them")
    plain = isinstance(X, np.ndarray) and X.dtype.kind in "biuf"
    dtype = None if plain else [np.float64, np.float32]
    if sparse.issparse(X) and X.ndim == 2 and X.dtype.kind in "biuf":
        X = sparse.csr_array(X.astype(np.float64))
        X.sum_duplicates()
    return validate_data(
        estimator, X, accept_sparse="csr", dtype=dtype, ensure_all_finite=False, **options
    )


class StreamingPCA(_Streaming, IncrementalPCA):
    """A faster `IncrementalPCA`, with its parameters, methods and fitted attributes.

    It also takes sparse batches and batches of any size, and a component keeps its sign from one
    batch to the next. With `half_life`, a row weighs half as much after that many more rows. `X`
    is never written to, whatever `copy` says.

    A batch of b rows costs O(columns (b + k) min(b + k, columns)), for k components. The state is
    O(columns k).

    >>> pca = StreamingPCA(n_components=1).partial_fit([[0, 0], [3, 4]]).partial_fit([[6, 8]])
    >>> pca.components_.round(6), pca.explained_variance_.round(6)
    (array([[0.6, 0.8]]), array([25.]))
    """

    _centred = True

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
        half_life: float | None = None,
    ) -> None:
        super().__init__(n_components, whiten=whiten, copy=copy, batch_size=batch_size)
        self.half_life = half_life

    def transform(self, X: Any) -> Floats:
        """The coordinates of the rows of `X` about the mean, with unit variance if `whiten`."""
        scores = self._project(X, self.mean_)
        if self.whiten:
            spread = np.sqrt(self.explained_variance_)
            scores /= np.where(spread > 0, spread, np.inf)
        return scores

    def _explained(self) -> Floats:
        return self._fitted.values**2

    def _divisor(self) -> float:
        """n - 1, or its like for weighted rows."""
        weight, weight2 = self._fitted.moments[at.WEIGHT :, 0].tolist()
        return weight - weight2 / weight or 1.0

    @cached_property
    def noise_variance_(self) -> float:
        """The mean variance of the directions left out, as `PCA` defines it."""
        scatter = self._fitted
        others = min(self.n_samples_seen_, scatter.width) - scatter.rank
        total = scatter.moments[at.SQUARES].sum()
        rest = max(total - self._explained().sum(), 1e-16 * total)
        return float(rest / others / self._divisor()) if others > 0 else 0.0


class StreamingTruncatedSVD(_Streaming):
    """A `TruncatedSVD` that learns from batches: latent semantic indexing of a stream of text.

    It is `StreamingPCA` without the centring, and has the same costs.

    >>> svd = StreamingTruncatedSVD(n_components=1).partial_fit([[3, 4]])
    >>> svd.transform([[6, 8]]).round(6)
    array([[10.]])
    """

    _centred = False

    def __init__(
        self,
        n_components: int = 2,
        *,
        batch_size: int | None = None,
        half_life: float | None = None,
    ) -> None:
        self.n_components, self.batch_size, self.half_life = n_components, batch_size, half_life

    def transform(self, X: Any) -> Floats:
        """The coordinates of the rows of `X`."""
        return self._project(X)

    def inverse_transform(self, X: Any) -> Floats:
        """The dense rows that have the coordinates `X`."""
        return check_array(X) @ self.components_

    def _explained(self) -> Floats:
        scatter = self._fitted
        moments = scatter.moments
        of_mean = moments[at.WEIGHT, 0] * (scatter.components @ moments[at.MEAN]) ** 2
        explained = np.maximum(scatter.values**2 - of_mean, 0)
        # Only the first can cancel badly, as it follows a large mean.
        explained[0] = min(explained[0], max(moments[at.SQUARES].sum() - explained[1:].sum(), 0))
        return explained

    def _divisor(self) -> float:
        return float(self._fitted.moments[at.WEIGHT, 0])
