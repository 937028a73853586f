"""Checks what uai_jac_evidence.py wrote, without jac-proto: the seal, then the file's digest.

    python uai_verify_evidence.py evidence.json FILE

A seal shows damage, not authorship. For that, use `jac-proto uai sign` and `verify`.
"""

import hashlib
import json
import sys
from pathlib import Path

import rfc8785

packet = json.loads(Path(sys.argv[1]).read_bytes(), parse_int=float)  # All numbers are doubles.
checksum = packet["integrity"].pop("checksum")
if checksum != f"sha256:{hashlib.sha256(rfc8785.dumps(packet)).hexdigest()}":
    sys.exit("the packet has changed since it was sealed")

with open(sys.argv[2], "rb") as file:
    digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
if digest != packet["body"]["result"]["file"]["digest"]:
    sys.exit("this is not the file that the packet speaks of")
print("the seal and the file's digest hold")
