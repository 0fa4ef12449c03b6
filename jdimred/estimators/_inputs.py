"""Tables, labels, weights and settings as users give them, checked without reading the cells."""

import numbers
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.utils import check_array, check_random_state, column_or_1d

from jdimred._tables import blocks
from jdimred._tables.placement import FLOAT64, AnyArray, precision, result_dtype, to_numpy

_DLPACK_HOST_MEMORY = (1, 3)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_FEW_CLASSES = 20
_MIN_MATRIX_ORDER = 3
# Published matrices are rounded.
_TOLERANCE = 1e-3
_CORNER = 16
_LARGEST_COUNTED_LABEL = 1 << 16
_MAX_CELLS_MADE_DENSE = 1 << 18
_NOT_A_TABLE = "Expected a non-empty 2D array of real numbers, got {0.dtype} of shape {0.shape}."


def _of_tensor(tensor: Any) -> Any:
    """Another framework's tensor in its own dtype and place, without a copy if JAX can read it."""
    tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
    on_host = tensor.__dlpack_device__()[0] in _DLPACK_HOST_MEMORY
    if on_host:
        # NumPy reads any strides, but not bfloat16.
        with suppress(BufferError, RuntimeError):
            return np.from_dlpack(tensor)
    with precision(FLOAT64):
        try:
            array = jnp.from_dlpack(tensor)
        except jax.errors.JaxRuntimeError:
            # JAX cannot read a slice with holes between its rows.
            compact = tensor.contiguous() if hasattr(tensor, "contiguous") else tensor.copy()
            array = jnp.from_dlpack(compact)
    return np.asarray(array) if on_host else array


def as_array(value: Any) -> Any:
    """A NumPy or JAX array for another framework's tensor or a masked array; else ``value``."""
    native = isinstance(value, np.ndarray | jax.Array) or hasattr(value, "__arrow_c_array__")
    if not native and hasattr(value, "__dlpack_device__"):
        return _of_tensor(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    return value


def array_like(value: Any) -> Any:
    """`as_array`. It refuses an object that NumPy would take apart cell by cell, very slowly."""
    value = as_array(value)
    converts = any(hasattr(value, name) for name in _ARRAY_PROTOCOLS)
    if hasattr(value, "__getitem__") and not (converts or isinstance(value, Sequence)):
        hint = " For an AnnData, pass its .X." if hasattr(value, "X") else ""
        raise TypeError(
            f"A {type(value).__name__} is not a table. Pass an array, a data frame, a sparse "
            f"matrix or a list of rows.{hint}"
        )
    return value


def _text_columns(frame: Any) -> list[str]:
    def is_numeric(column: Any) -> bool:
        try:
            column.astype(float)
        except (TypeError, ValueError):
            return False
        return column.dtype.kind not in "Mm"

    doubtful = [at for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "fiubc"]
    return [str(frame.columns[at]) for at in doubtful if not is_numeric(frame.iloc[:, at])]


def _has_one_real_dtype(frame: Any) -> bool:
    dtypes = set(frame.dtypes.tolist())
    return len(dtypes) == 1 and all(isinstance(d, np.dtype) and d.kind == "f" for d in dtypes)


def is_plain_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 2 and _has_one_real_dtype(value)


def is_sparse(value: Any) -> bool:
    """Whether this is a sparse matrix of SciPy or JAX, or a data frame of sparse columns."""
    if hasattr(value, "iloc") and value.ndim == 2 and value.size:
        return all(getattr(dtype, "fill_value", None) == 0 for dtype in value.dtypes)
    return sparse.issparse(value) or hasattr(value, "nse")


def _from_jax(value: Any) -> Any:
    if value.ndim != 2 or value.n_batch or value.n_dense:
        raise ValueError("A JAX sparse matrix must have 2 sparse axes and no others.")
    with precision(value.dtype):
        entries = value.to_bcoo() if hasattr(value, "to_bcoo") else value
    data = np.asarray(entries.data, result_dtype(entries.data))
    indices = np.asarray(entries.indices)
    # Padding has indices past the end.
    real = (indices < value.shape).all(axis=1)
    return sparse.coo_array((data[real], tuple(indices[real].T)), value.shape)


def sparse_table(value: Any) -> Any:
    """A CSR array of floats with no duplicate entries."""
    value = value.sparse.to_coo() if hasattr(value, "iloc") else value
    x = value if sparse.issparse(value) else _from_jax(value)
    if x.ndim != 2 or 0 in x.shape or not is_real(x):
        raise ValueError(_NOT_A_TABLE.format(x))
    x = sparse.csr_array(x, dtype=result_dtype(x))
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def table(value: Any, may_be_sparse: bool = False) -> AnyArray:
    """A non-empty 2-D array of numbers. Device arrays stay where they are.

    A sparse one stays so, unless it is smaller than a tile.
    """
    if is_plain_frame(value):
        value = value.to_numpy()
    if type(value) is np.ndarray and value.ndim == 2 and value.size and is_real(value):
        return value
    if is_sparse(value):
        if not may_be_sparse:
            raise TypeError(
                "Sparse data is not supported here. Make it dense with .toarray(), or reduce it "
                "first with TruncatedSVD."
            )
        x = sparse_table(value)
        return x if x.shape[0] * x.shape[1] > _MAX_CELLS_MADE_DENSE else x.toarray()
    value = array_like(value)
    if isinstance(value, jax.Array):
        if value.ndim != 2 or 0 in value.shape or value.dtype.kind == "c":
            raise ValueError(_NOT_A_TABLE.format(value))
        return value
    if isinstance(value, np.ndarray) and value.ndim == 2 and value.size and is_real(value):
        return np.asarray(value)
    if hasattr(value, "iloc") and value.ndim == 2 and (text := _text_columns(value)):
        raise ValueError(
            f"Columns {text} do not hold numbers. Drop them, or encode them, "
            "for example with pandas.get_dummies."
        )
    if hasattr(value, "iloc") and value.ndim == 2 and value.size and hasattr(value, "sparse"):
        # What these columns leave out is not zero.
        value = value.sparse.to_dense()
    dtypes = [np.float64, np.float32, np.float16]
    return check_array(value, dtype=dtypes, ensure_all_finite=False, input_name="X")


def is_real(array: AnyArray) -> bool:
    return array.dtype.kind in "fiub" or array.dtype == jnp.bfloat16


def weights(value: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Weights of this shape. A number stands for all rows."""
    if value is None:
        return None
    array = to_numpy(as_array(value)).astype(np.float64, copy=False)
    if array.shape not in ((), shape):
        raise ValueError(f"sample_weight must have shape {shape}, got {array.shape}.")
    return np.broadcast_to(array, shape)


def labels(value: Any, n_rows: int) -> np.ndarray:
    """One label a row, on the host."""
    if value is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    array = to_numpy(as_array(value))
    if array.ndim != 1:
        array = column_or_1d(array, warn=True)
    if len(array) != n_rows:
        sizes = f"X has {n_rows} rows, y has {len(array)}"
        raise ValueError(f"Found inconsistent numbers of samples: {sizes}.")
    return array


def _is_missing(label: Any) -> bool:
    # NaN is unequal to itself, and pandas' NA compares as NA.
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def check_labels(array: np.ndarray, row_weights: Any, continuous: bool = False) -> None:
    """Refuse labels of present rows that are missing or, unless ``continuous``, measurements."""
    if array.dtype.kind not in "fO":
        return
    present = np.ones(array.shape, bool) if row_weights is None else row_weights != 0
    if array.dtype.kind == "O":
        absent = [label for label in set(array.flat) if _is_missing(label)]
        missing = np.vectorize(_is_missing)(array) if absent else ~np.ones_like(present)
    else:
        missing = ~np.isfinite(array)
    if (missing & present).any():
        row = np.argwhere(missing & present)[0, -1]
        raise ValueError(f"Input y contains NaN or a missing label, first in row {row}.")
    if not continuous and array.dtype.kind == "f" and (array[present] % 1).any():
        raise ValueError("Unknown label type: y is continuous, but it must hold class labels.")


def is_categorical(labels: Any) -> bool:
    """Whether the dtype of these labels, or of each dataset's, says that they are classes."""
    if isinstance(labels, np.ndarray):
        return False
    if isinstance(labels, list | tuple):
        return bool(labels) and hasattr(labels[0], "dtype") and all(map(is_categorical, labels))
    if hasattr(labels, "iloc") and labels.ndim == 2:
        return all(dtype.name == "category" for dtype in labels.dtypes)
    return getattr(getattr(labels, "dtype", None), "name", None) == "category"


def is_text(present: np.ndarray) -> bool:
    values = () if present.dtype.kind in "fiub" else set(present.flat)
    return not all(isinstance(value, numbers.Number) for value in values)


def are_classes(present: np.ndarray) -> bool:
    """Whether labels are text, a few whole numbers, or repeated codes that count from 0 or 1.

    In doubt they are: counts read as classes still rank columns, but codes read as numbers do not.
    """
    if is_text(present):
        return True
    values = np.unique(present.astype(np.float64))
    if (values % 1).any():
        return False
    few = len(values) <= max(_FEW_CLASSES, 2 * np.sqrt(present.size))
    # A fold or a filter may have dropped a rare class.
    return few or (values[0] >= -1 and 0.95 * values[-1] <= len(values) <= present.size / 2)


def encode(array: np.ndarray, row_weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes of the present rows, and each row's code (0 if it is absent)."""
    if row_weights is not None and not row_weights.all():
        codes = np.zeros(array.shape, np.int32)
        classes, codes[row_weights != 0] = encode(array[row_weights != 0], None)
        return classes, codes
    integral = array.dtype.kind == "i" and array.size
    if integral and array.min() >= 0 and array.max() < _LARGEST_COUNTED_LABEL:
        # Counting is several times faster than sorting, which shows in a large batch.
        seen = np.bincount(array.reshape(-1)) > 0
        code_of = np.cumsum(seen, dtype=np.int32) - 1
        codes = array.astype(np.int32) if seen.all() else code_of.take(array)
        return np.flatnonzero(seen).astype(array.dtype), codes
    try:
        classes, inverse = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise ValueError("y mixes labels of different types, such as text and numbers.") from error
    return classes, inverse.reshape(array.shape).astype(np.int32)


def numbers_of(value: Any, n_rows: int, row_weights: np.ndarray | None) -> np.ndarray:
    """A target that is a table (n, t) of numbers. A vector is its one column."""
    y = as_array(value)
    y = y if hasattr(y, "ndim") else np.asarray(y)
    y = to_numpy(table(to_numpy(y)[:, None] if y.ndim == 1 else y))
    y = y.astype(result_dtype(y), copy=False)
    labels(y[:, 0], n_rows)
    y = y if row_weights is None else np.where(row_weights[:, None] != 0, y, 0)
    if not blocks.all_finite(y):
        row = np.isfinite(y).all(axis=1).argmin()
        raise ValueError(f"Input y contains NaN or infinity, first in row {row}.")
    return y


def target_vector(kind: str, value: Any, n_rows: int, row_weights: np.ndarray | None) -> np.ndarray:
    """One table's checked target, not yet coded. ``kind`` is as in `Method`."""
    if kind == "numbers" and value is not None:
        return numbers_of(value, n_rows, row_weights)
    y = labels(value, n_rows)
    check_labels(y, row_weights, continuous=kind != "classes")
    return y


def real(name: str, value: Any, low: float, high: float = np.inf) -> float:
    """A finite setting in ``[low, high]``, as a float so that it is traced."""
    number = np.asarray(value) if isinstance(value, numbers.Real | jax.Array | np.ndarray) else None
    if number is None or number.ndim or not (low <= number <= high and np.isfinite(number)):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], got {value!r}.")
    return float(number)


def shrinkage(value: Any, *others: str) -> dict[str, Any]:
    """The core's settings for None, "auto", one of the ``others``, or a number in [0, 1]."""
    if not isinstance(value, str | None):
        return {"shrinkage": real("shrinkage", value, 0, 1)}
    choice("shrinkage, if not a number,", value, (None, "auto", *others))
    return {"always_shrink": value == "auto"} | ({"by_folds": True} if value == "cv" else {})


def count(name: str, value: Any) -> int | None:
    """A positive integer setting, or None."""
    if value is None:
        return None
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return int(value)


def require_components(count: int | None, n_rows: int, n_features: int) -> None:
    if count is not None and count > min(n_rows, n_features):
        raise ValueError(
            f"n_components={count} is more than min(n_samples, n_features), with "
            f"n_samples={n_rows} and n_features={n_features}."
        )


def key(random_state: Any) -> np.ndarray:
    """A JAX key from scikit-learn's kind of seed. None is a fixed seed."""
    source = check_random_state(0 if random_state is None else random_state)
    return source.randint(1 << 32, size=2, dtype=np.uint32)


def choice(name: str, value: Any, options: Any) -> Any:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {list(options)}, got {value!r}.")
    return value


def column_names(value: Any) -> np.ndarray | None:
    """A data frame's column names, if they are text."""
    # An Arrow table's ``columns`` are its data, which must not be converted.
    if not isinstance(next(iter(getattr(value, "columns", ())), None), str):
        return None
    names = np.array(value.columns, object)
    return names if all(isinstance(name, str) for name in names) else None


def _as_correlations(x: Any) -> np.ndarray | None:
    """The matrix scaled to a unit diagonal, if it is symmetric or one triangle, and within 1."""
    x = to_numpy(x).astype(np.float64)
    if not np.all((np.diagonal(x) > 0) & (np.diagonal(x) < np.inf)):
        return None
    scale = np.sqrt(np.diagonal(x))
    scaled = np.nan_to_num(x / scale / scale[:, None], posinf=2, neginf=2)
    lower, upper = np.tril(scaled, -1), np.triu(scaled, 1).T
    mirrored = not lower.any() or not upper.any() or np.abs(lower - upper).max() <= _TOLERANCE
    return scaled if mirrored and np.abs(scaled).max() <= 1 + _TOLERANCE else None


def is_covariance(x: Any) -> bool:
    """Whether ``x`` has that form, whole or as one triangle. A diagonal table does not count."""
    if sparse.issparse(x) or x.shape[0] != x.shape[1] or x.shape[0] < _MIN_MATRIX_ORDER:
        return False
    # Nearly every square table of observations is cleared by its corner.
    corner = _as_correlations(x[:_CORNER, :_CORNER])
    scaled = None if corner is None or (corner == 1).all() else _as_correlations(x)
    return scaled is not None and bool(np.count_nonzero(scaled) > len(scaled))


def is_correlation(x: Any) -> bool:
    """`is_covariance`, with ones on the diagonal and not only ones and zeros elsewhere."""
    if not is_covariance(x):
        return False
    x = to_numpy(x)
    return bool(np.allclose(np.diagonal(x), 1, atol=_TOLERANCE) and np.nan_to_num(x % 1).any())
