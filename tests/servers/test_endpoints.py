"""Keys and prompts go only where they were sent, and a bad server costs no job."""

import threading
import time

import pytest

from dflash_jax.config.keys import build
from dflash_jax.data.records import Records
from dflash_jax.data.sources import Dataset
from dflash_jax.generation.deadline import Deadline
from dflash_jax.generation.job import answering
from dflash_jax.generation.server import Servers
from dflash_jax.servers import hedging
from dflash_jax.servers.endpoints import Endpoints
from tests.command_line import invoke, refusal
from tests.mock_server import KEY, serving, words, written
from tests.tiny_models import chat

ROWS = [chat(f"{n}") for n in range(30)]


def test_only_a_key_that_is_meant_for_the_server_is_sent(server, tmp_path, monkeypatch):
    monkeypatch.delenv("DFLASH_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.fault = lambda body: None if server.bodies[-1]["key"] else 401
    given = words(server, tmp_path, [chat("a")])
    assert "Only a key in DFLASH_API_KEY is sent, and there is none" in refusal(*given)
    assert invoke(*given, "generate.key_variable=OPENAI_API_KEY").exit_code == 0
    assert [body["key"] for body in server.bodies] == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_never_goes_through_a_proxy(server, tmp_path, monkeypatch, host):
    server.url = server.url.replace("127.0.0.1", host)
    with serving() as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:9")
        assert invoke(*words(server, tmp_path, [chat("a")])).exit_code == 0
    assert server.bodies and not proxy.bodies


def test_a_proxy_that_cannot_be_used_is_named_before_anything_is_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "gopher://127.0.0.1:9")
    with pytest.raises(ValueError, match="the proxy in ALL_PROXY"):
        Servers(build({"generate.server": "http://server.invalid/v1"}))


@pytest.mark.parametrize(
    "word",
    [
        "generate.server=http://me:hunter2@localhost:8000",
        "target.servers=[http://localhost:1, 'http://localhost:2/v1?key=hunter2']",
        "generate.key_variable=sk-hunter2",
        "generate.key_variable=hf_hunter2",
    ],
)
def test_a_secret_among_the_settings_is_refused_and_not_shown(tiny, tmp_path, word):
    given = "--target", tiny / "model", "--data", tiny / "chats.jsonl", "--out", tmp_path
    line = refusal("train", *given, word)
    assert word.partition("=")[0] in line and "hunter2" not in line and not [*tmp_path.iterdir()]


@pytest.mark.parametrize("status", [400, 401, 404, None])
def test_a_server_that_is_of_no_use_is_named_and_set_aside(server, tmp_path, status):
    with serving() as bad:
        bad.fault, bad.top, bad.extra = lambda body: status, {"model": "other"}, {"content": "!"}
        result = invoke(
            *words(bad, tmp_path, ROWS), "--server", server.url, "generate.concurrency=1"
        )
    answers = [row["messages"][1]["content"] for row in written(tmp_path / "out.jsonl")]
    assert answers == [f"<{n}>" for n in range(30)] and len(bad.bodies) < 10
    assert bad.url in result.stdout and "set aside" in result.stdout


def test_a_server_is_named_once_when_it_has_failed_three_times_in_a_row(server, caplog):
    """One request at a time: among threads, the order of its replies would be chance."""
    body, warnings = {"messages": [{"role": "user", "content": "a"}]}, []
    with serving() as failing:
        pair = Endpoints(build({"generate.server": f"{failing.url},{server.url}"}).generate)
        with pair:
            _, healthy = pair
            for status in (503, 503, None, 503, 503, 503, 503):
                failing.fault = lambda body, status=status: status
                reply = pair.retrying(lambda to: to.post("chat/completions", body), [healthy])
                assert reply.is_success
                warnings.append([r.message for r in caplog.records if r.levelname == "WARNING"])
    assert [len(so_far) for so_far in warnings] == [0, 0, 0, 0, 0, 1, 1]
    [warning] = warnings[-1]
    assert warning.startswith(f"{failing.url}: status 503") and "to the other servers" in warning


def test_a_lone_server_of_another_model_is_refused(server, tmp_path):
    server.top = {"model": "other"}
    assert "answers as other, not as served" in refusal(*words(server, tmp_path, ROWS))
    assert not written(tmp_path / "out.jsonl")


def test_a_reply_that_is_nested_too_deep_gets_one_line(server, tmp_path):
    server.raw = b"[" * 100_000
    assert "Is it the API?" in refusal(*words(server, tmp_path, ROWS[:1]))


@pytest.fixture
def frozen():
    thaw = threading.Event()
    with serving() as running:
        running.fault = lambda body: thaw.wait(60) and None
        yield running
        thaw.set()


def test_the_rows_of_a_frozen_server_go_to_another(server, frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(hedging, "LEAST_PATIENCE", 0.1)
    invoke(*words(frozen, tmp_path, ROWS), "--server", server.url, "generate.concurrency=2")
    assert len(written(tmp_path / "out.jsonl")) == len(server.bodies) == 30 and frozen.bodies


def test_a_deadline_does_not_wait_for_a_frozen_server(server, tmp_path):
    """The second turn's request freezes, and then the clock jumps past the deadline."""
    thaw, late = threading.Event(), []
    server.fault = lambda body: len(body["messages"]) > 1 and (late.append(1), thaw.wait(60))[0]
    config = build({"target.model": "m", "generate.server": server.url})
    deadline = Deadline(time.monotonic() + 100, lambda: time.monotonic() + 200 * len(late))
    data = Dataset((Records([{"turns": ["a", "b"]}]),))
    with answering(config, data, tmp_path / "out.jsonl") as job:
        list(job.write(Servers(config), deadline))
    thaw.set()
    assert [m["content"] for m in written(tmp_path / "out.jsonl")[0]["messages"]] == ["a", "<a>"]
