"""Times contenders in turn, checks their results and reports ratios."""

import gc
import statistics
import time
from dataclasses import dataclass


@dataclass
class Timed:
    """What a contender returns if it times itself, to leave its set-up out."""

    seconds: float
    result: object


class Bench:
    def __init__(self, quick, rounds, only=""):
        self.quick = quick
        self.rounds = 1 if quick else rounds
        self.only = only
        self.group = ""
        self.rows = []

    def size(self, full, quick):
        return quick if self.quick else full

    def wants(self, case):
        return self.only in case

    def compare(self, case, contenders, *, amount, unit, expected, targets=None, rounds=None):
        """Run each of `contenders` (name: function) once a round. The first is the subject.

        Each must return `expected`. `targets` maps a peer to the ratio that we aim for.
        Returns each contender's median rate.
        """
        if not self.wants(case):
            return None
        times = {name: [] for name in contenders}
        for round_ in range(min(rounds or self.rounds, self.rounds)):
            names = list(contenders)
            for name in names if round_ % 2 == 0 else reversed(names):
                gc.collect()
                start = time.perf_counter()
                result = contenders[name]()
                seconds = time.perf_counter() - start
                if isinstance(result, Timed):
                    seconds, result = result.seconds, result.result
                if result != expected:
                    raise AssertionError(
                        f"{case}: {name} gave {result!r:.200}, not {expected!r:.200}"
                    )
                times[name].append(seconds)
        rates = {name: amount / statistics.median(taken) for name, taken in times.items()}
        subject, *peers = contenders
        print(f"{case}\n    {subject:<34}{rates[subject]:>14,.1f} {unit}/s")
        row = {"group": self.group, "case": case, "unit": f"{unit}/s", "rates": rates, "ratios": {}}
        for peer in peers:
            ratios = [
                theirs / ours for ours, theirs in zip(times[subject], times[peer], strict=True)
            ]
            median, target = statistics.median(ratios), (targets or {}).get(peer)
            row["ratios"][peer] = {
                "median": median,
                "min": min(ratios),
                "max": max(ratios),
                "target": target,
            }
            print(
                f"    {peer:<34}{rates[peer]:>14,.1f} {unit}/s  {median:6.2f}x"
                f" ({min(ratios):.2f}-{max(ratios):.2f}){self._verdict(median, target, None)}",
                flush=True,
            )
        self.rows.append(row)
        return rates

    def figure(self, case, value, unit, *, at_least=None, at_most=None):
        """Report one measured number."""
        print(f"{case}: {value:,.2f} {unit}{self._verdict(value, at_least, at_most)}", flush=True)
        self.rows.append(
            {
                "group": self.group,
                "case": case,
                "unit": unit,
                "value": value,
                "at_least": at_least,
                "at_most": at_most,
            }
        )

    def _verdict(self, value, at_least, at_most):
        if self.quick or (at_least is None and at_most is None):
            return ""
        met = value >= at_least if at_most is None else value <= at_most
        return f"  target {at_least or at_most:g}: {'met' if met else 'MISSED'}"
