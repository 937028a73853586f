"""Tests a JAC server rule by rule, and keeps the guide's rules apart from our own choices."""

from jac_proto._transport.http.url import Url, parse_url
from jac_proto.check.plan import Check
from jac_proto.check.probe import Probe
from jac_proto.check.rules import RULES, Result, Rule

__all__ = ["RULES", "Check", "Probe", "Result", "Rule", "Url", "parse_url"]
