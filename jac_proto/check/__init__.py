"""Tests a JAC server rule by rule, and keeps the JAC guide's rules apart from our own choices.

A `Check` decides what to try and does no I/O. Each of its probes is a state machine for one
connection, which you drive as you would a client.
"""

from jac_proto._transport.http.url import Url, parse_url
from jac_proto.check.plan import Check
from jac_proto.check.probe import Probe
from jac_proto.check.rules import RULES, Result, Rule

__all__ = ["RULES", "Check", "Probe", "Result", "Rule", "Url", "parse_url"]
