"""Describe a value as JSON, with its arrays set apart."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jdimred.io.saved import names


class Writer:
    """``where`` is a value's path from the estimator, which names its array or its problem."""

    def __init__(self, code: Mapping[str, Any]):
        self.code = code
        self.arrays: dict[str, np.ndarray] = {}

    def _fields(self, fields: Mapping[str, Any], where: str) -> dict[str, Any]:
        return {name: self.encode(value, f"{where}.{name}") for name, value in fields.items()}

    def _items(self, items: Any, where: str) -> list[Any]:
        return [self.encode(item, f"{where}.{at}") for at, item in enumerate(items)]

    def _array(self, array: np.ndarray, where: str) -> dict[str, Any]:
        if array.dtype.kind in "OT":
            return {"objects": self._items(array.ravel().tolist(), where), "shape": array.shape}
        if array.dtype.kind == "V" and not array.dtype.names:
            # JAX's short floats have no name in the npy format, and float32 holds them exactly.
            array = array.astype(np.float32)
        self.arrays[where] = array
        return {"array": where}

    def _object(self, value: Any, where: str) -> dict[str, Any]:
        cls = type(value)
        if name := names.name_of(cls, names.RECORDS):
            own = getattr(cls, "_fields", None) or [at.name for at in dataclasses.fields(cls)]
            values = {field: getattr(value, field) for field in own}
            return {"record": name, "fields": self._fields(values, where)}
        if name := names.name_of(cls, names.ESTIMATORS):
            settings = value.get_params(deep=False)
            state = {key: own for key, own in value.__getstate__().items() if key not in settings}
            return {
                "estimator": name,
                "settings": self._fields(settings, where),
                "state": self._fields(state, where),
            }
        if name := names.name_of(cls, names.scikit_learn()):
            return {"scikit-learn": name, "state": self._fields(value.__getstate__() or {}, where)}
        if name := names.name_of(value, names.scikit_learn()):
            return {"class": name}
        if name := names.name_of(value, names.score_functions()):
            return {"score_function": name}
        if cls is names.tree_class():
            return {"tree": self._items(value.__reduce__()[1:], where)}
        raise TypeError(
            f"{where} is a {cls.__name__}, which cannot be stored as data. Pass it, or what holds "
            "it, as code={'name': ...} to both save and load; or use pickle."
        )

    def encode(self, value: Any, where: str) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), where)}
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if value is None or type(value) in (bool, int, str):
            return value
        for name, own in self.code.items():
            if own is value:
                return {"code": name}
        if hasattr(type(value), "__array__"):
            return self._array(np.asarray(value), where)
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if type(value) is list:
            return self._items(value, where)
        if type(value) is tuple:
            return {"tuple": self._items(value, where)}
        if type(value) is dict:
            return {
                "dict": [
                    self._items(item, f"{where}.{at}") for at, item in enumerate(value.items())
                ]
            }
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(), where)}
        return self._object(value, where)
