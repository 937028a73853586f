"""Runs other people's clients and servers against ours, on loopback, and prints a table.

It needs a Unix, and a folder in which they have been installed:

    npm install --prefix codex @openai/codex@0.177
    python -m venv agents && agents/bin/pip install openai-agents "pydantic-ai-slim[openai]"
    python -m venv microsoft && microsoft/bin/pip install agent-framework-openai openai
    micromamba create -y -p ./llama -c conda-forge "llama.cpp=9222=cpu*"
    micromamba create -y -p ./ollama -c conda-forge "ollama=0.24.0=cpu*"
    # Put the *.json files and model.safetensors of HuggingFaceTB/SmolLM2-360M-Instruct in smol/.

    python -m tests.manual.real_software FOLDER [codex] [frameworks] [stored] [servers]
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path

from jac_bindings.models import Upstream
from jac_bindings.threads import Responses, connect, serve
from jac_proto import JacError, ModelError
from jac_proto.model import Image, Message, ToolCall, ToolResult
from jac_proto.responses import TextDelta
from tests.commands import serving
from tests.manual.real_sdks import CALL, COUNT, COUNTED, PDF

KEY = "a-key-for-this-run"
# Nothing of the user's environment reaches these programs: no real key, proxy or setting.
ENVIRONMENT = {"PATH": os.environ["PATH"], "JAC_API_KEY": KEY, "OMP_NUM_THREADS": "1"}

CODEX_CONFIG = """\
model = "{model}"
model_provider = "jac"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none" }}

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
unbounded_connection_retries = false

[model_providers.jac]
name = "jac"
base_url = "http://127.0.0.1:{port}/v1"
env_key = "JAC_API_KEY"
wire_api = "responses"
supports_websockets = {websocket}
"""
# The model's own chat template has no tools, so each server gets one in its own language. So small
# a model calls a tool only after examples, which both templates put before the conversation.
EXAMPLES = "".join(
    f"<|im_start|>user\nWhich drawer holds the {fossil}?<|im_end|>\n<|im_start|>assistant\n"
    f'<tool_call>{{"name": "find_drawer", "arguments": {{"fossil": "{fossil}"}}}}</tool_call>'
    f"<|im_end|>\n<|im_start|>tool\nDrawer {drawer}<|im_end|>\n"
    f"<|im_start|>assistant\nThe {fossil} is in drawer {drawer}.<|im_end|>\n"
    for fossil, drawer in (("crinoid", 12), ("belemnite", 305), ("coral", 68))
)
OLLAMA_MODELFILE = """\
FROM ./smol
PARAMETER stop <|im_end|>
PARAMETER num_thread 1
TEMPLATE \"""{{ if .Tools }}<|im_start|>system
Use these tools: {{ .Tools }}<|im_end|>
EXAMPLES{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>\
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
\"""
""".replace("EXAMPLES", EXAMPLES)
LLAMA_TEMPLATE = """\
{% if tools %}<|im_start|>system
Use these tools: {{ tools | tojson }}<|im_end|>
EXAMPLES{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>\
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""".replace("EXAMPLES", EXAMPLES)
SAMPLING = {"temperature": 0, "max_output_tokens": 60}
QUESTION = "What is the capital of France?"
TOOL_QUESTION = "Which drawer holds the trilobite?"
COMMAND = "echo fossil-$((6*7))"  # Its output is nowhere in the prompt.


class Scripted:
    """A plain model that calls a tool when told to, and says what it was given."""

    name = "scripted"

    def __init__(self):
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        last, names = request.conversation[-1], [tool.name for tool in request.tools]
        if isinstance(last, ToolResult) or request.attachments:
            parts = last.content if isinstance(last, Message) else (last.output, *last.attachments)
            yield "I got " + " ".join(map(describe, parts))
        elif last.text == "overflow":
            raise ModelError("too much input", status=400, code="context_length_exceeded")
        elif last.text.startswith("/call"):
            yield ToolCall(last.text.split()[1])
        elif shell := [name for name in names if name.endswith("exec_command")]:
            yield ToolCall(shell[0], {"cmd": COMMAND})
        else:  # Codex gives its newest models one tool, which runs JavaScript.
            (script,) = [name for name in names if name.endswith("exec")]
            code = f"text(await tools.exec_command({json.dumps({'cmd': COMMAND})}))"
            yield ToolCall(script, {"input": code})


def describe(part):
    if isinstance(part, str):
        return part
    return f"[{part.url[:14]}]" if isinstance(part, Image) else f"[{part.mime}, {part.size} bytes]"


@contextlib.contextmanager
def ours(model, through_gateway):
    """Gives the port of a server for `model`, or of a gateway in front of that."""
    with serve(model, port=0, keys=KEY) as server:
        if not through_gateway:
            yield server.port
            return
        upstream = Upstream(f"http://127.0.0.1:{server.port}", model.name, KEY)
        with serve(upstream, port=0, keys=KEY) as gateway:
            yield gateway.port


def place(through_gateway):
    return "through the gateway" if through_gateway else "against `serve`"


def run(command, **options):
    options.setdefault("env", ENVIRONMENT)
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(command, timeout=300, check=False, **pipes, **options)


def codex(folder):
    def ask(prompt, name, websocket, through_gateway):
        model = Scripted()
        with ours(model, through_gateway) as port, tempfile.TemporaryDirectory(dir=folder) as home:
            config = CODEX_CONFIG.format(model=name, port=port, websocket=json.dumps(websocket))
            Path(home, "config.toml").write_text(config)
            Path(home, "work").mkdir()
            command = [folder / "codex/node_modules/.bin/codex", "exec", "--skip-git-repo-check"]
            env = ENVIRONMENT | {"HOME": home, "CODEX_HOME": home}
            done = run([*command, prompt], cwd=Path(home, "work"), env=env)
        # Codex falls back to HTTP by itself, but it marks what it sends over a WebSocket.
        marks = {"x-codex-ws" in str(asked.raw.get("client_metadata")) for asked in model.requests}
        smooth = marks == {websocket} and "Reconnecting" not in done.stderr
        return done, smooth, len(model.requests)

    cases = [
        ("local-model", False),
        *[(m, True) for m in ("local-model", "gpt-5.5", "gpt-6.3-astra")],
    ]
    for websocket in (False, True):
        transport = "WebSocket" if websocket else "HTTP"
        for name, through_gateway in cases:
            done, smooth, _ = ask("Run it.", name, websocket, through_gateway)
            what = (
                f"A turn with a tool call as `{name}`, over {transport}, {place(through_gateway)}"
            )
            yield "Codex CLI", what, smooth and "fossil-42" in done.stdout, done.stderr
        for through_gateway in (False, True):
            done, smooth, asked = ask("overflow", "local-model", websocket, through_gateway)
            said = re.search("too much input|context window", done.stderr)
            what = f"An overflow is reported at once, over {transport}, {place(through_gateway)}"
            yield "Codex CLI", what, bool(smooth and said and asked == 1), done.stderr


def frameworks(folder):
    script = Path(__file__).with_name("real_sdks.py")
    for name in ("openai-agents", "pydantic-ai"):
        for through_gateway in (False, True):
            with ours(Scripted(), through_gateway) as port:
                url = f"http://127.0.0.1:{port}/v1"
                done = run([folder / "agents/bin/python", "-I", script, name, url])
            image, file = json.loads(done.stdout or '["", ""]')
            log, where = done.stdout + done.stderr, place(through_gateway)
            yield name, f"A tool returns an image, {where}", "[data:image/png]" in image, log
            yield (
                name,
                f"A file is sent, {where}",
                f"[application/pdf, {len(PDF)} bytes]" in file,
                log,
            )


def remembering(request):
    """A model that counts slowly, calls a tool, or repeats all that the client has told it."""
    last = request.conversation[-1]
    if isinstance(last, Message) and last.text == COUNT:
        for number in COUNTED.split():
            time.sleep(0.1)
            yield f"{number} "
    elif isinstance(last, Message) and last.text == CALL:
        yield ToolCall(CALL.split()[1])
    else:
        yield " | ".join(
            item.output if isinstance(item, ToolResult) else item.text
            for item in request.conversation
            if isinstance(item, ToolResult) or (isinstance(item, Message) and item.role == "user")
        )


def stored(folder):
    """Runs clients against the command with its default store, and kills that when they say."""
    script, port = Path(__file__).with_name("real_sdks.py"), free_port()
    url = f"http://127.0.0.1:{port}/v1"
    env = ENVIRONMENT | {"OPENAI_BASE_URL": url, "OTEL_SDK_DISABLED": "true"}
    env |= {"ENABLE_INSTRUMENTATION": "false", "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(serve(remembering, port=0, keys=KEY))
        state = stack.enter_context(tempfile.TemporaryDirectory())

        def start():
            words = ["--port", port, "--upstream", upstream.url, "--model", "scripted"]
            settings = {"JAC_API_KEY": KEY, "JAC_UPSTREAM_KEY": KEY, "XDG_STATE_HOME": state}
            return stack.enter_context(serving(*words, stderr=subprocess.DEVNULL, **settings))

        server = start()
        for name in ("openai", "agent-framework"):
            command = [folder / "microsoft/bin/python", "-I", script, name, url]
            with subprocess.Popen(command, env=env, cwd=state, **pipes) as client:
                for line in client.stdout:
                    if line == "restart\n":
                        server.process.kill()
                        server.process.wait()
                        server = start()
                        print(file=client.stdin, flush=True)
                    else:
                        what, got, expected = json.loads(line)
                        yield name, what, got == expected, line
            if client.returncode:
                yield name, "Runs to its end", False, ""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, ready_url, env):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), direct.open(ready_url):
                    break
                time.sleep(0.3)
            else:
                log.seek(0)
                sys.exit(f"{command[0]} did not start:\n{log.read()}")
            yield
        finally:
            process.terminate()


def servers(folder):
    host = f"127.0.0.1:{free_port()}"
    env = ENVIRONMENT | {"HOME": str(folder / "home"), "OLLAMA_HOST": host}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "1024"}
    (folder / "home").mkdir(exist_ok=True)
    ollama = folder / "ollama/bin/ollama"
    with running([ollama, "serve"], f"http://{host}", env):
        (folder / "Modelfile").write_text(OLLAMA_MODELFILE)
        create = [ollama, "create", "smol", "--quantize", "q8_0", "-f", folder / "Modelfile"]
        run(create, env=env).check_returncode()
        shown = run([ollama, "show", "smol", "--modelfile"], env=env).stdout
        yield from converse("Ollama", f"http://{host}", refuses_overflow=False)
    weights = re.search(r"^FROM (.*)", shown, re.MULTILINE)[1]
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [folder / "llama/bin/llama-server", "-m", weights, "--port", str(port), "--offline"]
    command += ["-c", "1024", "-np", "1", "-t", "1", "--jinja"]
    command += ["--chat-template", LLAMA_TEMPLATE]
    with running(command, f"{url}/health", env):
        yield from converse("llama.cpp", url, refuses_overflow=True)


def converse(name, url, refuses_overflow):
    def responses(base, question, tools=(), **options):
        with Responses(base, **options) as client:
            stream = client.run(model="smol", input=question, tools=tools, **SAMPLING)
            return "".join(event.delta for event in stream if isinstance(event, TextDelta))

    def jac(base, *questions, tools=()):
        with connect(base, api_key=KEY, tools=tools) as session:
            return [session.ask(question).result().text for question in questions][-1]

    def answers(ask):
        text = ask(QUESTION)
        return "Paris" in text, text

    def calls_a_tool(ask):
        calls, drawer = [], next(drawers)

        def find_drawer(fossil: str) -> str:
            """Find the drawer that holds a fossil."""
            calls.append(fossil)
            return f"Drawer {drawer}"

        text = ask(TOOL_QUESTION, tools=[find_drawer])
        return calls == ["trilobite"] and str(drawer) in text, f"{calls} {text}"

    def remembers(ask):
        text = ask(f"My name is Rexford. {QUESTION}", "What is my name?")
        return "Rexford" in text, text

    def survives_overflow(base):
        with connect(base, api_key=KEY) as session:
            try:
                session.ask("Bones and more bones. " * 400).result()
            except JacError as error:
                print(f"  {name} on too much input: {error}", file=sys.stderr)
            else:
                if refuses_overflow:
                    return False, "the overflow was not reported"
            return answers(lambda question: session.ask(question).result().text)

    # Each check has its own number, which the model can learn only from the tool's result.
    drawers = itertools.count(471)
    upstream = Upstream(url, "smol", options=SAMPLING)
    with serve(upstream, port=0, keys=KEY) as gateway:
        http, ws = (f"{scheme}://127.0.0.1:{gateway.port}" for scheme in ("http", "ws"))
        over_http = partial(responses, http, api_key=KEY)
        routes = {
            "directly": partial(responses, url),
            "through the gateway, over HTTP": over_http,
            "through the gateway, over WebSocket": partial(over_http, websocket=True),
            "through the gateway, over JAC": partial(jac, ws),
        }
        checks = [
            *[(f"Answers, {route}", answers, ask) for route, ask in routes.items()],
            *[(f"Calls a tool, {route}", calls_a_tool, ask) for route, ask in routes.items()],
            ("A JAC session's second turn remembers the first", remembers, partial(jac, ws)),
            ("A JAC session goes on after an overflow", survives_overflow, ws),
        ]
        for what, check, argument in checks:
            try:
                passed, log = check(argument)
            except JacError as error:
                passed, log = False, repr(error)
            yield name, what, passed, log


def main():
    groups = {group.__name__: group for group in (codex, frameworks, stored, servers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(groups)}")
    args = parser.parse_args()
    print("| Program | Check | Result |\n|---|---|---|")
    failed = False
    for name in args.groups or groups:
        for program, what, passed, log in groups[name](args.folder.resolve()):
            print(f"| {program} | {what} | {'Passes' if passed else 'FAILS'} |", flush=True)
            if not passed:
                failed = True
                print(log[-2000:], file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
