"""`jac-proto check`, which gives the conformance check its connections and prints its results."""

import argparse
import asyncio
import contextlib
import json
import os
from collections import Counter
from time import monotonic

from jac_bindings._driver.client.dial import open_link
from jac_bindings._driver.runtime.asyncio import AsyncioRuntime
from jac_bindings._driver.runtime.base import Runtime
from jac_bindings.cli.options import add_client_arguments, api_key, checked_url
from jac_bindings.cli.terminal import complain
from jac_proto._transport.http.proxy import choose_proxy
from jac_proto.check import Check, Probe, Result
from jac_proto.check.probe import LIMITS
from jac_proto.errors import JacError

_HEADINGS = {
    "guide": "Rules of the JAC guide",
    "ours": "Choices of jac-proto (a server may differ)",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `check`."""
    parser.description = (
        "Test a JAC server rule by rule, in under 30 seconds. It runs six short turns and leaves"
        " three tiny files. It exits 1 if it cannot connect, or a rule of the JAC guide is broken."
    )
    add_client_arguments(parser, "the server, such as wss://host")
    parser.add_argument("--model", help="the model to declare")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    """Check the server and print the results."""
    check = Check(
        checked_url(args.url),
        monotonic(),
        api_key=api_key(),
        allow_cleartext=args.allow_cleartext,
        model=args.model,
    )
    asyncio.run(drive(check))
    results = check.results()
    broken = [result.rule.name for result in results if result.fails_server]
    if args.json:
        rules = list(map(_as_json, results))
        print(json.dumps({"server": check.url.origin, "ok": not broken, "rules": rules}, indent=2))
    else:
        _print_table(results)
    if broken:
        complain(f"the server breaks the guide's rules: {', '.join(broken)}")
    return 1 if broken else 0


async def drive(check: Check) -> None:
    """Give each of the check's probes a connection, until all have finished."""
    rt = AsyncioRuntime()

    def start() -> None:
        for probe in check.start(monotonic()):
            tasks.create_task(follow(probe))

    async def follow(probe: Probe) -> None:
        await _connect_and_run(rt, check, probe)
        start()

    # Probes keep the deadline themselves, but one that is still dialling has no timer yet.
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(check.deadline + 0.5 - monotonic()),
            asyncio.TaskGroup() as tasks,
        ):
            start()
    await rt.join(monotonic() + 0.5)


async def _connect_and_run(rt: Runtime, check: Check, probe: Probe) -> None:
    try:
        link = await open_link(
            rt, check.url, None, LIMITS, choose_proxy(check.url, os.environ), None
        )
    except JacError as error:
        return probe.connect_failed(error, monotonic())
    try:
        link.start(probe)
        await link.wait(lambda: probe.finished)
    finally:
        link.drop()


def _as_json(result: Result) -> dict[str, object]:
    rule = result.rule
    return {
        "name": rule.name,
        "source": rule.source,
        "rule": rule.text,
        "code": rule.code,
        "verdict": result.verdict,
        "evidence": result.evidence,
    }


def _print_table(results: list[Result]) -> None:
    width = max(len(result.rule.name) for result in results)
    for source, heading in _HEADINGS.items():
        group = [result for result in results if result.rule.source == source]
        counts = Counter(result.verdict for result in group)
        print(f"{heading}: {counts['pass']} pass, {counts['fail']} fail, {counts['skip']} skip")
        for result in group:
            rule = result.rule
            code = f" ({rule.code})" if rule.code else ""
            print(f"{result.verdict}  {rule.name:{width}}  {rule.text}{code}: {result.evidence}")
        if source == "guide":
            print()
