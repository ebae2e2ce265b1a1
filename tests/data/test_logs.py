"""Request logs, as gateways and batch jobs save them, against the chats that they stand for."""

import json
import random

import pytest

from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.prepare import fingerprint_of, open_store
from dflash_jax.data.prompts import read_turns
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import find_data
from dflash_jax.errors import UserError
from tests.real_templates import TOOLS, encoder_of
from tests.tiny_models import chat, write_rows


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "lookup", "arguments": arguments}}


def completion(message, reason="stop"):
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {"id": "r", "object": "chat.completion", "model": "shop", "choices": [choice]}


def text(kind, words):
    return [{"type": kind, "text": words}]


FUNCTION, CITY = TOOLS[0]["function"], {"city": "Oslo"}
HISTORY = [said("system", "S"), said("user", "Q"), said("assistant", "", tool_calls=[call(CITY)])]
HISTORY += [said("tool", "T", tool_call_id="c1")]
EXPECTED = Chat([*HISTORY, said("assistant", "A", reasoning_content="R")], TOOLS)

CALLED = said("assistant", None, tool_calls=[call(json.dumps(CITY))])
ASKED = {"model": "shop", "messages": [*HISTORY[:2], CALLED, HISTORY[3]], "tools": TOOLS, "n": 1}
ANSWERED = completion(said("assistant", "A", reasoning_content="R", refusal=None), None)
ITEMS = [
    {"type": "message", "role": "user", "content": text("input_text", "Q")},
    {"type": "function_call", "call_id": "c1", "name": "lookup", "arguments": json.dumps(CITY)},
    {"type": "function_call_output", "call_id": "c1", "output": "T"},
]
INPUT = {"instructions": "S", "input": ITEMS, "tools": [{"type": "function", **FUNCTION}]}
OUTPUT = [
    {
        "type": "reasoning",
        "summary": text("summary_text", "x"),
        "content": text("reasoning_text", "R"),
    },
    {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": text("output_text", "A"),
    },
]
RESPONSE = {
    "id": "r2",
    "object": "response",
    "status": "completed",
    "error": None,
    "output": OUTPUT,
}
MESSAGES = {
    "system": text("text", "S"),
    "messages": [
        said("user", "Q"),
        said("assistant", [{"type": "tool_use", "id": "c1", "name": "lookup", "input": CITY}]),
        said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "T"}]),
    ],
    "tools": [{"name": "lookup", "description": "finds", "input_schema": FUNCTION["parameters"]}],
}
THOUGHT = {"type": "thinking", "thinking": "R", "signature": "s"}
MESSAGE = said("assistant", [THOUGHT, *text("text", "A")], type="message", stop_reason="end_turn")
LITELLM = {"call_type": "acompletion", "status": "success", "response_cost": 0.1, "error_str": None}
FORMS = {
    "chat": {"request": ASKED, "response": ANSWERED, "latency_ms": 5},
    "chat, flat": ASKED | {"response": ANSWERED},
    "chat, as text": {"request_body": json.dumps(ASKED), "response_body": json.dumps(ANSWERED)},
    "chat, with HTTP": {
        "request": {"body": ASKED},
        "response": {"status_code": 200, "body": ANSWERED},
    },
    "responses": {"request": INPUT, "response": RESPONSE},
    "responses, flat": INPUT | {"output": OUTPUT},
    "messages": {"request": MESSAGES, "response": MESSAGE},
    "LiteLLM": LITELLM
    | {"messages": ASKED["messages"], "response": ANSWERED, "model_parameters": {"tools": TOOLS}},
    "LiteLLM's table": LITELLM
    | {
        "messages": "{}",
        "proxy_server_request": json.dumps(ASKED),
        "response": json.dumps(ANSWERED),
    },
    "Bedrock's batch": {"recordId": "1", "modelInput": MESSAGES, "modelOutput": MESSAGE},
}


@pytest.mark.parametrize("row", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_same_chat(row):
    assert (forms := Forms()).example_of(row) == EXPECTED and not forms.unused


def test_columns_take_paths():
    row = {"a": {"turns": ASKED["messages"], "fs": json.dumps(TOOLS)}, "b": [{"c": ANSWERED}]}
    for answer in ("b[0].c", "b.0.c.choices.0.message"):
        forms = Forms({"messages": "a.turns", "tools": "a.fs", "answer": answer})
        assert forms.example_of(row) == EXPECTED and not forms.unused


@pytest.mark.parametrize(
    "response",
    [
        completion(said("assistant", "A"), "length"),
        RESPONSE | {"status": "incomplete"},
        MESSAGE | {"stop_reason": "max_tokens"},
    ],
)
def test_an_answer_that_was_cut_is_known_as_such(response):
    found = Forms().example_of({"request": ASKED, "response": response})
    assert found.messages[-1]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"request": ASKED, "response": {"error": {"message": "busy"}}}, "failed_request"),
        ({"request": ASKED, "status_code": 429}, "failed_request"),
        (LITELLM | ASKED | {"status": "failure", "response": {}}, "failed_request"),
        ({"request": INPUT, "response": RESPONSE | {"status": "failed"}}, "failed_request"),
        (LITELLM | {"messages": "hi", "response": {"object": "list", "data": []}}, "other_request"),
        (LITELLM | {"messages": [said("user", "redacted-by-litellm")]}, "redacted"),
        ({"request": ASKED, "response": 'data: {"choices": []}'}, "streamed"),
        ({"request": ASKED, "response": [{"choices": [{"delta": {}}]}]}, "streamed"),
        (
            {"request": INPUT | {"previous_response_id": "r0"}, "response": RESPONSE},
            "missing_history",
        ),
        ({"custom_id": "1", "response": {"body": ANSWERED}}, "missing_request"),
    ],
)
def test_a_row_without_a_true_exchange_is_skipped_with_its_reason(row, reason):
    with pytest.raises(BadRow) as raised:
        Forms().example_of(row)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "response": "A", "error": "TypeError", "status": "failed"},
        {"question": "Q", "answer": "A", "choices": ["A", "B"]},
        {"input": "Q", "output": "A", "model": "m"},
        chat("Q", "A") | {"type": "error"},
    ],
)
def test_a_dataset_is_not_taken_for_a_log(row):
    assert Forms().example_of(row).messages == chat("Q", "A")["messages"]


@pytest.fixture
def trained(tmp_path):
    """Each answer that files of these rows train on, with its prompt; and their store."""

    def read(*files, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for number, rows in enumerate(files):
            write_rows(folder / f"{number}.jsonl", rows)
        data, encoder = find_data("data.path", str(folder), **options), encoder_of("qwen3")
        read.store = open_store(
            folder / ".store", fingerprint_of(data, encoder), data, encoder, 0.1
        )
        found = []
        for tokens, mask in map(read.store.document, range(len(read.store.lengths))):
            edges = [
                n for n in range(1, len(mask) + 1) if mask[n - 1] != (n < len(mask) and mask[n])
            ]
            pairs = zip(edges[::2], edges[1::2], strict=True)
            found += [(encoder.decode(tokens[:a]), encoder.decode(tokens[a:b])) for a, b in pairs]
        return sorted(found)

    return read


def conversation(number, turns, reasons=False):
    messages = [said("system", "S")]
    for turn in range(turns):
        more = {"reasoning_content": f"R{turn}"} if reasons else {}
        messages += [said("user", f"Q{number}" if turn == 0 else "more")]
        messages += [said("assistant", f"A{number}.{turn}", **more)]
    return messages


def requests_of(messages, system="S"):
    """As a client sends them: without the reasoning of earlier turns."""
    bare = [said(m["role"], m["content"]) for m in messages]
    return [
        {
            "request": {"messages": [said("system", system.format(n)), *bare[1:n]]},
            "response": completion(messages[n]),
        }
        for n in range(2, len(messages), 2)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_requests_in_any_order_and_files_train_as_their_conversations(trained, seed):
    dice = random.Random(seed)
    chats = [conversation(n, dice.randint(1, 4), reasons=seed % 3 == 1) for n in range(6)]
    rows = [row for messages in chats for row in requests_of(messages)]
    rows += dice.sample(rows, 3)  # retries
    if seed % 3 == 2:
        rows = [{"messages": m[:n]} for m in chats for n in range(3, len(m) + 1, 2)]
    dice.shuffle(rows)
    expected, groups = trained([{"messages": m} for m in chats]), set(trained.store.groups)
    assert trained(rows[:5], rows[5:]) == expected and set(trained.store.groups) == groups


def test_a_sample_of_logs_is_one_of_their_conversations(tmp_path):
    rows = [row for n in range(5) for row in requests_of(conversation(n, 3))]
    path = write_rows(tmp_path / "log.jsonl", [*rows, rows[0], {"prompt": "unanswered"}])
    data = find_data("data.path", str(path), max_rows=4)
    assert data.count_all() == 6 and len(list(data.rows())) == 4


def test_branches_share_their_start_and_a_dataset_keeps_its_duplicates(trained):
    found = trained([chat("Q", "A", "x", "B"), chat("Q", "A", "y", "C"), *[chat("P", "D")] * 2])
    assert sorted(answer.split()[-1][0] for _, answer in found) == [*"ABCDD"]
    assert len(set(trained.store.groups)) == 2


def test_under_a_changing_system_prompt_each_answer_follows_the_one_that_it_got(trained):
    found = trained([row for n in range(2) for row in requests_of(conversation(n, 3), "at {}")])
    assert len(found) == 6 and len(set(trained.store.groups)) == 2
    assert all(f"at {2 + 2 * int(answer.split('.')[1][0])}" in prompt for prompt, answer in found)


def test_a_batch_is_joined_by_its_ids_and_responses_by_their_chain(trained):
    expected = trained([{"messages": EXPECTED.messages, "tools": TOOLS}])
    failed = {"custom_id": "b", "response": None, "error": {"code": "expired"}}
    inputs = [{"custom_id": name, "method": "POST", "body": ASKED} for name in "ab"]
    outputs = [failed, {"custom_id": "a", "response": {"status_code": 200, "body": ANSWERED}}]
    assert trained(outputs, inputs) == expected
    assert trained.store.summary["skipped"] == {"failed_request": 1}
    result = {"custom_id": "a", "result": {"type": "succeeded", "message": MESSAGE}}
    assert trained([{"custom_id": "a", "params": MESSAGES}], [result]) == expected
    with pytest.raises(UserError, match="same custom_id"):
        trained(inputs, outputs, inputs, outputs)

    first = {
        "request": INPUT | {"input": "Q"},
        "response": RESPONSE | {"id": "r1", "output": ITEMS[1:2]},
    }
    second = INPUT | {"input": ITEMS[2:], "previous_response_id": "r1"}
    assert trained([{"request": second, "response": RESPONSE}, first]) == expected


def test_failed_requests_stop_no_run_and_where_picks_a_model(trained, caplog):
    rows = [{"request": ASKED, "status": 500}] * 30
    for number, model in enumerate(["small", "large", "large"]):
        request = {"model": model, "messages": [said("user", f"Q{number}")]}
        rows += [{"request": request, "response": ANSWERED, "meta": {"tags": [f"t{number}"]}}]
    assert (
        len(trained(rows)) == 3 and "several models: shop (30), large (2), small (1)" in caplog.text
    )
    assert len(trained(rows, where={"model": "large"})) == 2
    assert len(trained(rows, where={"model": ["large", "small"], "meta.tags": "t0"})) == 1
    with pytest.raises(UserError, match=r"none of the 33 rows: model has shop \(30\), large"):
        trained(rows, where={"model": "huge"})


def test_prompts_come_from_all_turns_and_conversations_are_held_out_whole(trained, tmp_path):
    rows = [row for n in range(20) for row in requests_of(conversation(n, 4))]
    data, encoder = (
        find_data("--data", str(write_rows(tmp_path / "log.jsonl", rows))),
        encoder_of("qwen3"),
    )
    every = {prompt for prompt, _ in trained(rows)}
    for count, first_only, expected in [(None, False, (80, 60)), (None, True, (20, 0))]:
        turns = read_turns(data, count, encoder.first_prompt, first_only)
        assert (len(turns), sum(turn.is_later for turn in turns)) == expected
        assert {encoder.decode(turn.prompt) for turn in turns} <= every
    assert 4 < sum(turn.is_later for turn in read_turns(data, 12, encoder.first_prompt)) < 12

    documents, prompts = trained.store.split(8)
    texts = [encoder.decode(trained.store.document(n)[0]) for n in documents]
    assert len(prompts) == 8 and any("more" in encoder.decode(prompt) for prompt in prompts)
    for prompt in map(encoder.decode, prompts):
        question = prompt.split("user\n")[1].split("<")[0]
        assert prompt in every and not any(f"{question}<" in text for text in texts)
