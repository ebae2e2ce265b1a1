"""Every column is used, known to be harmless, or named in a warning."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.prompts import read_turns
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import find_data
from tests.command_line import invoke, refusal
from tests.data.test_prepare import TOKENIZER, prepare, supervised_text
from tests.real_templates import CITY, TOOLS
from tests.tiny_models import END, chat, write_rows

Q, A = chat("Q", "A")["messages"]
LATER = chat("Q", "A", "Q2", "A2")["messages"]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "Q", "context": "C", "response": "A"}, chat("Q\n\nC", "A")["messages"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, [Q, A]),
        ({"prompt": [Q], "chosen": [A], "rejected": [A | {"content": "B"}]}, [Q, A]),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, A | {"content": "B"}]}, [Q, A]),
        ({"messages": LATER[:3], "chosen": "A2"}, LATER),
        ({"messages": LATER[:3], "response": "A2"}, LATER),
        ({"text": "Q", "response": "A"}, [Q, A]),
        ({"Query": "Q", "Answer": "A", "id": 4, "category": "sums"}, [Q, A]),
        ({"custom_id": "1", "method": "POST", "body": {"model": "m", "messages": [Q, A]}}, [Q, A]),
        ({"question_id": 1, "turns": ["Q", "Q2"]}, chat("Q", "", "Q2")["messages"]),
        ({"messages": [Q, A | {"loss": False}]}, [Q, A | {"weight": 0}]),
        ({"messages": [Q, A], "images": []}, [Q, A]),
        ("Q", [Q]),
    ],
)
def test_forms_that_use_every_column(row, messages):
    forms = Forms()
    assert forms.example_of(row) == Chat(messages) and not forms.unused


def test_a_worked_solution_goes_before_the_bare_answer():
    assert Forms().example_of({"problem": "Q", "answer": "7", "solution": "A"}) == Chat([Q, A])


@pytest.mark.parametrize("column", ["audio", "videos"])
def test_a_row_with_media_is_not_trained_without_them(column):
    with pytest.raises(BadRow, match="not_text"):
        Forms().example_of({"messages": [Q, A], column: ["a.bin"]})


def test_typed_parts_are_reasoning_calls_and_results():
    call = {"type": "tool_use", "id": "1", "name": "lookup", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "T"}
    row = {
        "functions": [{"name": "lookup", "description": "finds", "input_schema": CITY}],
        "messages": [
            Q,
            A | {"content": [{"type": "thinking", "thinking": "R"}, call]},
            Q | {"content": [result]},
        ],
    }
    function = {"name": "lookup", "arguments": {"city": "Oslo"}}
    calls = [{"id": "1", "type": "function", "function": function}]
    assert Forms().example_of(row) == Chat(
        [
            Q,
            A | {"content": "", "reasoning_content": "R", "tool_calls": calls},
            {"role": "tool", "content": "T", "tool_call_id": "1"},
        ],
        TOOLS,
    )


def test_each_instance_is_a_chat(tmp_path):
    instances = [{"input": "1", "output": "one"}, {"input": "2", "output": "two"}]
    store = prepare(write_rows(tmp_path / "d", [{"instruction": "Say", "instances": instances}]))
    assert supervised_text(store) == "one<|end|>two<|end|>"
    assert "Say\n\n2<|end|>" in TOKENIZER.decode(store.tokens.tolist())


def test_other_columns_are_named_once_and_again_when_the_store_is_reused(tmp_path, caplog):
    row = {"messages": [Q | {"passage": "p"}, A], "hint": "h", "id": 1}
    for count in (1, 2):
        prepare(write_rows(tmp_path / "d", [row] * 9))
        assert caplog.text.count("are not used: a message's passage, hint.") == count


def test_data_columns_names_any_others(tiny, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"Frage": "Q", "Antwort": "AB", "output": "no"}])
    words = "prepare", "--target", tiny / "model", "--data", data, "--out", tmp_path / "r"
    assert "data.columns" in refusal(*words)
    columns = "data.columns={prompt: Frage, answer: Antwort, ignored: output}"
    shown = invoke(*words, columns, "--show", 1).stdout
    assert "⟦AB<|end|>⟧" in shown and "warning" not in shown
    assert "data.columns" in refusal(*words, "data.columns={promt: Frage}")


@pytest.mark.parametrize(
    "row", [{"text": "Q"}, {"turns": ["Q", "more"]}, {"body": {"messages": [Q]}}, "Q"]
)
def test_evaluation_asks_the_first_turn_within_the_template(tmp_path, row):
    data = find_data("--data", str(write_rows(tmp_path / "d.jsonl", [row])))
    expected = TOKENIZER.apply_chat_template([Q], add_generation_prompt=True)["input_ids"]
    [turn] = read_turns(data, None, Encoder(TOKENIZER, [END], None, 99, 264).first_prompt)
    assert turn.prompt == expected


@pytest.mark.parametrize("lengths", [[3], [70_000, 3], [3, 70_000]])
def test_a_list_of_messages_on_a_line_is_one_chat_however_long(tmp_path, lengths):
    rows = [chat("Q", "A" * length)["messages"] for length in lengths]
    summary = prepare(write_rows(tmp_path / "d.jsonl", rows)).summary
    assert summary["rows"] == summary["kept"] == len(lengths)


def test_arrows_json_values_are_parsed_at_any_depth(tmp_path):
    texts = pyarrow.array([json.dumps(Q), json.dumps(A | {"content": "AB"})], pyarrow.json_())
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], texts)})
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    expected = np.array(prepare(write_rows(tmp_path / "d.jsonl", [chat("Q", "AB")])).tokens)
    np.testing.assert_array_equal(prepare(tmp_path / "d.parquet").tokens, expected)
