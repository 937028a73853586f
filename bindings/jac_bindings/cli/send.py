"""`jac-proto send`, which uploads files and resumes them when it is run again."""

import argparse

from jac_bindings.cli.options import (
    add_client_arguments,
    add_trace_arguments,
    api_key,
    check_files,
    checked_url,
    trace_path,
)
from jac_bindings.cli.progress import Notices, Progress, say
from jac_bindings.store import state_folder
from jac_bindings.threads import upload
from jac_proto.transfer.transfer import FileDone, FileEvent, FileFailed, FileProgress


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `send`."""
    parser.description = (
        "Upload files over JAC. Prints each one's SHA-256 and the name that the server gave it."
        " A lost connection is opened again; after Ctrl-C or a crash, the same command resumes."
    )
    add_client_arguments(parser, "the server, such as wss://host")
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a file to upload")
    add_trace_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Upload the files."""
    checked_url(args.url)
    check_files(args.paths)
    progress, notices = Progress(), Notices(say)
    # The final error names only the first failure, so with several files each gets a line.
    several = len(args.paths) > 1
    # If output cannot be written, the uploads go on, and the command fails at the end.
    unprinted: list[OSError] = []

    def show(event: FileEvent) -> None:
        progress(event)
        if isinstance(event, FileProgress):
            notices.reconnecting = False
        elif isinstance(event, FileDone):
            say(f"{event.file.sha256} {event.file.name}", stdout=True)
        elif isinstance(event, FileFailed) and several and event.error.reason != "interrupted":
            say(f"not sent: {event.transfer.name}: {event.error}")

    def on_transfer(event: FileEvent) -> None:
        try:
            show(event)
        except OSError as error:
            unprinted.append(error)

    try:
        with notices:
            upload(
                args.url,
                list(dict.fromkeys(args.paths)),
                api_key=api_key(),
                allow_cleartext=args.allow_cleartext,
                tokens=state_folder(),
                on_transfer=on_transfer,
                trace=trace_path(args),
                trace_files=args.trace_files,
            )
    except KeyboardInterrupt:
        say("interrupted; run the same command again to resume")
        raise
    if unprinted:
        raise unprinted[0]
    return 0
