"""Values as JSON with their arrays set apart, and back.

A class is stored under a name from a fixed list. Names are forever; classes may move.
"""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

import jdimred
from jdimred._numerics.models import MODELS
from jdimred._runtime.executor import Group
from jdimred.core._embedding.field import Field
from jdimred.estimators._base import ESTIMATORS, Schema
from jdimred.estimators._streams import Stream
from jdimred.estimators.batched.fitting import Apart, Chain
from jdimred.estimators.batched.index import Index
from jdimred.estimators.batched.stack import Stack
from jdimred.experiments._limits import ControlLimits
from jdimred.io.preparation import Levels, Numbers, Preparation, Ranks

_RECORDS = (
    Apart,
    Chain,
    Index,
    Stack,
    ControlLimits,
    Field,
    Group,
    Levels,
    Numbers,
    Preparation,
    Ranks,
    Schema,
    Stream,
)


def estimators() -> dict[str, Any]:
    """Each registers itself when it is imported."""
    public = {name: getattr(jdimred, name) for name in vars(jdimred)["__all__"]}
    return ESTIMATORS | {"Batched": public["Batched"]}


def records() -> dict[str, Any]:
    """Dataclasses and named tuples."""
    return MODELS | {cls.__name__: cls for cls in _RECORDS}


@cache
def scikit_learn() -> dict[str, Any]:
    """scikit-learn's public estimators and splitters, which a selector may hold."""
    from sklearn import model_selection
    from sklearn.utils import all_estimators

    public = {name: vars(model_selection).get(name) for name in model_selection.__all__}
    splitters = {name: own for name, own in public.items() if hasattr(own, "get_n_splits")}
    return dict(all_estimators()) | splitters


@cache
def score_functions() -> dict[str, Any]:
    from sklearn import feature_selection

    public = {name: getattr(feature_selection, name) for name in feature_selection.__all__}
    return {name: own for name, own in public.items() if inspect.isfunction(own)}


def name_of(item: Any, known: dict[str, Any]) -> str | None:
    return next((name for name, own in known.items() if own is item), None)


def private_state(cls: Any) -> dict[str, str]:
    """The private attributes of an estimator that are saved, by their saved names."""
    return cls._saved | {"output": "_sklearn_output_config", "requests": "_metadata_request"}


@cache
def tree_class() -> Any:
    """That of a fitted decision tree's ``tree_``. scikit-learn has no public name for it."""
    from sklearn.tree import DecisionTreeRegressor

    return type(DecisionTreeRegressor().fit([[0.0]], [0.0]).tree_)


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
        if name := name_of(cls, records()):
            own = getattr(cls, "_fields", None) or [at.name for at in dataclasses.fields(cls)]
            values = {field: getattr(value, field) for field in own}
            return {"record": name, "fields": self._fields(values, where)}
        if name := name_of(cls, estimators()):
            settings = value.get_params(deep=False)
            held = value.__getstate__()
            public = {key: held[key] for key in held if key not in settings and key[0] != "_"}
            private = {key: held[at] for key, at in private_state(cls).items() if at in held}
            return {
                "estimator": name,
                "settings": self._fields(settings, where),
                "attributes": self._fields(public, where),
                "state": self._fields(private, f"{where}.state"),
            }
        if name := name_of(cls, scikit_learn()):
            return {"scikit-learn": name, "state": self._fields(value.__getstate__() or {}, where)}
        if name := name_of(value, scikit_learn()):
            return {"class": name}
        if name := name_of(value, score_functions()):
            return {"score_function": name}
        if cls is tree_class():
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
            return {"dict": self._items(map(list, value.items()), where)}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(), where)}
        return self._object(value, where)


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
                return _named(name, records(), "jdimred")(**self._fields(fields))
            case {"estimator": str(name), "settings": dict(settings), "state": dict(state)}:
                estimator = _named(name, estimators(), "jdimred")(**self._fields(settings))
                places = private_state(type(estimator))
                private = {places[key]: own for key, own in self._fields(state).items()}
                estimator.__setstate__(self._fields(node["attributes"]) | private)
                return estimator
            case {"scikit-learn": str(name), "state": dict(state)}:
                cls = _named(name, scikit_learn(), "scikit-learn")
                restored = cls.__new__(cls)
                getattr(restored, "__setstate__", vars(restored).update)(self._fields(state))
                return restored
            case {"class": str(name)}:
                return _named(name, scikit_learn(), "scikit-learn")
            case {"score_function": str(name)}:
                return _named(name, score_functions(), "scikit-learn")
            case {"tree": [shape, state]}:
                tree = tree_class()(*self.decode(shape))
                tree.__setstate__(self.decode(state))
                return tree
        raise TypeError(f"unknown entry {node!r:.80}")
