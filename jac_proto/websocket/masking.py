"""XOR with a repeating four-byte key (RFC 6455, section 5.3), by the fastest means for the size."""

import importlib
from functools import cache
from typing import Any

_SMALL = 400  # Below this, one big integer beats four translations.
_LARGE = 4096  # From here on, numpy pays for the cost of calling it.
_BLOCK = 32 * 1024  # Four passes over this much stay in the processor's first cache.
_ROW = 8192

_from_bytes = int.from_bytes


def masked(data: bytes, key: bytes) -> bytes | bytearray:
    """A masked copy of `data`. Masking twice gives the original."""
    size = len(data)
    if size < _SMALL:
        stream = (key * (size // 4 + 1))[:size]
        return (_from_bytes(data) ^ _from_bytes(stream)).to_bytes(size)
    copy = bytearray(data)
    mask_in_place(copy, 0, key)
    return copy


def mask_in_place(buffer: bytearray, start: int, key: bytes) -> None:
    """Mask `buffer` from `start` to its end."""
    size = len(buffer) - start
    if size < _SMALL:
        buffer[start:] = masked(bytes(buffer[start:]), key)
    elif size >= _LARGE and (numpy := load_numpy()):
        words = numpy.frombuffer(buffer, "<u4", size // 4, start)
        words ^= numpy.uint32(_from_bytes(key, "little"))
        for index in range(size % 4):
            buffer[index - size % 4] ^= key[index]
    else:
        for block in range(start, len(buffer), _BLOCK):
            for index, byte in enumerate(key):
                every_fourth = slice(block + index, block + _BLOCK, 4)
                buffer[every_fourth] = buffer[every_fourth].translate(_xor_table(byte))


@cache
def load_numpy() -> Any:
    """numpy, or None without the `speedups` extra. Its import is slow, so it waits for a need."""
    try:
        return importlib.import_module("numpy")
    except ImportError:
        return None


@cache
def _xor_table(byte: int) -> bytes:
    return bytes(masked(bytes(range(256)), bytes([byte]) * 4))
