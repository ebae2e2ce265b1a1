"""Reasoning, tools, cuts and quoted tags, on real templates: only tokens that serving would see."""

import contextlib
import json
import random
import re

import pytest

from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.rows import BadRow
from tests.data.test_templates import TEXT, reasoning, turns
from tests.real_templates import CALL, TOOLS, WITH_TOOLS, encoder_of, source_of
from tests.tiny_models import TEMPLATE, chat, make_tokenizer

QUOTES = "use </think> here", "a `<think>` tag", "then <channel|> comes", "'</think>' and <think>"


def answers(encoder, row):
    return [answer for _, answer in turns(encoder, row)]


def with_last(row, **fields):
    return row | {"messages": [*row["messages"][:-1], row["messages"][-1] | fields]}


def random_chat(rng):
    """Message n has the words Un or An, the reasoning Rn and the result Tn."""
    messages = [{"role": "system", "content": "U0"}] * (rng.random() < 0.2)
    uses_tools = rng.random() < 0.4
    for _ in range(rng.randint(1, 2)):
        messages.append({"role": "user", "content": f"U{len(messages)}"})
        for calls in [True] * (uses_tools and rng.random() < 0.7) + [False]:
            n = len(messages)
            words = f"A{n} {rng.choice(QUOTES)}." if rng.random() < 0.3 else f"A{n}"
            messages.append({"role": "assistant", "content": rng.choice(["", words][not calls :])})
            if rng.random() < 0.5:
                messages[-1] |= dict.fromkeys(
                    ("reasoning_content", "reasoning", "thinking"), f"R{n}"
                )
            if calls:
                function = {"name": "lookup", "arguments": {"city": f"C{n}"}}
                messages[-1]["tool_calls"] = [CALL | {"function": function}]
                messages.append(WITH_TOOLS["messages"][2] | {"content": f"T{n + 1}"})
    if rng.random() < 0.3:
        messages[-1]["finish_reason"] = "length"
        messages[-1]["content"] *= "reasoning" not in messages[-1] or rng.random() < 0.5
    return {"messages": messages, "tools": TOOLS if uses_tools else None}


def served_prompts(tokenizer, messages, tools, thinking):
    """transformers' own rendering, with arguments parsed as vLLM gives them, and as text."""
    options = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    quoted = json.loads(json.dumps(messages))
    for call in (call for message in quoted for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for given in (messages, quoted):
        with contextlib.suppress(Exception):
            yield tokenizer.apply_chat_template(
                given, tools, tokenize=False, add_generation_prompt=True, **options
            )


@pytest.mark.parametrize("name", TEXT)
def test_generated_chats_give_the_served_prompt_and_only_their_own_words(name):
    rng, source = random.Random(name), source_of(name)
    for thinking in (None, True, False):
        encoder = encoder_of(name, thinking)
        for row in (random_chat(rng) for _ in range(8)):
            example = Forms().example_of(row)
            for n, message in enumerate(row["messages"]):
                if message["role"] != "assistant":
                    continue
                history = row["messages"][:n]
                try:
                    prompt, answer = encoder.template.turn(
                        example._replace(messages=example.messages[: n + 1])
                    )
                except BadRow as refused:
                    assert row["tools"] or history[0]["role"] == "system", (refused, row)
                    continue
                served = list(served_prompts(encoder.tokenizer, history, row["tools"], thinking))
                shows_calls = not served or all(
                    any(f"C{k}" in text for text in served)
                    for k, earlier in enumerate(history)
                    if "tool_calls" in earlier
                )
                assert prompt in served or not shows_calls, row

                said = re.findall(r"\b[UARTC]\d+", answer)
                assert len(set(said)) == len(said) and set(said) <= {f"{k}{n}" for k in "ARC"}, row
                assert (f"C{n}" in said) == ("tool_calls" in message), row
                assert "tool_calls" in message or message["content"] in answer, row
                markup = answer.replace(message["content"] or " ", " ", 1)
                assert not re.search("[\ue000-\uf8ff]", answer), row
                assert markup.count("<think>") <= 1 and markup.count("</think>") <= 1, row
                assert "think>" not in markup or "think>" in source, row
                if "finish_reason" in message and answer:
                    assert answer.endswith((message["content"] or f"R{n}",)), row


CALLING = {
    "tools": TOOLS,
    "messages": [
        WITH_TOOLS["messages"][0],
        WITH_TOOLS["messages"][1] | {"content": "A1"},
        *WITH_TOOLS["messages"][2:],
    ],
}
TWICE = {"messages": [*chat("Q", "A1")["messages"], {"role": "assistant", "content": "A2"}]}
GEMMA_CALL = '<|tool_call>call:lookup{city:<|"|>Oslo<|"|>}<tool_call|>A1<|tool_response>'


def cut(text):
    return with_last(chat("Q", text), finish_reason="length")


@pytest.mark.parametrize(
    ("name", "thinking", "row", "expected"),
    [
        ("gemma4_v10", None, chat("Q", "A"), ["A<turn|>"]),
        ("gemma4_v10", False, chat("Q", "A"), ["A<turn|>"]),
        ("gptoss", None, CALLING, [..., "<|channel|>final<|message|>A2<|return|>"]),
        ("gemma4_v9", None, CALLING, [GEMMA_CALL, ...]),
        ("qwen3", None, TWICE, [..., "<think>\n\n</think>\n\nA2<|im_end|>"]),
        ("qwen3", None, cut("<think>\nR"), ["<think>\nR"]),
        *(
            (name, None, cut(text), ["R1"])
            for name in ("qwen3_6", "deepseekv3")
            for text in ("<think>\nR1", "R1")
        ),
        ("gemma4_v5", False, reasoning("Q", "A"), ["A<turn|>"]),
        ("lfm2_2_5", False, reasoning("Q", "A"), ["A<|im_end|>"]),
        ("qwen2_5", False, chat("Q", "<think>R</think>A"), ["A<|im_end|>"]),
        ("gptoss", False, reasoning("Q", "A"), ["<|channel|>final<|message|>A<|return|>"]),
        ("gemma4_v10", True, with_last(CALLING, reasoning="R"), [..., "R\n<channel|>A2<turn|>"]),
        ("qwen2_5", None, with_last(CALLING, reasoning="R"), [..., "A2<|im_end|>"]),
        ("qwen3", False, chat("Q", "End on </think> always"), ["End on </think> always<|im_end|>"]),
        (
            "qwen3",
            None,
            chat("Q", "Or </think> it"),
            ["<think>\n\n</think>\n\nOr </think> it<|im_end|>"],
        ),
    ],
)
def test_the_supervised_text(name, thinking, row, expected):
    found = answers(encoder_of(name, thinking), row)
    assert [... if e is ... else f for f, e in zip(found, expected, strict=True)] == expected


def test_a_stop_token_that_opens_the_next_turn_ends_the_answer_once():
    tokenizer = make_tokenizer(
        source_of("glm4moe"), ("<|endoftext|>", "<|user|>", "<|observation|>")
    )
    encoder = Encoder(tokenizer, range(3), False, 9999, len(tokenizer))
    assert [a[a.rindex("<|") :] for a in answers(encoder, CALLING)] == [
        "<|observation|>",
        "<|user|>",
    ]
    [(prompt, answer)] = turns(encoder, chat("Q1", "A1", "Q2", "A2"))[1:]
    assert (prompt + answer).count("<|user|>") == 3


def test_template_variables_come_from_the_run_and_a_rows_own_win():
    tokenizer = encoder_of("gptoss").tokenizer
    encoder = Encoder(tokenizer, range(1, 9), None, 9999, 999, {"reasoning_effort": "low"})
    own = chat("Q", "A") | {"chat_template_kwargs": {"reasoning_effort": "high"}}
    prompts = [turns(encoder, row)[0][0] for row in (chat("Q", "A"), own)]
    assert [re.findall(r"Reasoning: (\w+)", prompt) for prompt in prompts] == [["low"], ["high"]]
    with pytest.raises(BadRow, match="may not set chat_template"):
        turns(encoder, chat("Q", "A") | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


def test_a_setting_that_the_template_does_not_read_is_reported():
    assert encoder_of("gptoss", False).template.idle_settings() == ["data.thinking"]
    assert encoder_of("qwen3", False).template.idle_settings() == []
    misspelt = Encoder(encoder_of("gptoss").tokenizer, [1], None, 99, 999, {"efort": "low"})
    assert misspelt.template.idle_settings() == ["data.template_args.efort"]


def test_a_tool_without_its_wrapper_gives_the_same_tokens():
    flat = {
        "name": "lookup",
        "description": "finds",
        "input_schema": TOOLS[0]["function"]["parameters"],
    }
    for name in ("gptoss", "gemma4_v9", "qwen3", "llama3_1"):
        encoder = encoder_of(name)
        assert turns(encoder, WITH_TOOLS | {"tools": [flat]}) == turns(encoder, WITH_TOOLS)


@pytest.mark.parametrize(
    "addition",
    ["{% if m.role == 'assistant' %}{{ messages[0].content }}{% endif %}", "{{ m.content }}"],
)
def test_a_template_that_puts_other_words_into_an_answer_has_its_row_refused(addition):
    tokenizer = make_tokenizer(TEMPLATE.replace("<|end|>", addition + "<|end|>"))
    template = Encoder(tokenizer, [0], None, 99, 999).template
    with pytest.raises(BadRow, match="other text into the answer"):
        template.turn(Chat(chat("Whither?", "Thither.")["messages"]))


def test_raw_text_that_starts_with_the_first_token_gets_no_second():
    import tokenizers

    tokenizer = make_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    encoder = Encoder(tokenizer, [0], None, 99, 999)
    for text in ("<|start|>words", "words"):
        assert answers(encoder, {"text": text}) == ["<|start|>words"]


def test_a_huge_answer_is_tokenised_only_as_far_as_it_is_kept(monkeypatch):
    encoder, lengths = Encoder(make_tokenizer(), [0], None, 64, 999), []
    encode = encoder._encode
    monkeypatch.setattr(
        encoder, "_encode", lambda text, s: lengths.append(len(text)) or encode(text, s)
    )
    [(tokens, _)], was_cut = encoder.documents(Chat(chat("Q", "abc " * 500_000)["messages"]))
    whole = make_tokenizer().apply_chat_template(chat("Q", "abc " * 50)["messages"])["input_ids"]
    assert was_cut and tokens.tolist() == whole[:64] and max(lengths) < 10_000
