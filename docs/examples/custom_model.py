"""A model that thinks, calls the client's tool and sends a file. One port serves both protocols.

JAC_API_KEY=secret python custom_model.py 8765
JAC_API_KEY=secret jac-proto ask ws://127.0.0.1:8765 Triassic --files inbox
JAC_API_KEY=secret jac-proto ask http://127.0.0.1:8765 Triassic
"""

import os
import sys

from jac_bindings.threads import serve
from jac_proto import ModelError, ModelRequest, SendFile, Thinking, ToolCall, ToolResult, Usage

KNOWN = {"Triassic": "Coelophysis, Plateosaurus", "Jurassic": "Allosaurus, Stegosaurus"}


def curator(request: ModelRequest):
    """Called once for each reply, so again after the client has answered a tool call."""
    era, last = request.message.text.strip(), request.conversation[-1]
    if isinstance(last, ToolResult):
        if last.is_error:
            raise ModelError(f"the search failed: {last.output}")
        fossils = last.output
    elif any(tool.name == "search_fossil" for tool in request.tools):
        yield Thinking("The client has a catalogue, so I will ask it.")
        yield ToolCall("search_fossil", {"era": era})
        yield Usage(input_tokens=1, output_tokens=11, thinking_tokens=10)
        return
    else:
        fossils = KNOWN.get(era, "none that I know")
    yield f"Fossils of the {era}: "
    yield fossils
    if request.takes_files:
        yield SendFile(fossils.encode(), name="fossils.txt")
    yield Usage(input_tokens=1, output_tokens=4 + len(fossils.split()))


with serve(curator, port=int(sys.argv[1]), keys=os.environ["JAC_API_KEY"]) as server:
    print("listening on", server.url, flush=True)
    server.wait()
