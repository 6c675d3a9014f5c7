"""Checking the parts of a quantised array as a user gives them."""

from numbers import Real
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import (
    ARRAY_TYPES,
    BYTE_TYPES,
    PACKED_TYPES,
    DType,
    as_dtype,
    e2m1,
    e2m1x2,
    e4m3,
    e8m0,
    f32,
    i4,
    i8,
    i16,
    i32,
    i64,
    u4,
    u8,
    u16,
    u32,
    u64,
)
from tilewright.arrays.recognising import common_library, library_of
from tilewright.arrays.transfer import HostArray, beside, on_host
from tilewright.float_mode import in_ieee_mode
from tilewright.formats.format import SCALE_TYPES, ZERO_TYPES, Block, Format, as_block, scale_shape

CODE_TYPES = (*BYTE_TYPES, *PACKED_TYPES, u8)
_WIDE_INTEGERS = (i16, u16, i32, u32, i64, u64)


def checked_parts(
    data: Any, scale: Any, block: Any, dtype: Any, packed_axis: Any, zero: Any, tensor_scale: Any, scales: Any = None
) -> dict[str, Any]:
    """The fields of a quantised array. `scales` names the type in a scale of bytes."""
    scale, zero = (np.asarray(x) if isinstance(x, np.generic) else x for x in (scale, zero))  # as reductions give them
    common_library({"data": data, "scale": scale} | ({} if zero is None else {"zero": zero}))
    held_scales, block = as_dtype(scale.dtype, "scale", SCALE_TYPES), as_block(block)
    codes = _code_type(as_dtype(data.dtype, "data", (*BYTE_TYPES, e2m1x2, u8)), dtype, held_scales, zero)
    if not data.shape:
        raise ValueError("data is a scalar: reshape it to have at least one axis")
    if not isinstance(packed_axis, int | np.integer) or packed_axis not in (-1, -2)[: len(data.shape)]:
        raise ValueError(f"packed_axis is -1, or -2 in a matrix, not {packed_axis!r} in {tuple(data.shape)}")
    packing = (1, 1) if not codes.is_packed else (1, 2) if packed_axis == -1 else (2, 1)
    zero = _zero_points(zero, codes)
    zero_dtype = None if zero is None else as_dtype(zero.dtype, "zero", ZERO_TYPES)
    format = Format(codes, _scale_type(held_scales, scales, codes, block), block, packing, zero_dtype)
    shape = format.values_shape(tuple(data.shape))
    if codes is e2m1 and as_dtype(data.dtype, "data", CODE_TYPES) is u8 and not format.fits(shape, tuple(scale.shape)):
        pairs = format._replace(dtype=e2m1x2, packing=(1, 2) if packed_axis == -1 else (2, 1))
        if pairs.fits(doubled := pairs.values_shape(tuple(data.shape)), tuple(scale.shape)):
            format, shape = pairs, doubled  # the scales show that a byte holds two
    return {
        "data": data,
        "scale": _shaped(scale, "scale", shape, format),
        "format": format,
        "zero": None if zero is None else _shaped(zero, "zero", shape, format),
        "tensor_scale": None if tensor_scale is None else _tensor_scale(tensor_scale, shape[:-2], data),
    }


def _code_type(held: DType, named: Any, scales: DType, zero: Any) -> DType:
    if named is not None:
        if (dtype := as_dtype(named, "dtype", CODE_TYPES)) is not held is not u8:
            raise TypeError(f"data holds {held} but dtype is {dtype}: dtype is for naming the codes in uint8 data")
        return dtype
    if held is u8 and (scales not in (e8m0, u8, e4m3) or zero is not None):  # those scales are MXFP4's and NVFP4's
        raise TypeError(
            "data holds uint8, which could be any codes: pass dtype as 'i4', 'u4', 'nf4' or 'e2m1x2' "
            "if a byte holds two, or as 'u8', 'i8', 'e4m3' and the like if it holds one"
        )
    return e2m1x2 if held is u8 else held


def _scale_type(held: DType, named: Any, codes: DType, block: Block | None) -> DType:
    if named is not None:
        if (dtype := as_dtype(named, "scale_dtype", SCALE_TYPES[:-1])) is not held and (held, dtype.size) != (u8, 1):
            raise TypeError(f"scale holds {held}, not {dtype}")
        return dtype
    if held is u8 and codes.plain is e2m1 and block in ((1, 16), (16, 1)):
        raise TypeError(
            "scale holds uint8, which for fp4 in blocks of 16 could be e4m3, as in NVFP4, or e8m0: "
            "view it as float8_e4m3fn or float8_e8m0fnu"
        )
    return e8m0 if held is u8 else held


def _zero_points(zero: Any, codes: DType) -> Any:
    """Wide integers are copied into a type that kernels read."""
    if zero is None:
        if codes in (u4, u8):
            raise TypeError(f"{codes} codes are unsigned, and need their zero points: pass zero, shaped like scale")
        return None
    if codes not in (i4, u4, i8, u8):
        raise TypeError(f"zero points are for integer codes, and these are {codes}: leave zero out")
    if as_dtype(zero.dtype, "zero", (*ZERO_TYPES, *_WIDE_INTEGERS)) in ZERO_TYPES:
        return zero
    wide = on_host(zero, "zero")
    for dtype in (codes.plain, u8, i8):
        if np.array_equal(narrow := wide.astype(dtype.numpy), wide):
            return beside(narrow, zero)
    raise ValueError(
        f"zero holds {wide.min()} to {wide.max()}, which no byte does: pass one zero point to an element, "
        "not packed words; or pass floats"
    )


def _shaped(qparam: Any, argument: str, shape: tuple[int, ...], format: Format) -> Any:
    """Axes of size one may be missing from scales and zero points, or be too many; batch axes may broadcast."""
    wanted, given = scale_shape(shape, format.block), tuple(qparam.shape)
    if format.fits(shape, given):
        return qparam
    if len(given) != len(wanted) and [n for n in given if n != 1] == [n for n in wanted if n != 1]:
        return qparam.reshape(wanted)
    packed = ", two to a byte," * format.dtype.is_packed
    hint = ": if a byte holds two codes, dtype is 'e2m1x2'" * (format.dtype is e2m1)
    raise ValueError(
        f"values of shape {shape}{packed} with block={format.block} need a {argument} of shape {wanted}, "
        f"not {given}{hint}"
    )


@in_ieee_mode
def _tensor_scale(given: Any, batch: tuple[int, ...], data: Any) -> Any:
    """An f32 array beside the data, which broadcasts to the values."""
    if isinstance(given, Real | np.generic):
        given, is_usable = np.asarray(given), False
    else:
        is_near = library_of(given, "tensor_scale") is library_of(data, "data")
        is_near = is_near and getattr(given, "device", None) == getattr(data, "device", None)
        is_usable = is_near and as_dtype(given.dtype, "tensor_scale", ARRAY_TYPES) is f32
    shape = tuple(given.shape)
    if all(size == 1 for size in shape):
        wanted: tuple[int, ...] = ()
    elif shape == batch or shape[-2:] == (1, 1):
        wanted = (*shape, 1, 1) if shape == batch else shape
    else:
        wanted = (0,) * (len(batch) + 3)
    sizes = zip(wanted[-3::-1], batch[::-1], strict=False)
    if len(wanted) > len(batch) + 2 or any(size not in (1, full) for size, full in sizes):
        each = f", or one for each matrix in the shape {batch}" * bool(batch)
        raise ValueError(f"tensor_scale must be a single number{each}, not an array of shape {shape}")
    if is_usable:
        return given if shape == wanted else given.reshape(wanted)
    host = on_host(given, "tensor_scale")
    if host.dtype.kind in "bcOSU":
        raise TypeError(f"tensor_scale must be real, not {host.dtype}")
    with np.errstate(over="ignore"):
        rounded = host.astype(np.float32).reshape(wanted)
    if not np.isfinite(rounded).all():
        raise ValueError(f"tensor_scale must be finite in f32, not {host}")
    return beside(rounded, data)


def checked_order(order: Any, depth: int) -> HostArray:
    host = np.asarray(order) if isinstance(order, list | tuple | range) else on_host(order, "order")
    if host.dtype.kind not in "iu" and host.size:
        raise TypeError(f"order must hold integers, not {host.dtype}")
    if host.shape != (depth,):
        raise ValueError(f"order needs an element for each of the weight's {depth} columns, not the shape {host.shape}")
    if (missing := np.setdiff1d(np.arange(depth), host)).size:
        raise ValueError(
            f"order must hold each of 0 to {depth - 1} once, and it lacks {missing[0]}: "
            "from GPTQ's g_idx, it is the stable argsort"
        )
    return host.astype(np.int32)
