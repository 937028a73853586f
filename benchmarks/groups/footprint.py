"""What transfers cost besides time: peak memory, and pauses of the event loop.

Each end is a process of its own. Memory is read from /proc, so this group needs Linux.
"""

import asyncio
import json
import subprocess
import sys
import time

from benchmarks import files
from benchmarks.hosting import KEY, hosted, memory
from jac_bindings.asyncio import connect, serve
from jac_proto import SendFile

longest = {"wall": 0.0}


def watch_the_loop():
    """Note the longest step. Its wall time includes waits for the GIL and for a free core."""
    run_step = asyncio.Handle._run

    def timed(handle):
        wall = time.perf_counter()
        run_step(handle)
        longest["wall"] = max(longest["wall"], time.perf_counter() - wall)

    asyncio.Handle._run = timed


def report():
    return json.dumps({"peak": memory("VmHWM"), **longest})


def slow_the_disk():
    from jac_bindings.store import disk

    write = disk.write_all

    def slowly(fd, data):
        time.sleep(len(data) / 100e6)
        write(fd, data)

    disk.write_all = slowly


async def model(request):
    match request.message.text.split():
        case ["start"]:
            asyncio.get_running_loop().call_later(0.01, longest.update, {"wall": 0})
        case ["report"]:
            yield report()
        case [count, mebibytes]:
            for number in range(int(count)):
                yield SendFile(files.source(int(mebibytes)), f"{number}.bin")


def host(name):
    async def main():
        async with serve(model, keys=KEY, files=files.here() / "received up") as server:
            print(server.port, flush=True)
            await server.wait()

    watch_the_loop()
    if "slow" in name:
        slow_the_disk()
    asyncio.run(main())


def client(port, direction, count, mebibytes, slow):
    async def main():
        url, inbox = f"ws://127.0.0.1:{port}", files.here() / "received down"
        async with connect(url, api_key=KEY, files=inbox) as session:
            await session.ask("start").result()
            await asyncio.sleep(0.05)
            longest.update(wall=0)
            if direction == "up":
                sources = [SendFile(files.source(mebibytes), f"{n}.bin") for n in range(count)]
                arrived = [upload.file for upload in await session.send_files(sources)]
            else:
                arrived = (await session.ask(f"{count} {mebibytes}").result()).files
            print(report())
            print((await session.ask("report").result()).text)
            print(json.dumps([file.sha256 for file in arrived]))

    watch_the_loop()
    if slow:
        slow_the_disk()
    asyncio.run(main())


def measure(bench, case, direction, count, mebibytes):
    if not bench.wants(case := f"{case}, {direction}"):
        return
    files.source(mebibytes)
    with hosted(__name__, [case]) as ports:
        call = f"client({ports[case]}, {direction!r}, {count}, {mebibytes}, {'slow' in case})"
        words = [sys.executable, "-c", f"from {__name__} import client; {call}"]
        *ends, digests = map(json.loads, subprocess.check_output(words).splitlines())
    files.clear()
    assert digests == [files.digest(mebibytes)] * count
    peak = max(end["peak"] for end in ends)
    bench.figure(f"{case}: peak memory of either end", peak, "MiB", at_most=65)
    if "slow" not in case:
        worst = 1000 * max(end["wall"] for end in ends)
        bench.figure(f"{case}: the longest loop step", worst, "ms", at_most=10)


def run(bench):
    size = bench.size(1024, 2)
    with files.workplace():
        for direction in ("down", "up"):
            measure(bench, "four 1 GiB files", direction, 4, size)
        measure(bench, "four 256 MiB files and a slow disk", "up", 4, bench.size(256, 2))
