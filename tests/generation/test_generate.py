import subprocess
import sys
import threading
import time

import pytest
import torch
import transformers

from dflash_jax.decoding.continuous import ContinuousDecoder
from dflash_jax.run import writing
from dflash_jax.target.load import Target
from tests.command_line import arguments, invoke, refusal, train
from tests.mock_server import KEY, asked, serving, words, written
from tests.real_templates import CALL, WITH_TOOLS
from tests.tiny_models import chat, make_tokenizer, write_rows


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
    assert (second["messages"], second["source_row"]) == ([*chat("long")["messages"], reply], 3)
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
    output = invoke(*words(server, tmp_path, [WITH_TOOLS]), "generate.history=own").stdout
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
    ("status", "advice", "tries"), [(401, "DFLASH_API_KEY", 1), (503, "failed 3 times", 3)]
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


def test_in_process_it_writes_the_targets_own_answers(tiny, talker, tmp_path):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(talker), make_tokenizer()
    data = write_rows(
        tmp_path / "in.jsonl", [chat("q" * n + "?", "old", "and?") for n in range(12)]
    )
    changes = {"target.model": talker, "data.path": data, "generate.max_new_tokens": 9}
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
    output = train(
        tiny, tmp_path / "run", changes | {"data.path": out, "drafter.window": 64}
    ).stdout
    assert len(rows) == 12 and "data: 100% of" in output and "warning" not in output


@pytest.mark.parametrize("bad", ["0", "2", "4"])
@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_row_that_always_fails_is_skipped_and_asked_again_later(
    server, tmp_path, bad, concurrency
):
    server.fault = lambda body: 500 if body["messages"][0]["content"] == bad else None
    given = *words(server, tmp_path, [chat(f"{n}") for n in range(5)]), "generate.retries=1"
    result = invoke(*given, f"generate.concurrency={concurrency}")
    assert result.exit_code == 0 and f"in.jsonl:{int(bad) + 1}: skipped" in result.stdout
    assert len(written(tmp_path / "out.jsonl")) == 4 and len(asked(server)) == 5
    server.fault = lambda body: None
    assert "wrote 5 of 5" in invoke(*given).stdout and asked(server) == [bad]
    assert [row["source_row"] for row in written(tmp_path / "out.jsonl")] == [1, 2, 3, 4, 5]


def test_answers_that_came_before_the_server_went_down_are_kept(server, tmp_path):
    server.fault = lambda body: 503 if len(server.bodies) > 6 else None
    given = *words(server, tmp_path, [chat(f"{n}") for n in range(40)]), "generate.retries=0"
    assert "The same command resumes" in refusal(*given, "generate.concurrency=1")
    assert len(written(tmp_path / "out.jsonl")) == 6 and len(asked(server)) < 12


def test_only_mended_and_added_rows_are_asked_for(server, tmp_path):
    invoke(*words(server, tmp_path, map(chat, "abc")))
    asked(server)
    invoke(*words(server, tmp_path, map(chat, "Bcad")))
    assert asked(server) == ["B", "d"]
    answers = [row["messages"][1]["content"] for row in written(tmp_path / "out.jsonl")]
    assert answers == ["<B>", "<c>", "<a>", "<d>"]
    assert [row["messages"][0]["content"] for row in written(tmp_path / "out.jsonl.stale")] == ["b"]


@pytest.mark.parametrize(
    ("fields", "reason", "tries"),
    [
        ({"content": None}, "empty_answer", 1),
        ({"content": " \n"}, "empty_answer", 1),
        ({"finish_reason": "content_filter"}, "broken_answer", 1),
        ({"finish_reason": "repetition"}, "broken_answer", 1),
        ({"finish_reason": "abort"}, "server_error", 3),
    ],
)
def test_no_broken_answer_is_stored(server, tmp_path, fields, reason, tries):
    server.odd = {"b": fields}
    given = *words(server, tmp_path, map(chat, "ab")), "generate.retries=2"
    assert f"in.jsonl:2: skipped ({reason})" in invoke(*given, "generate.concurrency=1").stdout
    assert len(written(tmp_path / "out.jsonl")) == 1
    assert sum(body["messages"][0]["content"] == "b" for body in server.bodies) == tries


def test_the_line_ends_that_vllm_leaves_around_reasoning_are_not_doubled(server, tmp_path):
    server.odd = {"a": {"reasoning": "\nR\n", "content": "\n\nA\n"}}
    invoke(*words(server, tmp_path, [chat("a")]))
    answer = written(tmp_path / "out.jsonl")[0]["messages"][1]
    assert (answer["reasoning_content"], answer["content"]) == ("R", "A\n")


def test_a_later_turn_that_is_refused_has_the_servers_reason_and_is_asked_again(server, tmp_path):
    server.fault = lambda body: 400 if len(body["messages"]) > 1 else None
    given = words(server, tmp_path, [{"turns": ["a", "b"]}])
    assert (
        "in.jsonl:1: ends early (refused): the server answers status 400" in invoke(*given).stdout
    )
    server.fault, server.bodies = lambda body: None, []
    invoke(*given)
    [row] = written(tmp_path / "out.jsonl")
    assert len(server.bodies) == 1 and row["messages"][3]["content"] == "<a/<a>/b>"


def test_requests_leave_nothing_to_the_servers_defaults(server, tmp_path):
    def requests(name, *settings):
        (tmp_path / name).mkdir()
        server.bodies = []
        invoke(*words(server, tmp_path / name, [{"turns": ["a", "b"]}] * 3), *settings)
        return server.bodies

    neutral = {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
        "repeat_penalty": 1,
    }
    greedy = requests("greedy", "data.template_args={effort: low}")[0]
    assert neutral.items() <= greedy.items() and greedy["chat_template_kwargs"] == {"effort": "low"}
    runs = [requests(f"{n}", "generate.temperature=1", f"train.seed={n // 2}") for n in range(3)]
    assert (neutral | {"top_p": 1, "top_k": -1}).items() <= runs[0][0].items()
    first, again, other = ({body["seed"] for body in bodies} for bodies in runs)
    assert len(first) == 6 and first == again and not first & other


@pytest.mark.parametrize("retries", [0, 2])
def test_servers_share_the_rows_and_take_over_those_of_one_that_dies(server, tmp_path, retries):
    given = words(server, tmp_path, [chat(f"{n}") for n in range(60)])
    with serving() as dying, serving() as other:
        server.fault = other.fault = lambda body: time.sleep(0.01)
        dying.fault = lambda body: 503 if len(dying.bodies) > 2 else None
        more = "--server", dying.url, "--server", other.url, f"generate.retries={retries}"
        result = invoke(*given, *more, "generate.concurrency=4")
    answers = [row["messages"][1]["content"] for row in written(tmp_path / "out.jsonl")]
    assert answers == [f"<{n}>" for n in range(60)] and "skipped" not in result.stdout
    assert server.bodies and other.bodies and len(server.bodies) + len(other.bodies) >= 58
    assert len(dying.bodies) > 2


def test_replicas_share_the_rows_and_write_what_one_would(talker, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "in.jsonl", [chat(f"{n}?", "old", "and?") for n in range(9)])
    given = "generate", "--target", talker, "--data", data, "generate.temperature=1"
    given += "generate.max_new_tokens=6", "generate.concurrency=2"
    invoke(*given, "--out", tmp_path / "one.jsonl")
    users, add = [], ContinuousDecoder.add
    monkeypatch.setattr(writing, "gpus_for_writing", lambda *_: [[], [0], [1]])
    monkeypatch.setattr(
        Target, "load", lambda info, _, dtype, load=Target.load: load(info, [], dtype)
    )
    monkeypatch.setattr(
        ContinuousDecoder,
        "add",
        lambda self, r: (users.extend([self] * bool(r.owner)), add(self, r))[1],
    )
    assert "answers: 3 x continuous" in invoke(*given, "--out", tmp_path / "three.jsonl").stdout
    assert [users.count(decoder) for decoder in set(users)] == [6, 6, 6]
    assert written(tmp_path / "three.jsonl") == written(tmp_path / "one.jsonl")
