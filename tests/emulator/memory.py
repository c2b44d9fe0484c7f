"""Finds the memory that a launch may touch, and the pointers into it."""

import bisect
import ctypes
from typing import NamedTuple


class Region(NamedTuple):
    address: int
    size: int


class Image(NamedTuple):
    regions: list[Region]
    """The argument struct, then one region per tensor. Tensors that overlap share one."""
    relocations: list[tuple[int, int, int, int]]
    """Region and offset of a pointer, then region and offset of its target."""


def describe(args, stored_pointers):
    """`stored_pointers` maps the address of a pointer kept in a tensor to its target."""
    pointers = dict(_argument_pointers(args))
    direct = _merge(map(_extent, pointers.values()))
    pointers |= {at: target for at, target in stored_pointers.items() if _find(direct, at)}
    tensors = _merge(map(_extent, pointers.values()))

    def place(address):
        return _find(tensors, address) or (0, address - args.address)

    return Image(
        [Region(args.address, ctypes.sizeof(args.raw)), *tensors],
        [(*place(at), *place(target.data_ptr())) for at, target in pointers.items()],
    )


def _argument_pointers(args):
    for name, tensor in args.tensors.items():
        if tensor is not None and tensor.data_ptr():
            yield args.address + getattr(type(args.raw), name).offset, tensor
    for nested in args.nested.values():
        yield from _argument_pointers(nested)


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Region(tensor.data_ptr(), (last + 1) * tensor.element_size())


def _merge(extents):
    merged = []
    for address, size in sorted(extents):
        if merged and address < sum(merged[-1]):
            start, length = merged[-1]
            merged[-1] = Region(start, max(length, address + size - start))
        else:
            merged.append(Region(address, size))
    return merged


def _find(tensors, address):
    """The region that holds `address`, counting from 1, and the offset in it; or None."""
    number = bisect.bisect_right(tensors, address, key=lambda region: region.address)
    if number and address < sum(tensors[number - 1]):
        return number, address - tensors[number - 1].address
    return None
