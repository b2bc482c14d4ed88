"""The values that a pickle's records stand for.

| In the pickle | Here |
| --- | --- |
| An array or a tensor | An array, which is a `LazyArray` if it is large |
| A deque, a set, an array of objects, a subclass of list | A list |
| A named tuple, whose fields' names no pickle has | A tuple |
| An object with attributes, a subclass of dict | `Attributes` |
| Large bytes | An `Extent` |
| Anything else, and a reference to what contains it | `Unread` |
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from expstore.convert.containers.inert import arrays, storages
from expstore.convert.containers.inert.unpickler import Allowance, Extent, Record, reporting_damage
from expstore.convert.containers.lazy import LazyArray
from expstore.schema.arrays import DType

_DEEPEST = 64
# A value takes about this much memory on its way into a column.
_VALUE_BYTES = 256
# Frame stacks in `obs` and `next_obs` refer to each frame this often.
_USUAL_REFERENCES = 8
_NUMBERS = (int, float, bool, type(None))
_STRING_DTYPE = "numpy.core._internal._convert_to_stringdtype_kwargs"
_SEQUENCES = re.compile(r"builtins\.(list|set|frozenset)|collections\.deque")


class Attributes(dict[Any, Any]):
    """What an object held, and the name of its class with its module."""

    class_name = ""


class Unread(str):
    """Stands for an object that has no data which we could read, and shows its class's name."""


def loaded(value: Any) -> Any:
    """The value in plain types, with all of it that was left in the file."""
    if isinstance(value, LazyArray):
        return value[:]
    if isinstance(value, Extent):
        return value.read(0, value.size)
    if isinstance(value, dict):
        return {key: loaded(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(loaded, value))
    return str(value) if isinstance(value, Unread) else value


def value_of(pickled: Any, size: int, allowance: Allowance) -> Any:
    """The value of what `unpickle` gave for a file of this size. Raises `ValueError`."""
    with reporting_damage():
        return _Conversion(size, allowance).value(pickled)


def _text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError(f"a {type(value).__name__} stands for a name")
    return value


class _Conversion:
    """Converts each object once, and counts the bytes that further references to it stand for."""

    def __init__(self, size: int, allowance: Allowance) -> None:
        self._allowance = allowance
        self._usual_bytes = _USUAL_REFERENCES * size
        # Each object that was converted has its value here, and the bytes that this stands for.
        self._known: dict[int, tuple[Any, int]] = {}
        # An object's id is its own only while it lives.
        self._alive: list[Any] = []
        self._bytes = 0
        self._repeated_bytes = 0
        self._depth = 0

    def value(self, pickled: Any) -> Any:
        self._bytes += _VALUE_BYTES
        kind = type(pickled)
        if kind in _NUMBERS or (kind in (str, bytes) and len(pickled) < _VALUE_BYTES):
            return pickled
        if known := self._known.get(id(pickled)):
            self._repeat(known[1])
            return known[0]
        if self._depth > _DEEPEST:
            return Unread("<nested too deep>")
        self._known[id(pickled)] = Unread("<itself>"), 0
        self._alive.append(pickled)
        before = self._bytes
        self._depth += 1
        value = self._converted(pickled)
        self._depth -= 1
        self._known[id(pickled)] = value, self._bytes - before
        return value

    def _repeat(self, size: int) -> None:
        self._bytes += size
        self._repeated_bytes += size
        self._allowance.limit.check(self._repeated_bytes - self._usual_bytes)

    def _converted(self, pickled: Any) -> Any:
        if type(pickled) is Record:
            return self._of_record(pickled)
        if type(pickled) is dict:
            return {self._key(key): self.value(member) for key, member in pickled.items()}
        if type(pickled) in (list, tuple):
            return type(pickled)(map(self.value, pickled))
        self._bytes += pickled.size if type(pickled) is Extent else len(pickled)
        return pickled

    def _key(self, pickled: Any) -> Any:
        key = self.value(pickled)
        return key if isinstance(key, str | int) else str(loaded(key))

    def _of_record(self, record: Record) -> Any:
        name = record.name
        given = record.arguments
        if given is None:
            return Unread(f"<{name}>")
        if convert := _BY_NAME.get(name):
            return convert(self, record, *given)
        if _SEQUENCES.fullmatch(name) or record.items is not None:
            first = self.value(given[0]) if given else []
            return [
                *(first if type(first) in (list, tuple) else []),
                *self.value(record.items or []),
            ]
        return self._object(record, given)

    def _object(self, record: Record, given: tuple[Any, ...]) -> Any:
        state = self.value(record.state)
        # The state of an object with slots is its dict, if any, and another of its slots.
        is_pair = type(state) is tuple and len(state) == 2 and isinstance(state[1], dict)
        parts = [*(state if is_pair else [state]), self.value(record.pairs)]
        if record.name.endswith(("dict", "Dict")):
            # Python 2 passed the pairs of an ordered dict as an argument.
            pairs = self.value(given[0]) if given else None
            parts.append({self._key(k): v for k, v in pairs} if type(pairs) is list else {})
        if dicts := [part for part in parts if isinstance(part, dict)]:
            attributes = Attributes(pair for part in dicts for pair in part.items())
            attributes.class_name = record.name
            return attributes
        if record.is_new and (given or type(state) is list):
            # A frozen dataclass with slots lists its values as its state.
            return self.value(given) if given else tuple(state)
        is_class = record.name.rpartition(".")[2][:1].isupper()
        if is_class and state is None and len(given) == 1 and type(given[0]) is int:
            # This is a member of an enum.
            return given[0]
        return Unread(f"<{record.name}>")

    def _reconstructed(self, record: Record, owner: Any, base: Any, content: Any) -> Any:
        """Before protocol 2, any object is pickled as a call of this one function."""
        named = Record(_text(owner.name), content if type(content) is tuple else ())
        named.is_new = True
        named.state = record.state
        named.items = content if type(content) is list else record.items
        named.pairs = content if type(content) is dict else record.pairs
        return self._of_record(named)

    def _tuple(self, record: Record, items: Any = ()) -> Any:
        return self.value(items)

    def _encoded(self, record: Record, text: Any = b"", encoding: Any = None) -> Any:
        """Before protocol 3, bytes are pickled as text."""
        data = self.value(text)
        if not isinstance(data, str | bytes | Extent):
            raise TypeError("bytes are made of neither text nor bytes")
        return data.encode("latin1") if isinstance(data, str) else data

    def _dtype(self, record: Any) -> DType | None:
        """The dtype, or None if it is none that a column could have."""
        if record.name == _STRING_DTYPE:
            # NumPy pickles an array of these as a list, as it does an array of objects.
            return np.dtype(object)
        code = _text(record.arguments[0])
        if record.name != "numpy.dtype" or code.startswith(("V", "M", "m", "c", "f16")):
            return None
        return arrays.plain_dtype(code).newbyteorder(record.state[1] if record.state else "=")

    def _array(self, record: Record, *_: Any) -> Any:
        return self._of_state(record, *record.state[-4:])

    def _jax_array(self, record: Record, make: Any, given: Any, state: Any, *_: Any) -> Any:
        return self._of_state(record, *state[-4:])

    def _of_state(self, record: Record, shape: Any, dtype: Any, is_fortran: Any, data: Any) -> Any:
        shape = arrays.counts(shape)
        real = self._dtype(dtype)
        if real is None or not real.hasobject:
            return self._dense(record, data, dtype, shape, "F" if is_fortran is True else "C")
        cells = self.value(data)
        if type(cells) is not list or len(cells) != math.prod(shape):
            raise TypeError("an array's objects do not match its shape")
        # Even an empty array becomes a list for each of its rows.
        self._repeat(0 if cells else _VALUE_BYTES * math.prod(filter(None, shape)))
        return np.fromiter(cells, object, len(cells)).reshape(shape).tolist()

    def _dense(
        self, record: Record, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
    ) -> Any:
        real = self._dtype(dtype)
        if real is None:
            return Unread(f"<array of {dtype.arguments[0]:.20}>")
        if real.hasobject:
            raise TypeError("an array of objects is made of bytes")
        shape = arrays.counts(shape)
        strides = arrays.dense_strides(shape, is_fortran=_text(order) == "F")
        if axes:
            shape, strides = (tuple(of[i] for i in arrays.counts(axes)) for of in (shape, strides))
        return arrays.view(self._encoded(record, data), real, shape, strides, 0, self._allowance)

    def _scalar(self, record: Record, dtype: Any, data: Any = b"") -> Any:
        if dtype.arguments[0] in ("U0", "S0"):
            return ""
        array = self._dense(record, data, dtype, (), "C")
        return array[()] if isinstance(array, np.ndarray) else array

    def _tensor(
        self, record: Record, storage: Any, offset: Any, shape: Any, strides: Any, *more: Any
    ) -> Any:
        if storage.name == "torch.storage._load_from_bytes":
            storage = self.value(storage)
        if type(storage.state) is not Extent:
            raise TypeError("a tensor has no storage")
        has_dtype = record.name.endswith("v3")
        dtype = arrays.torch_dtype(more[2].name) if has_dtype else storages.dtype_of(storage)
        shape = arrays.counts(shape)
        (offset,) = arrays.counts([offset])
        strides = arrays.counts(strides)
        tensor = arrays.view(storage.state, dtype, shape, strides, offset, self._allowance)
        # Any number of tensors may view one storage.
        self._repeat(tensor.nbytes)
        return tensor

    def _storage(self, record: Record, content: Any) -> Any:
        """In a plain pickle, a tensor's storage is a whole file of `torch.save`'s old form."""
        return storages.embedded(self._encoded(record, content), self._allowance)

    def _first(self, record: Record, tensor: Any, *_: Any) -> Any:
        return self.value(tensor)

    def _typed_tensor(self, record: Record, make: Any, owner: Any, given: Any, *_: Any) -> Any:
        return self.value(Record(_text(make.name), given))


_BY_NAME: dict[str, Callable[..., Any]] = {
    "builtins.tuple": _Conversion._tuple,
    "builtins.bytes": _Conversion._encoded,
    "builtins.bytearray": _Conversion._encoded,
    "_codecs.encode": _Conversion._encoded,
    "copyreg._reconstructor": _Conversion._reconstructed,
    "copy_reg._reconstructor": _Conversion._reconstructed,
    "numpy.core.multiarray._reconstruct": _Conversion._array,
    "numpy.core.multiarray.scalar": _Conversion._scalar,
    "numpy.core.numeric._frombuffer": _Conversion._dense,
    "jax._src.array._reconstruct_array": _Conversion._jax_array,
    "torch.storage._load_from_bytes": _Conversion._storage,
    "torch._utils._rebuild_tensor": _Conversion._tensor,
    "torch._utils._rebuild_tensor_v2": _Conversion._tensor,
    "torch._utils._rebuild_tensor_v3": _Conversion._tensor,
    "torch._utils._rebuild_parameter": _Conversion._first,
    "torch._utils._rebuild_parameter_with_state": _Conversion._first,
    "torch._tensor._rebuild_from_type_v2": _Conversion._typed_tensor,
}
