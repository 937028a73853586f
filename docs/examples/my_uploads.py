"""An extension that lets users list, fetch and delete their own uploads."""

import tempfile

from jac_bindings.models import echo
from jac_bindings.store import Uploads
from jac_bindings.threads import connect, serve
from jac_proto import FileDone, Peer, Unknown


def on_extension(message: Unknown, peer: Peer) -> None:
    if peer.folder is None or not message.type.startswith("uploads."):
        return
    # The folder comes from the key, and `Uploads` takes no name that leads out of it.
    uploads, name = Uploads(peer.folder), message.fields.get("name", "")
    if message.type == "uploads.list":
        peer.send_extension("uploads.listed", {"sizes": uploads.sizes()})
    elif message.type == "uploads.fetch" and (path := uploads.path(name)):
        peer.send_file(path)
    elif message.type == "uploads.delete" and uploads.delete(name):
        peer.send_extension("uploads.deleted", {"name": name})
    else:
        peer.send_extension("uploads.missing", {"name": name})


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as stored,
        tempfile.TemporaryDirectory() as fetched,
        serve(
            echo, keys="a-key", files=stored, caps=["uploads"], on_extension=on_extension
        ) as server,
        connect(server.ws_url, api_key="a-key", files=fetched) as session,
    ):
        assert "uploads" in session.ready.server_caps
        session.send_file(b"a femur", "notes.txt")
        for verb in "list", "fetch", "delete", "fetch":
            session.send_extension(f"uploads.{verb}", {"name": "notes.txt"})
            for event in session.events():
                if isinstance(event, Unknown):
                    print(event.type, event.fields)
                    break
                if isinstance(event, FileDone) and not event.transfer.sending:
                    print("fetched", event.file.name, event.file.size)
                    break


if __name__ == "__main__":
    main()
