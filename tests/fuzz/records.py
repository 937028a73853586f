"""Stored values: any bytes are refused, or give a value that is safe and can be stored again."""

from jac_proto.transfer.record import Record, SavedToken, Tally, decode, encode

SEEDS = [
    encode(Record("ann", "a.txt", 3, 1_800_000_000)),
    encode(Record("", "化石.png", 2**33, 1_800_000_000, 2**33, "ab" * 32, "化石 (1).png")),
    encode(SavedToken(b"token", 1_800_000_000)),
    encode(Tally(1, 2, 3)),
]


def run(data: bytes) -> None:
    for kind in (Record, SavedToken, Tally):
        value = decode(kind, data)
        if value is not None:
            assert decode(kind, encode(value)) == value
        if isinstance(value, Record):
            assert 0 <= value.offset <= value.size
            assert not set(value.stored) & set("/\\\0")
            assert not value.stored.startswith(".")
