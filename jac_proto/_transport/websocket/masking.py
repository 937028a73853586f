"""XOR with a repeating four-byte key (RFC 6455, section 5.3), by the fastest means for the size."""

import importlib
import sys
from functools import cache
from typing import Any

_SMALL = 1024  # Below this size, one XOR of two big integers is fastest.
# Only this much data imports numpy, so that chat alone never pays for the import.
_WORTH_AN_IMPORT = 64 * 1024
_BLOCK = 128 * 1024  # Four passes over this much stay in the processor's cache.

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
    elif (size >= _WORTH_AN_IMPORT or "numpy" in sys.modules) and (numpy := load_numpy()):
        _mask_words(numpy, buffer, start, key)
    else:
        for block in range(start, len(buffer), _BLOCK):
            for index, byte in enumerate(key):
                every_fourth = slice(block + index, block + _BLOCK, 4)
                buffer[every_fourth] = buffer[every_fourth].translate(_xor_table(byte))


@cache
def load_numpy() -> Any:
    """Import numpy, or return None without the `speedups` extra. It is slow, so it is put off."""
    try:
        return importlib.import_module("numpy")
    except ImportError:
        return None


def _mask_words(numpy: Any, buffer: bytearray, start: int, key: bytes) -> None:
    # numpy is three times as fast on aligned words, so the unaligned ends are done separately.
    lead = -start % 4
    first, end = start + lead, len(buffer) & ~3
    words = numpy.frombuffer(buffer, "<u4", (end - first) // 4, first)
    words ^= _from_bytes(key[lead:] + key[:lead], "little")
    for index in (*range(start, first), *range(end, len(buffer))):
        buffer[index] ^= key[(index - start) % 4]


@cache
def _xor_table(byte: int) -> bytes:
    return bytes([value ^ byte for value in range(256)])
