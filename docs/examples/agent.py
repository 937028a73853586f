"""An agent that draws charts, asks you first, and keeps its conversation in a file.

pip install pydantic pillow
JAC_API_KEY=secret python agent.py ws://127.0.0.1:8765 chat.json
With `jac-proto serve`, type: /call draw {"chart": {"bars": [3, 9, 4]}}
"""

import io
import json
import os
import sys
import time
from itertools import chain
from pathlib import Path
from threading import Thread

import PIL.Image
from pydantic import BaseModel, Field

from jac_bindings.threads import connect
from jac_proto import ToolCall, ToolContext, TurnError
from jac_proto.responses import image_bytes

url, saved, key = sys.argv[1], Path(sys.argv[2]), os.environ["JAC_API_KEY"]
typed: list[str] = []  # Unlike `input`, a wait for this list can end without taking a line.


class Chart(BaseModel):
    bars: list[int] = Field(min_length=1, max_length=40, description="Heights from 0 to 10")


def draw(chart: Chart):
    """Draw a bar chart, and look at it."""
    picture = PIL.Image.new("RGB", (20 * len(chart.bars), 100), "white")
    for place, height in enumerate(chart.bars):
        picture.paste("teal", (20 * place, 100 - 10 * height, 20 * place + 16, 100))
    picture.save(png := io.BytesIO(), "PNG")
    return f"Drew {len(chart.bars)} bars.", image_bytes(png.getvalue())


def next_line(context: ToolContext | None = None) -> str:
    while not (context and context.cancelled):
        if typed:
            return typed.pop(0) if typed[0] else ""  # The empty string marks the end of the input.
        time.sleep(0.05)
    return ""


def approve(call: ToolCall, context: ToolContext) -> bool:
    print(f"Run {call.name} with {call.arguments}? [y/N]", flush=True)
    return next_line(context).strip() == "y"


def ask(question: str) -> str:
    try:
        return session.ask(question).result().text
    except TurnError as error:
        if not error.overflowed:
            raise
        session.compact()  # Tools that have run are in the summary, and should not run again.
        return session.ask("Go on." if error.partial.tool_calls else question).result().text


keyboard = open(0, closefd=False)  # noqa: SIM115  (A thread in `sys.stdin` can crash Python's exit.)
Thread(target=typed.extend, args=[chain(keyboard, [""])], daemon=True).start()
history = json.loads(saved.read_bytes()) if saved.exists() else None
with connect(url, api_key=key, tools=[draw], approve=approve, history=history) as session:
    while line := next_line():
        try:
            print(ask(line.strip()), flush=True)
        except (KeyboardInterrupt, TurnError) as error:
            print(str(error) or "Cancelled.", flush=True)
        finally:
            (draft := saved.with_suffix(".new")).write_text(json.dumps(session.history))
            draft.replace(saved)  # In one step, so that a crash cannot leave half a file.
