# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Loads and stores that leave every value with the thread that uses it.

A tensor's last dimensions run over the program's threads, and the others over a thread's registers.
Triton lays out each access by itself, and moves values through shared memory where two layouts
differ. Its choice for scattered places in several dimensions depends on its version. For a flat
tensor there is only one, and reshaping costs no instruction.
"""

from __future__ import annotations

import triton
import triton.language as tl

QUAD = tl.constexpr(4)
"""The neighbouring values that a thread loads with one instruction."""


@triton.jit
def _flat(values, like):
    return tl.reshape(tl.broadcast_to(values, like.shape), [like.numel])


@triton.jit
def load_by_lane(start, places, mask=None, other=None):
    if mask is not None:
        mask = _flat(mask, places)
    return tl.reshape(tl.load(start + _flat(places, places), mask, other), places.shape)


@triton.jit
def store_by_lane(start, places, values, mask):
    tl.store(start + _flat(places, places), _flat(values, places), _flat(mask, places))


@triton.jit
def quad_offsets():
    """A quad lies along the second of four dimensions."""
    return tl.arange(0, QUAD)[None, :, None, None]


@triton.jit
def ids_of(quads):
    return quads * QUAD + quad_offsets()


@triton.jit
def load_by_quad(start, quads, mask=None, other=None):
    """Loads the places `ids_of(quads)` of an aligned array. The mask is by quad."""
    if mask is not None:
        mask = _flat(mask, quads)[:, None]
    places = _flat(quads, quads)[:, None] * QUAD + tl.arange(0, QUAD)[None, :]
    values = tl.load(start + places, mask, other)
    values = tl.reshape(values, (quads.shape[0], quads.shape[2], quads.shape[3], QUAD))
    return tl.permute(values, (0, 3, 1, 2))
