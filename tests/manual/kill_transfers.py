"""Kills a real server or client again and again while large files go both ways.

    python -m tests.manual.kill_transfers

Every file must end identical, with no second copy and no partial. A kill may cost 5 seconds of
traffic and one window. The default run takes three minutes and 1.5 GiB of disk.
"""

import argparse
import contextlib
import filecmp
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from benchmarks.relay import LOOPBACK, Relay
from jac_bindings.store import Folder, Store
from jac_bindings.threads import connect
from jac_proto import ConnectionLost, TurnError
from jac_proto.limits import MIB
from jac_proto.transfer.record import Record, decode
from tests.commands import KEY, serving

SHARES = (0.1, 0.2, 0.3, 0.4)  # Unequal, so that files finish between the kills.
PATIENCE = 100


class Direction:
    """The files that go one way."""

    def __init__(self, name, outbox, inbox, size, random):
        self.name, self.inbox = name, inbox
        self.sources = [outbox / f"{name}-{number}.bin" for number in range(len(SHARES))]
        self.costs = []
        outbox.mkdir(parents=True)
        for path, share in zip(self.sources, SHARES, strict=True):
            with path.open("wb") as file:
                for left in range(int(size * share), 0, -MIB):
                    file.write(random.randbytes(min(left, MIB)))

    def arrived(self):
        return sorted(self.inbox.glob(f"{self.name}-*"))

    def note_cost(self, carried):
        """Whatever the link has carried and no record holds was carried in vain."""
        kept = {}
        for path in self.inbox.glob(".jac/*.record"):
            with contextlib.suppress(FileNotFoundError):
                if record := decode(Record, path.read_bytes()):
                    kept[record.name] = max(kept.get(record.name, 0), record.offset)
        self.costs.append(carried - sum(kept.values()) - sum(self.costs))

    def check_arrived(self):
        """This holds at any moment."""
        sources = {path.name: path for path in self.sources}
        for path in self.arrived():
            assert path.name in sources, f"{path.name} is a second copy"
            assert filecmp.cmp(path, sources[path.name], shallow=False), f"{path.name} differs"


def client(url, folder):
    """Asks for the whole job each time, two files each way at once, until all is confirmed."""

    def download(path):
        assert session.ask(f"/send {path.name}").result().files

    while True:
        try:
            with (
                connect(url, api_key=KEY, files=folder / "in", tokens=folder / "tokens") as session,
                ThreadPoolExecutor(2) as up,
                ThreadPoolExecutor(2) as down,
            ):
                uploads = up.map(session.send_file, sorted(folder.glob("out/up-*")))
                downloads = down.map(download, sorted(folder.glob("store/default/down-*")))
                return [*uploads, *downloads]
        except TurnError as error:
            # Uploads go on by themselves with a new server, but a download must be asked for again.
            if error.code not in ("session_lost", "interrupted"):
                raise
        except ConnectionLost:
            time.sleep(0.05)


class Processes:
    """The server and the client, each started again when it has been killed."""

    def __init__(self, folder, stack, rate):
        self._folder, self._stack = folder, stack
        # While there is no server, the relay is sent to a port that we hold and that refuses.
        refusing = stack.enter_context(socket.socket())
        refusing.bind((LOOPBACK, 0))
        self._nowhere = refusing.getsockname()[1]
        self.relay = stack.enter_context(Relay(self._nowhere, rate=rate, delay=0.01))
        self._running = {}

    def start(self, role):
        if role == "server":
            server = self._stack.enter_context(serving("--files", self._folder / "store"))
            self.relay.target, process = server.port, server.process
        else:
            url = f"ws://{LOOPBACK}:{self.relay.port}"
            command = [sys.executable, "-m", __spec__.name, "--client", url, self._folder]
            process = self._stack.enter_context(subprocess.Popen(command))
        self._stack.callback(process.kill)
        self._running[role] = process

    def await_traffic(self):
        before, deadline = self.relay.carried["down"], time.monotonic() + PATIENCE
        while self.relay.carried["down"] == before:
            self._check_running()
            assert time.monotonic() < deadline, "the client does not connect"
            time.sleep(0.005)

    def kill(self, role):
        self._check_running()
        if role == "server":
            self.relay.target = self._nowhere
        self._running[role].kill()
        self._running[role].wait()
        self.relay.cut()  # Or it would go on delivering what the dead process had sent.
        time.sleep(0.2)  # So that the survivor's checkpoint counts for this kill, not the next.

    def finish(self):
        assert self._running["client"].wait(PATIENCE) == 0, "the client failed"

    def _check_running(self):
        for role, process in self._running.items():
            assert process.poll() is None, f"the {role} ended early with {process.returncode}"


def run(folder, kills, size, life, seed):
    random, users = Random(seed), folder / "store" / "default"
    directions = [
        Direction("up", folder / "out", users, size, random),
        Direction("down", users, folder / "in", size, random),
    ]
    # Most lives are short. Some outlast 5 seconds, or no checkpoint would be needed to pass.
    lives = [life * random.random() ** 2 for _ in range(kills)]
    victims = random.sample(["server", "client"] * ((kills + 1) // 2), kills)
    rate = size / (sum(lives) + life)  # Slow enough for every kill to interrupt something.
    with contextlib.ExitStack() as stack:
        processes = Processes(folder, stack, rate)
        relay = processes.relay
        processes.start("server")
        processes.start("client")
        for number, (seconds, victim) in enumerate(zip(lives, victims, strict=True), 1):
            processes.await_traffic()
            time.sleep(seconds)
            processes.kill(victim)
            for direction in directions:
                direction.note_cost(relay.carried[direction.name])
                direction.check_arrived()
            costs = ", ".join(f"{each.costs[-1] / rate:.1f} s {each.name}" for each in directions)
            print(f"{number}: killed the {victim} after {seconds:.1f} s; cost {costs}", flush=True)
            if number == kills:
                relay.rate *= 10
            processes.start(victim)
        processes.finish()

    Store(folder / "store").sweep()
    Folder(folder / "in").sweep()
    for direction in directions:
        direction.check_arrived()
        assert len(direction.arrived()) == len(SHARES), "a file is missing"
        direction.note_cost(carried := relay.carried[direction.name])
        worst = max(direction.costs)
        print(
            f"{direction.name}: carried {carried / size:.2f} times the files at {rate / MIB:.1f}"
            f" MiB/s; the worst kill cost {worst / rate:.1f} s"
        )
        assert worst <= 5 * rate + MIB // 4, "a kill cost too much"
    assert not list(folder.rglob("*.jacpart")), "a partial is left"
    print(f"{kills} kills: every file is identical, with no second copy and no partial")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--mebibytes", type=int, default=384, help="each way, in four files")
    parser.add_argument("--life", type=float, default=8, help="most seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.client:
        client(args.client[0], Path(args.client[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), args.kills, args.mebibytes * MIB, args.life, args.seed)


if __name__ == "__main__":
    main()
