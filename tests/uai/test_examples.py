import subprocess
import sys
from pathlib import Path

from jac_proto import uai

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def run(name, *words):
    return subprocess.run([sys.executable, EXAMPLES / name, *words], capture_output=True)


def test_the_whole_packet_in_the_manual_is_valid():
    page = (EXAMPLES.parent / "uai.md").read_text("utf-8")
    assert uai.validate(page.split("```json")[1].split("```")[0], None).level == "sealed"


def test_two_agents_complete_an_async_task_over_http():
    done = run("uai_async_task.py")
    assert (done.returncode, done.stderr) == (0, b"")
    lines = done.stdout.decode().splitlines()
    assert lines[0] == "202 accepted uai.intent.response.v1 signed"
    assert lines[-2:] == [
        "200 completed uai.intent.response.v1 signed",
        "{'specimen': 'trilobite-17', 'million_years': 508}",
    ]


def test_another_program_verifies_the_evidence_of_a_jac_turn(tmp_path):
    photo, evidence = tmp_path / "化石.bin", tmp_path / "evidence.json"
    photo.write_bytes(b"ribs" * 1000)
    done = run("uai_jac_evidence.py", photo)
    assert done.returncode == 0, done.stderr.decode()
    report = uai.validate(done.stdout, None)
    assert (report.level, report.packet.body.result["answer"]) == ("sealed", "这张图里是什么?")

    evidence.write_bytes(done.stdout)
    assert run("uai_verify_evidence.py", evidence, photo).returncode == 0
    assert b"not the file" in run("uai_verify_evidence.py", evidence, evidence).stderr
    evidence.write_bytes(done.stdout.replace(b'"stop"', b'"length"'))
    assert b"has changed" in run("uai_verify_evidence.py", evidence, photo).stderr
