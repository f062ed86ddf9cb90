"""Converts the values in items to the arrays of a batch, without any silent cast."""

import copy
import operator
import zlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfpipe.core.blocks import Block
from tfpipe.core.source import NESTING, Field, has_shape
from tfpipe.errors import DataError
from tfpipe.memory import writable_empty

_SCALARS = (int, float, bool)
_DTYPE = operator.attrgetter("dtype")

_KeyPath = tuple[str, ...]
_ArrayForm = tuple[tuple[int, ...], str]  # an array's shape, and its type: "" for plain numbers
NUMBERS = (int, float, np.number, np.bool_)
_UNCHANGING = {int, float, bool, str, bytes, *np.sctypeDict.values()} - {np.void}


@dataclass(frozen=True)
class ItemField(Field):
    """A field's shape and type, and whether the user chose them."""

    given: bool = False  # in `spec`, which allows casts that lose nothing

    def for_rows(self, count: int) -> "ItemField":
        """The field of a batch with that many rows."""
        return ItemField((count, *self.shape), self.dtype, self.given)

    def of_any_size(self) -> "ItemField":
        return replace(self, shape=(None,) * len(self.shape))


def as_array(value: Any) -> np.ndarray:
    """`value` as an array. It raises TypeError or ValueError if no tensor can hold it."""
    if type(value) is not np.ndarray:
        if hasattr(value, "detach"):  # a PyTorch tensor
            return _of_tensor(value)
        elif isinstance(value, str | bytes):
            return np.array(value.encode() if isinstance(value, str) else value, object)
        value = _of_list(value) if is_sequence(value) else np.asarray(value)
    if value.dtype.kind in "biufc" or value.dtype.name == "bfloat16":
        if value.dtype.isnative:
            return value
        return value.astype(value.dtype.newbyteorder("="))
    texts = value.ravel().tolist()
    for text in texts:
        if not isinstance(text, str | bytes):
            raise TypeError(f"a {type(text).__name__} is no number, text or array")
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    return np.array(encoded, object).reshape(value.shape)


def _of_tensor(tensor: Any) -> np.ndarray:
    try:
        if str(tensor.dtype) != "torch.bfloat16":
            return tensor.numpy(force=True)
        import ml_dtypes  # which TensorFlow needs too

        return tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    except RuntimeError as error:
        raise TypeError(str(error).rstrip(".")) from error


def _of_list(values: Sequence[Any]) -> np.ndarray:
    kinds = set(map(type, values))
    if not all(issubclass(kind, NUMBERS) for kind in kinds):
        # NumPy would cut off a text's last zero bytes, and can't take every tensor.
        return np.stack([as_array(value) for value in values])
    array = np.asarray(values)
    if int in kinds and array.dtype.kind == "f":
        for given, stored in zip(values, array.tolist(), strict=True):
            if type(given) is int and given != stored:
                raise ValueError(f"{given} would be rounded in one array with the others")
    return array


def fields_of(item: Any, title: str) -> dict[str, ItemField]:
    arrays = {name: checked_array(value, name, title) for name, value in leaves(item)}
    return {name: ItemField(array.shape, array.dtype) for name, array in arrays.items()}


def checked_array(value: Any, name: str, title: str) -> np.ndarray:
    """Like `as_array`, but it raises a `DataError` that names the item (`title`) and the field."""
    try:
        return as_array(value)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{title}, field {name!r}: {error}. Convert it, or use collate=."
        ) from error


def checksums(item: Any) -> list[object]:
    """A checksum of each of an item's values, to tell whether two items are equal."""

    def checksum(name: str, value: Any) -> int:
        try:
            array = checked_array(value, name, "Item 0")
        except DataError:  # no array can hold it, but `collate` may handle it
            array = np.array([str(value)], object)
        return crc(array)

    return [checksum(*leaf) for leaf in leaves(item)]


def crc(array: np.ndarray | list[np.ndarray]) -> int:
    if isinstance(array, list):
        return crc(np.concatenate(array, axis=None))
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())


def fit_to_field(value: Any, field: ItemField, name: str, title: str) -> np.ndarray:
    """`value` as an array of `field`. It raises `DataError` if the shape or type doesn't fit."""
    array = checked_array(value, name, title)
    if has_shape(field, array.shape):
        if array.dtype == field.dtype or not array.size:
            return array.astype(field.dtype, copy=False)
        if field.given and object not in (array.dtype, field.dtype):
            with np.errstate(all="ignore"):
                cast = array.astype(field.dtype)
            rounded = array.dtype.kind == cast.dtype.kind == "f"
            if (np.isinf(cast) == np.isinf(array) if rounded else cast == array).all():
                return cast
    raise DataError(
        f"{title}, field {name!r} is {Field(array.shape, array.dtype)}, but {field} is expected. "
        "Make the items alike, or give spec= or collate=, or resize them with transform()."
    )


def checked_batch(
    batch: Any, fields: Mapping[str, ItemField], rows: int, title: str, unstacked: bool = False
) -> Block:
    """A batch that users' code has made. It is copied, since that may fill the arrays again.

    With `unstacked`, a list of pictures stays a list.
    """
    listed = {}
    if isinstance(batch, Mapping):
        listed = {k: batch[k] for k in fields if _is_picture_list(batch.get(k), fields[k], rows)}
    values = dict(leaves({k: v for k, v in batch.items() if k not in listed} if listed else batch))
    if values.keys() | listed.keys() != fields.keys():
        raise DataError(f"{title} has the fields {[*values, *listed]}, not {list(fields)}.")
    block: Block = {}
    for name, field in fields.items():
        if name in values:
            block[name] = fit_to_field(values[name], field.for_rows(rows), name, title).copy()
        elif unstacked:
            block[name] = _pictures(listed[name], field, name, title)
        else:
            block[name] = np.stack([fit_to_field(v, field, name, title) for v in listed[name]])
    return block


def _is_picture_list(values: Any, field: ItemField, rows: int) -> bool:
    is_fixed_picture = len(field.shape) > 1 and None not in field.shape
    return is_fixed_picture and isinstance(values, list) and len(values) == rows


def _pictures(values: list[Any], field: ItemField, name: str, title: str) -> list[Any]:
    """A picture that lies on disk, such as a memory map or an HDF5 dataset, stays unread."""
    pictures = []
    for value in values:
        is_lazy = type(value) is not np.ndarray and getattr(value, "dtype", None) == field.dtype
        if not (is_lazy and len(value.shape) == len(field.shape)):
            value = fit_to_field(value, field.of_any_size(), name, title).copy()
        pictures.append(value)
    return pictures


def _by_field(
    items: Sequence[Any], names: Sequence[str], index: Sequence[int]
) -> list[Sequence[Any]]:
    """For each of `names`, the items' values of that field. `index` numbers the items in errors."""
    # The two usual cases need no call for each item.
    types = set(map(type, items))
    if types == {tuple} and list(names) == ["x", "y"] and set(map(len, items)) == {2}:
        return list(zip(*items, strict=True))
    if types == {dict} and set(map(len, items)) == {len(names)}:
        with suppress(KeyError):
            return [list(map(operator.itemgetter(name), items)) for name in names]
    rows = []
    for number, item in zip(index, items, strict=True):
        fields = dict(leaves(item))
        if fields.keys() != set(names):
            raise DataError(f"Item {number} has the fields {list(fields)}, not {list(names)}.")
        rows.append([fields[name] for name in names])
    return list(zip(*rows, strict=True))


def stack(
    items: Sequence[Any], fields: dict[str, ItemField], index: Sequence[int], unstacked: bool
) -> Block:
    """With `unstacked`, a field whose arrays have other sizes than expected is a list of them."""
    columns = _by_field(items, list(fields), index)
    return {
        name: _stack_field(values, field, name, index, unstacked)
        for (name, field), values in zip(fields.items(), columns, strict=True)
    }


def _stack_field(
    values: Sequence[Any], field: ItemField, name: str, index: Sequence[int], unstacked: bool
) -> Any:
    array = _stacked_if_alike(values, field)
    if array is not None:
        return array
    wanted = field.of_any_size() if unstacked else field
    pairs = zip(values, index, strict=True)
    arrays = [fit_to_field(value, wanted, name, f"Item {n}") for value, n in pairs]
    if any(array.shape != field.shape for array in arrays):
        return arrays
    return np.stack(arrays)


def _stacked_if_alike(values: Sequence[Any], field: ItemField) -> np.ndarray | None:
    """A fast path for values that already have the right shape and type. Otherwise None."""
    first, *others = set(map(type, values))
    if others or field.dtype == object:
        return None
    if hasattr(first, "detach"):
        try:
            values = list(map(_of_tensor, values))
        except TypeError:
            return None
    elif first is not np.ndarray and first not in _SCALARS and not issubclass(first, np.number):
        return None
    if first not in _SCALARS and set(map(_DTYPE, values)) != {field.dtype}:
        return None
    try:
        array = np.array(values)
    except ValueError:  # the shapes differ
        return None
    if (array.shape[1:], array.dtype) == (field.shape, field.dtype):
        return array
    return None


def stack_at_once(
    source: Any, index: Sequence[int], fields: dict[str, ItemField], current: Any
) -> dict[str, np.ndarray] | None:
    """Copies each item into the block as it arrives, before the dataset can refill its arrays.

    This saves the second copy that `copy_item` and `stack` make. It takes an array, or a flat tuple
    or dict, whose arrays fit their fields exactly. For any other item, or an error, it gives None.

    Args:
        current: Its first entry gets the number of the item that is being fetched.
    """
    arrays = {}
    lists: dict[str, list[Any]] = {}  # of single numbers and texts
    # A slot is a field's key in an item, what keeps its value, and an array's shape and type.
    by_name: list[tuple[Any, ...]] = []
    for name, field in fields.items():
        shape: Any = field.shape
        if shape and all(shape) and field.dtype != object:
            arrays[name], file = writable_empty((len(index), *shape), field.dtype)
            by_name.append((name, file.write, shape, field.dtype))
        else:
            by_name.append((name, lists.setdefault(name, []).append, None, None))
    slots_of: dict[type, list[tuple[Any, ...]]] = {dict: by_name}
    if list(fields) == [name for name, _ in leaves((0,) * len(fields))]:
        slots_of[tuple] = [(place, *slot[1:]) for place, slot in enumerate(by_name)]
    if list(fields) == ["x"]:  # `item[...]` is the whole of an item that is one array
        slots_of[np.ndarray] = [(..., *by_name[0][1:])]

    ndarray = np.ndarray
    try:
        for number in index:
            current[0] = number
            item = source[number]
            if len(item) != len(fields) and type(item) is not ndarray:
                return None
            for key, keep, shape, dtype in slots_of[type(item)]:
                value = item[key]
                if shape is None:
                    keep(value if type(value) in _UNCHANGING else copy_item(value))
                    continue
                if type(value) is not ndarray:
                    value = _of_tensor(value)
                if value.shape != shape or value.dtype != dtype:
                    return None
                keep(value)
    except Exception:  # the usual way waits for a passing fault, and explains any other
        return None
    for name, values in lists.items():
        arrays[name] = _stack_field(values, fields[name], name, index, unstacked=False)
    return {name: arrays[name] for name in fields}


def pad(items: Sequence[Any], value: float = 0) -> dict[str, np.ndarray]:
    """Makes a batch of items whose shapes differ. Pass it as `collate`.

    Every axis of each field is padded with `value` to the largest size in the batch. Text is padded
    with empty strings. For another value than 0, pass `functools.partial(pad, value=-1)`.

    It returns a dict of arrays. Each field `NAME` that has an axis gains the field `NAME_mask`,
    which is true along that first axis where there is data. If the items have a field of that name
    themselves, theirs is kept instead. It raises `DataError` if the items differ in their fields,
    types or numbers of axes.
    """
    names = [name for name, _ in leaves(items[0])]
    batch = {}
    for name, values in zip(names, _by_field(items, names, range(len(items))), strict=True):
        like = max(map(as_array, values), key=np.size)  # an empty list has no type of its own
        field = ItemField((None,) * like.ndim, like.dtype)
        arrays = [fit_to_field(v, field, name, f"Row {row}") for row, v in enumerate(values)]
        if not like.ndim:
            batch[name] = np.stack(arrays)
            continue
        shapes = np.array([array.shape for array in arrays])
        fill = b"" if like.dtype == object else value
        batch[name] = np.full((len(arrays), *np.maximum(shapes.max(axis=0), 1)), fill, like.dtype)
        for row, array in zip(batch[name], arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        if f"{name}_mask" not in names:  # the items' own field may be a segmentation mask
            batch[f"{name}_mask"] = np.arange(batch[name].shape[1]) < shapes[:, :1]
    return batch


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_samples(item: Any) -> bool:
    """Whether it is a list of dicts, as MONAI's transforms give for several crops of one scan."""
    return isinstance(item, list) and bool(item) and all(isinstance(s, Mapping) for s in item)


def _form(value: Any) -> _ArrayForm | None:
    """The form of the array that would hold `value`.

    None if no single array can: its parts differ in shape or type, or mix text and numbers.
    """
    if isinstance(value, Mapping):
        return None
    if not is_sequence(value):
        if not hasattr(value, "shape"):
            value = np.asarray(value)
        dtype = getattr(value, "dtype", None)
        if getattr(dtype, "kind", "") in ("S", "U", "O"):
            return tuple(value.shape), "text"
        return tuple(value.shape), str(dtype).removeprefix("torch.") if len(value.shape) else ""
    if all(issubclass(kind, NUMBERS) for kind in set(map(type, value))):
        return (len(value),), ""
    first, *others = set(map(_form, value))
    if others or first is None:
        return None
    return ((len(value), *first[0]), first[1])


def _is_array(value: Any) -> bool:
    """Whether it is an array or a tensor with an axis, or a picture."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return hasattr(value, "__array_interface__")


def _children(value: Any, top: bool, lists: bool) -> Mapping[str, Any] | None:
    """The named parts of a dict, a tuple or a list that is no array; None for a single value."""
    if isinstance(value, Mapping):
        named = {str(name): part for name, part in value.items()}
        if len(named) < len(value.keys()):
            raise DataError(f"The keys {list(value)} must differ as text too. Rename one.")
        return named
    if hasattr(value, "_asdict"):
        return value._asdict()
    is_record = isinstance(value, tuple) and (top or not all(map(np.isscalar, value)))
    if top and lists and isinstance(value, list):
        is_record = any(map(_is_array, value))  # as in [image, mask]
    if is_record or (lists and is_sequence(value) and _form(value) is None):
        first = ("x", "y") if top else ("0", "1")
        return dict(zip((*first, *map(str, range(2, len(value)))), value, strict=False))
    return {"x": value} if top else None


def leaves(item: Any, path: _KeyPath = (), lists: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields the field name and the value of each leaf in `item`.

    Args:
        lists: False if a list is always one value, as a table's column is.
    """
    if path and type(item) is np.ndarray:
        parts = None
    else:
        parts = _children(item, not path, lists)
    if parts is None:
        yield NESTING.join(path), item
    for name, part in (parts or {}).items():
        yield from leaves(part, (*path, name), lists)


def copy_item(value: Any) -> Any:
    """The item as it is now. A dataset may fill the same arrays or dict again for the next one."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is tuple or kind is list:
        return kind([part if type(part) in _UNCHANGING else copy_item(part) for part in value])
    if kind is dict:
        return {
            k: part if type(part) in _UNCHANGING else copy_item(part) for k, part in value.items()
        }
    if hasattr(value, "detach"):  # a PyTorch tensor
        return value.clone()
    if hasattr(value, "_make"):
        return value._make(map(copy_item, value))
    if isinstance(value, np.ndarray | np.void | bytearray) or hasattr(value, "getpixel"):
        return value.copy()
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        for name, part in value.items():
            copied[name] = copy_item(part)
        return copied
    return value
