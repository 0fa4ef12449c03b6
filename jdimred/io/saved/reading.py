"""Rebuild a value from its description."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jdimred.io.saved import names


def _named(name: str, known: dict[str, Any], package: str) -> Any:
    if name not in known:
        raise ValueError(f"The file holds a {name!r}, which this version of {package} lacks.")
    return known[name]


class Reader:
    """The inverse of `Writer`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], code: Mapping[str, Any]):
        self.arrays, self.code = arrays, code

    def _fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in fields.items()}

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return [self.decode(item) for item in node]
            case {"tuple": list(items)}:
                return tuple(self.decode(items))
            case {"dict": list(items)}:
                return dict(self.decode(items))
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"dtype": str(name)}:
                return np.dtype(name)
            case {"array": str(name)}:
                array = self.arrays[name]
                return array.astype(array.dtype.newbyteorder("="), copy=False)
            case {"scalar": array}:
                return self.decode(array)[()]
            case {"objects": list(items), "shape": list(shape)}:
                return np.fromiter(self.decode(items), object, len(items)).reshape(shape)
            case {"random_state": state}:
                source = np.random.RandomState()
                source.set_state(self.decode(state))
                return source
            case {"code": str(name)} if name in self.code:
                return self.code[name]
            case {"code": str(name)}:
                raise ValueError(f"The model was saved without its {name!r}: pass it in code=.")
            case {"record": str(name), "fields": dict(fields)}:
                return _named(name, names.RECORDS, "jdimred")(**self._fields(fields))
            case {"estimator": str(name), "settings": dict(settings), "state": dict(state)}:
                estimator = _named(name, names.ESTIMATORS, "jdimred")(**self._fields(settings))
                estimator.__setstate__(self._fields(state))
                return estimator
            case {"scikit-learn": str(name), "state": dict(state)}:
                cls = _named(name, names.scikit_learn(), "scikit-learn")
                restored = cls.__new__(cls)
                getattr(restored, "__setstate__", vars(restored).update)(self._fields(state))
                return restored
            case {"class": str(name)}:
                return _named(name, names.scikit_learn(), "scikit-learn")
            case {"score_function": str(name)}:
                return _named(name, names.score_functions(), "scikit-learn")
            case {"tree": [shape, state]}:
                tree = names.tree_class()(*self.decode(shape))
                tree.__setstate__(self.decode(state))
                return tree
        raise TypeError(f"unknown entry {node!r:.80}")
