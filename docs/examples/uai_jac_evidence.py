"""Records a JAC turn and the digest of its file in a sealed UAI-1 packet, on stdout.

    python uai_jac_evidence.py FILE > evidence.json
    python uai_verify_evidence.py evidence.json FILE

It starts its own server on loopback, with the scripted `echo` model.
"""

import sys
import tempfile
import time

from jac_bindings.models import echo
from jac_bindings.threads import connect, serve
from jac_proto import uai

QUESTION = "这张图里是什么?"
ANALYST = uai.Author(uai.Party("agent", "analyst"), model_id="echo")
ARCHIVE = uai.Author(uai.Party("service", "archive"))

body = uai.IntentRequest(intent="describe", subject="specimen", parameters={"question": QUESTION})
request = ARCHIVE.packet(ANALYST.party, body, time.time())

with (
    tempfile.TemporaryDirectory() as folder,
    serve(echo, port=0, files=folder) as server,
    connect(server.ws_url, api_key=server.key) as session,
):
    upload = session.send_file(sys.argv[1])
    turn = session.ask(QUESTION, attachments=[upload]).result()

result = {
    "answer": turn.text,
    "finish_reason": turn.finish_reason,
    "output_tokens": turn.usage.output_tokens,
    # Both ends of the transfer computed this digest, and they agreed.
    "file": {"name": upload.file.name, "digest": f"sha256:{upload.file.sha256}"},
}
sys.stdout.buffer.write(uai.encode(ANALYST.result(request, result, time.time()), "keyed"))
