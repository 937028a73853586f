import random
import subprocess
import sys

import pytest

from jac_proto._transport.websocket.masking import mask_in_place, masked
from tests.transport.websocket.peers import KEY, xor


def test_the_example_in_rfc_6455():
    assert masked(b"Hello", KEY) == bytes.fromhex("7f9f4d5158")


@pytest.mark.parametrize("size", [0, 1, 5, 1023, 1024, 1025, 1026, 1027, 65536, 131_073])
def test_every_size_and_alignment_is_masked_alike(either_masker, size):
    data = random.Random(size).randbytes(size)
    expected = xor(data, KEY)
    assert masked(data, KEY) == expected
    for start in range(5):
        buffer = bytearray(b"#" * start + data)
        mask_in_place(buffer, start, KEY)
        buffer += b"can still grow"
        assert buffer == b"#" * start + expected + b"can still grow"


def test_leading_zero_bytes_survive():
    assert masked(KEY * 2, KEY) == bytes(8)


def test_numpy_is_imported_by_the_first_large_frame():
    script = """
import sys
from jac_proto._transport.websocket.masking import masked
masked(bytes(60_000), b"abcd")
assert "numpy" not in sys.modules
masked(bytes(70_000), b"abcd")
assert "numpy" in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
