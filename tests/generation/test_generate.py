import http.server
import json
import subprocess
import sys
import threading
import time

import pytest
import torch
import transformers

from dflash_jax.generation import server as client
from tests.commands import arguments, invoke, refusal, train
from tests.data.test_templates import CALL, WITH_TOOLS
from tests.tiny_models import chat, make_tokenizer, write_rows

KEY = "sk-very-secret"


class Server(http.server.ThreadingHTTPServer):
    """Answers with the history that it was given, unless `fault(body)` gives a status."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.bodies, self.fault, self.extra = [], lambda body: None, {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        said = "/".join(message["content"] for message in body["messages"])
        message = {
            "role": "assistant",
            "content": f"<{said}>",
            "reasoning": "hm",
            **self.server.extra,
        }
        reply = {
            "choices": [
                {"message": message, "finish_reason": "length" if "long" in said else "stop"}
            ]
        }
        status = self.server.fault(body)
        self.send_response(status or 200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"error": self.headers["Authorization"]} if status else reply).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(client, "FIRST_WAIT", 0.01)
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def words(server, folder, rows=None):
    data = write_rows(folder / "in.jsonl", rows) if rows else folder / "in.jsonl"
    url = f"http://127.0.0.1:{server.server_port}/v1"
    return [
        "generate",
        "--target",
        "served",
        "--data",
        data,
        "--out",
        folder / "out.jsonl",
        "--server",
        url,
    ]


def written(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_turn_is_answered_behind_the_new_history(server, tmp_path):
    rows = [chat("a", "old", "b", "old"), {"text": "no chat"}, {"prompt": "long"}]
    result = invoke(
        *words(server, tmp_path, rows), "data.thinking=false", "generate.temperature=0.5"
    )
    first, second = written(tmp_path / "out.jsonl")
    assert [m["content"] for m in first["messages"]] == ["a", "<a>", "b", "<a/<a>/b>"]
    reply = {
        "role": "assistant",
        "content": "<long>",
        "reasoning_content": "hm",
        "finish_reason": "length",
    }
    assert second == {"messages": [*chat("long")["messages"], reply], "source_row": 3}
    assert (
        "in.jsonl:2: skipped (not_a_chat)" in result.stdout
        and "1 chats have an answer cut" in result.stdout
    )
    sent = server.bodies[-1]
    assert (sent["path"], sent["key"], sent["model"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        "served",
    )
    assert sent["temperature"] == 0.5 and sent["chat_template_kwargs"]["enable_thinking"] is False


@pytest.mark.parametrize(("calls", "turns"), [([CALL | {"id": "new"}], 4), (None, 2)])
def test_tool_results_are_kept_only_behind_the_same_call(server, tmp_path, calls, turns):
    server.extra = {"tool_calls": calls}
    output = invoke(*words(server, tmp_path, [WITH_TOOLS])).stdout
    assert ("1 chats end early" in output) == (not calls)
    [row] = written(tmp_path / "out.jsonl")
    assert len(row["messages"]) == turns and row["tools"] == server.bodies[0]["tools"]
    assert not calls or server.bodies[1]["messages"][1]["tool_calls"] == [CALL]


def test_requests_run_side_by_side_and_passing_faults_are_retried(server, tmp_path):
    together, faults = threading.Barrier(4, timeout=20), iter([429, 503, 500, 429])

    def fault(body):
        if status := next(faults, None):
            together.wait()
        return status or (400 if body["messages"][0]["content"] == "5" else None)

    server.fault = fault
    result = invoke(
        *words(server, tmp_path, [chat(f"{n}") for n in range(8)]), "generate.concurrency=4"
    )
    assert [row["source_row"] for row in written(tmp_path / "out.jsonl")] == [1, 2, 3, 4, 5, 7, 8]
    assert not together.broken and len(server.bodies) == 12
    assert "in.jsonl:6: skipped (refused)" in result.stdout and KEY not in result.output


@pytest.mark.parametrize(
    ("status", "advice", "tries"), [(401, "OPENAI_API_KEY", 1), (503, "failed 3 times", 3)]
)
def test_a_lasting_fault_stops_it_and_never_shows_the_key(server, tmp_path, status, advice, tries):
    server.fault = lambda body: status
    line = refusal(*words(server, tmp_path, [chat("a")]), "generate.retries=2")
    assert advice in line and "[key]" in line and len(server.bodies) == tries
    assert all(
        KEY not in text for text in [line, *(path.read_text() for path in tmp_path.iterdir())]
    )


def test_after_kills_no_row_is_lost_or_doubled(server, tmp_path):
    server.fault = lambda body: time.sleep(0.02)
    given, out = words(server, tmp_path, [chat(f"{n}") for n in range(200)]), tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "dflash_jax", *given, "generate.concurrency=4"]
    for lines in (10, 60):
        with subprocess.Popen(command) as run:
            while not out.exists() or out.read_bytes().count(b"\n") < lines:
                assert run.poll() is None
                time.sleep(0.005)
            run.kill()
        out.write_bytes(out.read_bytes()[:-7])
    assert invoke(*given).exit_code == invoke(*given).exit_code == 0
    assert [row["messages"][1]["content"] for row in written(out)] == [f"<{n}>" for n in range(200)]


def test_no_file_of_another_making_is_touched(server, tmp_path):
    given = words(server, tmp_path, [chat("a")])
    assert "is the data itself" in refusal(*given, "--out", tmp_path / "in.jsonl")
    assert "is not from `generate`" in refusal(
        *given, "--out", write_rows(tmp_path / "mine.jsonl", [1])
    )
    assert (tmp_path / "mine.jsonl").read_text() == "1\n" and invoke(*given).exit_code == 0
    assert "was begun with other" in refusal(*given, "generate.temperature=1")


def test_in_process_it_writes_the_targets_own_answers(tiny, tmp_path):
    # A head that can only say printable ASCII, so that answers survive being text.
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny / "model"),
        make_tokenizer(),
    )
    model.lm_head.weight.data[95:] = model.lm_head.weight.data[:3] = 0
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    data = write_rows(
        tmp_path / "in.jsonl", [chat("q" * n + "?", "old", "and?") for n in range(12)]
    )
    changes = {"target.model": tmp_path / "model", "data.path": data, "generate.max_new_tokens": 9}
    assert (
        invoke(
            "generate", *arguments(tiny, tmp_path / "run", changes), "generate.concurrency=5"
        ).exit_code
        == 0
    )

    rows = written(out := tmp_path / "run" / "generated.jsonl")
    for messages in (rows[0]["messages"], rows[7]["messages"]):
        for turn in (1, 3):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)[
                "input_ids"
            ]
            own = model.generate(torch.tensor([prompt]), max_new_tokens=9)[0, len(prompt) :]
            assert (messages[turn]["content"], messages[turn]["finish_reason"]) == (
                tokenizer.decode(own),
                "length",
            )
    output = train(tiny, tmp_path / "run", changes | {"data.path": out}).stdout
    assert len(rows) == 12 and "data: 100% of" in output and "warning" not in output
