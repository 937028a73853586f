"""Writes the message schema and the state diagrams from the code: `python docs/generate.py`."""

import importlib
import json
import pkgutil
import re
from pathlib import Path

import msgspec

import jac_proto
from jac_proto._support.machine import Table
from jac_proto.wire.chunk import Chunk
from jac_proto.wire.codec import REPORTED
from jac_proto.wire.messages import ERRORS, MESSAGES, UNKNOWN, AssistantChunk, ErrorMessage

FOLDER = Path(__file__).with_name("reference")
NOTICE = "Made from the code by `python docs/generate.py`."


def schema():
    """One JSON Schema, with each message under `$defs` by its `type`."""
    classes = [Chunk if cls is AssistantChunk else cls for cls in MESSAGES]
    shapes = msgspec.json.schema_components(classes)[1]
    shapes["ToolCall"]["required"].append("call_id")  # Optional only where a model yields it.
    shapes["ToolCall"]["properties"]["call_id"] = {"type": "string", "minLength": 1}
    shapes["ToolCall"]["properties"]["more"] = {"type": "boolean"}
    shapes = {name: _as_read(shape) for name, shape in sorted(shapes.items())}
    for cls, readers in REPORTED.items():
        fields = shapes[cls.__name__]["properties"]
        for name in readers:
            fields[name] = _of_any_shape(fields[name])
    messages = {}
    for cls, (name, sender, *_) in zip(classes, MESSAGES.values(), strict=True):
        shape = shapes.pop(cls.__name__)
        fields = {key: value for key, value in shape["properties"].items() if key != "type"}
        who = "either side" if sender == "both" else f"the {sender}"
        messages[name] = shape | {
            "title": name,
            "description": f"From {who}. {shape['description']}",
            "properties": {"type": {"const": name}, **fields},
            "required": ["type", *(key for key in shape["required"] if key != "type")],
        }
    whole = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$comment": NOTICE,
        "title": "JAC-1.1 text messages",
        "description": "The shapes that jac-proto reads. These are not the standard's own schemas.",
        "oneOf": [{"$ref": f"#/$defs/{name}"} for name in messages],
        "$defs": messages | shapes,
    }
    return json.dumps(whole, indent=2) + "\n"


def _as_read(shape):
    """A null means the default. Orders and spacing that differ between Pythons are evened out."""
    properties = {}
    for name, field in shape["properties"].items():
        default = {"default": field.pop("default")} if "default" in field else {}
        forms = field.get("anyOf", [field])
        if field and name not in shape["required"] and {"type": "null"} not in forms:
            forms.append({"type": "null"})
        forms.sort(key=lambda form: (form.get("type") == "null", form.get("type", "")))
        properties[name] = ({"anyOf": forms} if len(forms) > 1 else field) | default
    summary = " ".join(shape["description"].partition("\n\n")[0].split())
    return shape | {"description": summary, "properties": properties}


def _of_any_shape(field):
    """A field that is only reported: the shape that we write, and then every other."""
    default = {"default": field.pop("default")} if "default" in field else {}
    forms = [form for form in field.get("anyOf", [field]) if form != {"type": "null"}]
    return {
        "anyOf": [*forms, {"description": "Any other shape is read as far as it can be."}]
    } | default


def tables():
    """Every transition table in the core, JAC's first."""
    found = {}
    for module in pkgutil.walk_packages(jac_proto.__path__, "jac_proto."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Table):
                found[value.name] = value
    return [found[name] for name in sorted(found, key=lambda name: (not name.islower(), name))]


def rules():
    """The rows of the message table, by the names that the manual gives them."""
    found = {rule.name: rule for cls, rule in MESSAGES.items() if cls is not ErrorMessage}
    found |= {f"error of scope {scope}": rule for scope, rule in ERRORS.items()}
    return found | {UNKNOWN.name: UNKNOWN}


def dispatch():
    """The message table."""
    lines = [
        "",
        "A session can close in any state. A message from the wrong sender, or in a state that is"
        " not listed here, closes it with error 4902. For a second `session.declare` that is 4002.",
        "",
        "| Message | Sender | Allowed states |",
        "|---|---|---|",
    ]
    for name, rule in rules().items():
        lines.append(f"| {name} | {rule.sender} | {', '.join(rule.moves)} |")
    return lines


def states():
    """A Mermaid diagram for each table."""
    lines = ["# State machines", "", f"{NOTICE} Each diagram is a table that the engine follows."]
    moves = {
        (state, name): after
        for name, rule in rules().items()
        for state, after in rule.moves.items()
        if state != after
    }
    for table in [Table("Session", moves), *tables()]:
        arrows = {}
        for (state, trigger), after in table.moves.items():
            arrows.setdefault((_node(state), _node(after)), []).append(trigger)
        lines += ["", f"## {table.name[0].upper()}{table.name[1:]}", "", "```mermaid"]
        lines += ["stateDiagram-v2", f"    [*] --> {next(iter(arrows))[0]}"]
        lines += [f"    {a} --> {b}: {', '.join(why)}" for (a, b), why in arrows.items()]
        lines.append("```")
        if table.moves is moves:
            lines += dispatch()
    return "\n".join(lines) + "\n"


def _node(state):
    return re.sub(r"\W", "_", getattr(state, "value", state))


PAGES = {"jac-messages.schema.json": schema, "states.md": states}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, make in PAGES.items():
        (FOLDER / name).write_text(make(), "utf-8", newline="\n")
