"""Placeholder ids for images and other media, which routers and servers derive alike."""

from __future__ import annotations

import hashlib
import re
import struct
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from draftgram.kernels.errors import InputError

_FIRST_PAD = 1_000_000
_WIDE_DOMAIN = b"sglang-mm-wide-pad-v1"
_HEX = re.compile(r"\s*(?:0[xX])?[0-9a-fA-F]+\s*")


def media_pad_values(
    items: Sequence[Any],
    mm_hashes: Sequence[Any] | None = None,
    scheme: Literal["narrow", "wide"] = "narrow",
) -> list[Any]:
    """Returns each item's placeholder id: an int, or a tuple of four for the "wide" scheme.

    Args:
        items: Bytes, arrays or tensors. For a batch, one list of them per request; then
            `mm_hashes` and the result have one list per request too.
        mm_hashes: A hex hash for each item, or None to hash its content. Pass only hashes from a
            source that you trust. A bad list or entry is ignored with a warning.
    """
    if scheme not in ("narrow", "wide"):
        raise InputError(f"scheme must be 'narrow' or 'wide', not {scheme!r}")
    if not _is_list(items):
        raise InputError(f"items must be a list, not {type(items).__name__}")
    is_batch = any(map(_is_list, items))
    if is_batch and not all(map(_is_list, items)):
        raise InputError("items must be a list of media, or a list of such lists, not a mix")
    faults: list[str] = []
    if is_batch:
        lists = _one_each(mm_hashes, len(items), "request", faults)
        pads = [_pads(*request, scheme, faults) for request in zip(items, lists, strict=True)]
    else:
        pads = _pads(items, mm_hashes, scheme, faults)
    for fault in faults:
        warnings.warn(f"{fault}; hashing the content instead", stacklevel=2)
    return pads


def _pads(items: Sequence[Any], mm_hashes: Any, scheme: str, faults: list[str]) -> list[Any]:
    pads = []
    for number, given in enumerate(_one_each(mm_hashes, len(items), "item", faults)):
        if isinstance(given, str) and _HEX.fullmatch(given):
            identity = int(given, 16)
        else:
            if given is not None:
                faults.append(f"mm_hashes[{number}] is not a hex string")
            identity = int.from_bytes(hashlib.sha256(_content(items[number])).digest()[:8], "big")
        pads.append(_FIRST_PAD + identity % 2**30 if scheme == "narrow" else _wide(identity))
    return pads


def _one_each(mm_hashes: Any, count: int, what: str, faults: list[str]) -> Sequence[Any]:
    if _is_list(mm_hashes) and len(mm_hashes) == count:
        return list(mm_hashes)
    if mm_hashes is not None:
        faults.append(f"mm_hashes must be a list with one entry per {what}, {count} in all")
    return [None] * count


def _wide(identity: int) -> tuple[int, ...]:
    # A hash of over 64 bits keeps them all.
    data = identity.to_bytes(max(8, (identity.bit_length() + 7) // 8), "big")
    words = struct.unpack(">4Q", hashlib.sha256(_WIDE_DOMAIN + data).digest())
    return tuple(_FIRST_PAD + word % 2**62 for word in words)


def _content(item: Any) -> bytes | memoryview:
    """The raw bytes, in row-major order. A CUDA tensor costs a device wait."""
    if isinstance(item, torch.Tensor):
        # As bytes, since NumPy lacks some of torch's dtypes.
        flat = torch.empty(item.numel(), dtype=item.dtype, device="cpu")
        item = flat.copy_(item.detach().reshape(-1)).view(torch.uint8).numpy()
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return np.ascontiguousarray(item).reshape(-1).view(np.uint8).data
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    raise InputError(
        f"a media item must be bytes, a numeric array or a tensor, not {type(item).__name__}"
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
