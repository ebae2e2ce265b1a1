"""What the target wrote is trained as those tokens, on all of trl's templates."""

import contextlib
import datetime
import json
import random
import types

import pytest
import tokenizers
import transformers

import dflash_jax
from dflash_jax.config.sampler import GREEDY
from dflash_jax.config.schema import DataConfig, GenerateConfig
from dflash_jax.data import written as records
from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.rows import BadRow
from dflash_jax.generation.chats import Question, Task, advance, rewriting
from dflash_jax.generation.tokens import Completions
from dflash_jax.generation.user_turns import UserTurns
from dflash_jax.target.info import read_target
from tests.command_line import invoke
from tests.data.test_templates import TEXT, turns
from tests.mock_server import words, written
from tests.real_templates import CALL, WITH_TOOLS, encoder_of
from tests.tiny_models import TEMPLATE, chat, make_tokenizer

KINDS = {"city": "string", "days": "integer", "near": "object", "unused": "string"}
PARAMETERS = {key: {"type": kind, "description": "?"} for key, kind in KINDS.items()}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "finds",
            "parameters": {"type": "object", "properties": PARAMETERS},
        },
    }
]
OWN = {"city": "Bergen, (lookup)", "days": 3, "near": {"sea": "yes"}}


def as_row(found):
    messages, kept = records.detached(found.messages)
    return json.loads(json.dumps({"messages": messages, "tools": found.tools, "written": kept}))


def stretches(encoder, row):
    """Each answer's tokens, with all before them."""
    found = []
    for tokens, mask in encoder.documents(Forms().example_of(row))[0]:
        edges = [n for n in range(1, len(mask) + 1) if mask[n - 1] != (n < len(mask) and mask[n])]
        pairs = zip(edges[::2], edges[1::2], strict=True)
        found += [(tokens[:a].tolist(), tokens[a:b].tolist()) for a, b in pairs]
    return found


def rewritten(encoder, given, answers):
    """The chat of a target that writes these tokens, and the prompts that it was given."""
    completions, prompts = Completions(encoder, GenerateConfig(), GREEDY), []
    step = advance(going := rewriting(Task(1, "", given)), None)
    while isinstance(step, Question):
        prompts.append(completions.of(step).prompt)
        step = advance(going, completions.from_tokens(step, prompts[-1], answers[len(prompts) - 1]))
    return step.chat, prompts


@pytest.mark.parametrize("name", TEXT)
def test_a_call_is_trained_as_written_and_the_next_prompt_is_the_served_one(name):
    """The reference is the template's rendering of the same chat with its calls parsed."""
    for thinking in (True, False):
        encoder = encoder_of(name, thinking)
        ask, _, result, _ = WITH_TOOLS["messages"]
        call = CALL | {"function": {"name": "lookup", "arguments": OWN}}
        said = [{"content": "", "tool_calls": [call]}, {"content": "A2"}]
        first, second = (
            {"role": "assistant", "reasoning_content": "I could lookup it."} | m for m in said
        )
        if not thinking:
            del first["reasoning_content"], second["reasoning_content"]
        try:
            served = stretches(encoder, {"messages": [ask, first, result, second], "tools": TOOLS})
        except BadRow:
            continue  # it has no tools
        answers = [a + [0] * (a[-1] not in encoder.stop_tokens) for _, a in served]
        logged = Forms().example_of(WITH_TOOLS | {"tools": TOOLS})
        found, prompts = rewritten(encoder, logged, answers)
        assert found.messages[1]["tool_calls"] == [call]
        if "I could" in encoder.decode(answers[0]) or "I could" not in encoder.decode(served[1][0]):
            assert list(map(encoder.decode, prompts)) == [encoder.decode(p) for p, _ in served]
        assert stretches(encoder, as_row(found)) == list(zip(prompts, answers, strict=True))


@pytest.mark.parametrize("name", TEXT[::2])
def test_text_alone_with_two_calls_gives_the_same_tokens_or_is_refused(name):
    encoder, ask = encoder_of(name), WITH_TOOLS["messages"][0]
    calls = [CALL | {"function": {"name": "lookup", "arguments": x}} for x in (OWN, {"days": 1})]
    said = {"role": "assistant", "content": "Let me look.", "tool_calls": calls}
    with contextlib.suppress(BadRow):
        [(_, own)] = stretches(encoder, {"messages": [ask, said], "tools": TOOLS})
        text = encoder.decode(own[:-1] if own[-1] in encoder.stop_tokens else own)
        read = Completions(encoder, GenerateConfig(), GREEDY).from_text(
            Question(1, Chat([ask], TOOLS)), text, True
        )
        assert [c["function"] for c in read["tool_calls"]] == [c["function"] for c in calls][
            : text.count("days")
        ]
        raw = records.as_text_only({"role": "assistant", "content": text}, len(own))
        assert (
            own[-1] not in encoder.stop_tokens
            or stretches(encoder, as_row(Chat([ask, raw], TOOLS)))[0][1] == own
        )


@pytest.mark.parametrize("name", TEXT[::4])
def test_any_tokens_come_back_although_their_text_would_not_give_them(name):
    encoder, dice = encoder_of(name), random.Random(name)
    answers = [
        [*encoder.encode("</think>"), *dice.choices(range(9, 260), k=30), 1] for _ in range(2)
    ]
    found, prompts = rewritten(encoder, Forms().example_of({"turns": ["Q1", "Q2"]}), answers)
    assert stretches(encoder, as_row(found)) == list(zip(prompts, answers, strict=True))
    assert encoder.encode(found.messages[1]["content"]) != answers[0][:-1]


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.lookup <|constrain|>json<|message|>{"city":"Rome"}',
            [{"city": "Rome"}],
        ),
        (
            "gemma4",
            '<|tool_call>call:lookup{days:2,city:<|"|>a}<|"|>}<tool_call|>'
            "<|tool_call>call:lookup{}<tool_call|>",
            [{"days": 2, "city": "a}"}, {}],
        ),
        ("qwen3", 'Call "lookup" with {"city": "Rome"} yourself.', []),
        ("glm5", "R</think>I have no use for lookup", []),
    ],
)
def test_calls_are_read_as_models_write_them_and_mentions_are_not(name, text, arguments):
    question = Question(1, Chat(chat("Q")["messages"], TOOLS))
    message = Completions(encoder_of(name), GenerateConfig(), GREEDY).from_text(
        question, text, True
    )
    assert [call["function"]["arguments"] for call in message.get("tool_calls", ())] == arguments
    assert message.get("reasoning_content", "R") == "R" and "<" not in message["content"]


def test_an_edit_or_another_template_has_the_text_trained():
    def encoder(template):
        return Encoder(make_tokenizer(template), [0], None, 99, 264)

    odd = [*encoder(TEMPLATE).encode("é")[:1], 50, 0]  # half of a character
    row = as_row(rewritten(encoder(TEMPLATE), Chat(chat("Q")["messages"]), [odd])[0])
    text = encoder(TEMPLATE).encode(row["messages"][1]["content"] + "<|end|>")
    assert stretches(encoder(TEMPLATE), row)[0][1] == odd != text
    assert stretches(other := encoder("Be kind." + TEMPLATE), row)[0][1] == text
    assert other.retokenized == 1
    row["messages"][1]["content"] = "mine"
    assert turns(encoder(TEMPLATE), row)[0][1] == "mine<|end|>"


def test_a_template_that_tells_the_date_gets_that_of_the_answer(monkeypatch):
    encoder = Encoder(make_tokenizer("{{ strftime_now('%Y') }}" + TEMPLATE), [0], None, 99, 264)
    then = types.SimpleNamespace(today=lambda: datetime.date(1999, 1, 2))
    monkeypatch.setattr(records, "datetime", types.SimpleNamespace(date=then))
    prompt = encoder.encode("1999<|start|>u\nQ<|end|>\n<|start|>a\n")
    answer = records.with_tokens({"role": "assistant", "content": "?"}, prompt, [200, 201])
    row = as_row(Chat([*chat("Q")["messages"], answer]))
    assert stretches(encoder, row) == [(prompt, [200, 201])]


def served_as_text(content, count=None):
    answer = records.as_text_only({"role": "assistant", "content": content}, count)
    return as_row(Chat([*chat("Q")["messages"], answer]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4_v10", "<|channel>thought\nR\n<channel|>A"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A",
        ),
        ("mistral_medium_3_5", "[THINK]R[/THINK]A"),
        ("qwen3_6", "R\n</think>\n\nA"),
    ],
)
def test_text_with_its_markers_is_trained_as_it_came(name, text):
    [(_, answer)] = turns(encoder_of(name, True), served_as_text(text))
    assert answer.rpartition("<")[0] == text


@pytest.mark.parametrize(
    ("name", "thinking", "text", "count"),
    [
        ("gemma4_v10", True, "thought\nR\nA", None),
        ("mistral_medium_3_5", True, "RA", 5),
        ("qwen3", False, "<think>\nR\n</think>\n\nA", None),
    ],
)
def test_text_that_does_not_survive_the_round_trip_is_refused(name, thinking, text, count):
    with pytest.raises(BadRow, match="round_trip"):
        turns(encoder_of(name, thinking), served_as_text(text, count))


def test_no_header_of_a_turn_lies_inside_an_answer():
    messages = [*WITH_TOOLS["messages"][:3], chat("", "A2")["messages"][1] | {"reasoning": "R"}]
    found = turns(encoder_of("diffusion_gemma", True), WITH_TOOLS | {"messages": messages})
    assert found[1][1] == "R\n<channel|>A2<turn|>"


def test_a_result_that_the_template_would_drop_refuses_the_row():
    ask, _, *rest = WITH_TOOLS["messages"]
    row = {"messages": [ask, {"role": "assistant", "content": "call:lookup{}"}, *rest]}
    with pytest.raises(BadRow, match="leaves out a tool's result"):
        turns(encoder_of("gemma4"), row)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_servers_token_ids_are_asked_for_and_trained(tiny, server, tmp_path, engine):
    prompt = make_tokenizer().apply_chat_template(chat("a")["messages"], add_generation_prompt=True)
    ids = {"prompt_token_ids": prompt["input_ids"]}
    tokens = make_tokenizer().encode("own<|end|>")
    if engine == "vllm":
        server.top, server.choice = ids, {"token_ids": tokens}
    else:
        server.choice = ids | {"response_token_ids": tokens}
    invoke(*words(server, tmp_path, [chat("a")]))
    assert server.bodies[0]["return_token_ids"] and not server.bodies[0]["skip_special_tokens"]
    [shown] = dflash_jax.prepare_data(tiny / "model", tmp_path / "out.jsonl", show=1).documents
    assert shown.pieces[-1] == ("own<|end|>", True)


def test_with_a_template_of_ours_a_server_gets_our_tokens(tiny, server, tmp_path):
    (template := tmp_path / "t.jinja").write_text("Be kind." + TEMPLATE)
    given = *words(server, tmp_path, [chat("a")]), "--target", tiny / "model"
    assert invoke(*given, f"target.chat_template={template}").exit_code == 0
    assert make_tokenizer().decode(server.bodies[0]["prompt"]).startswith("Be kind.<|start|>u")
    assert written(tmp_path / "out.jsonl")[0]["messages"][1]["content"].endswith("?")


def test_a_base_model_keeps_sentencepieces_spaces(tiny, tmp_path):
    merges = [("▁", "a"), ("▁", "b")]
    symbols = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {symbol: n for n, symbol in enumerate(symbols)}
    own = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    own.save_pretrained(tmp_path)
    transformers.LlamaConfig(eos_token_id=2).save_pretrained(tmp_path)
    encoder = read_target(str(tmp_path), False, template="none").encoder(DataConfig(), 99)
    found, [prompt] = rewritten(encoder, Chat(chat("a a")["messages"]), [[7, 7, 2]])
    assert prompt == own.encode("a a") and found.messages[1]["content"] == " b b"


@pytest.mark.parametrize("name", TEXT[::3])
def test_a_users_turn_ends_at_any_marker_of_the_template(name):
    users = UserTurns(encoder := encoder_of(name))
    ending = encoder.template.prompt(Chat(chat("Why?")["messages"])).partition("Why?")[2]
    first_marker = ending.strip().partition(">")[0] + ">"
    assert users.read(f"Why?{first_marker}Because.", ended=True)["content"] == "Why?"


def test_a_marker_that_is_no_special_token_stops_a_users_turn():
    tokenizer = make_tokenizer(TEMPLATE.replace("<|start|>a", "<A>"))
    tokenizer.add_tokens([tokenizers.AddedToken(t, special=False) for t in ("<A>", "<table>")])
    stops = UserTurns(Encoder(tokenizer, [0], None, 99, 264)).stops
    assert tokenizer.convert_ids_to_tokens(sorted(stops))[3:] == ["<A>"]
