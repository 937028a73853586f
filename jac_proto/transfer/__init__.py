"""File transfer inside a JAC session: offers, credit, digests and resuming.

A sender offers a file, and the receiver accepts it with some credit, which is the number of bytes
that may be on their way. The receiver grants more as it writes. At the end the sender states the
file's SHA-256, and the receiver checks it, publishes the file under its final name and confirms.

An interrupted file resumes by means of a token:

1. The receiver makes a secret token when it accepts a file, and the sender stores it before it
   sends the first byte.
2. While it writes, the receiver saves checkpoints. Each says how many bytes are safe on disk, and
   gives their digest.
3. When the same file is sent again, its offer carries the token. The receiver answers with the
   offset and the digest of the last checkpoint.
4. Both sides hash their own bytes up to that offset. If both digests match the checkpoint's, the
   rest is sent. Otherwise the partial file is discarded and the file is offered again from zero.

A token is thus only a hint. A wrong or lost one costs time, and can never produce a wrong file.

Start reading at `Outgoing._attempt` in sender.py and `Incoming._run` in receiver.py, which follow
these steps in order. manager.py shares a session among its transfers. Nothing here touches the
disk: storage.py says what a source and a sink must do, and `jac_bindings.store` does it with files.
"""
