"""Chats whose prompts the target writes too."""

import collections
import inspect
import random

import pytest
import transformers
import trl.chat_template_utils

from dflash_jax.data.chats import Chat
from dflash_jax.data.encoder import Encoder
from dflash_jax.generation import loops as loops_module
from dflash_jax.generation.loops import loops
from dflash_jax.generation.openings import Opening
from dflash_jax.generation.user_turns import UserTurns
from tests.command_line import invoke, refusal
from tests.mock_server import written
from tests.tiny_models import HOSTILE, make_tokenizer, save_target


def generate_prompts(target, out, rows, *more):
    result = invoke("generate", "--target", target, "--out", out, "--rows", rows, *more)
    assert result.exit_code == 0, result.output
    return written(out), result.stdout


def prompts(rows):
    return [m["content"] for row in rows for m in row["messages"] if m["role"] == "user"]


def test_in_process_the_chats_are_its_own_and_more_rows_extend_them(talker, tmp_path):
    out, short = tmp_path / "out.jsonl", "generate.max_new_tokens=8"
    rows, _ = generate_prompts(talker, out, 5, short)
    more, output = generate_prompts(talker, out, 8, short)
    assert more[:5] == rows and "resuming: 5 chats" in output
    assert (
        more
        == generate_prompts(talker, tmp_path / "again.jsonl", 8, short, "generate.concurrency=3")[0]
    )
    assert prompts(rows) != prompts(
        generate_prompts(talker, tmp_path / "b.jsonl", 5, short, "train.seed=1")[0]
    )
    assert {row["source"] for row in more} == {"model-written"}

    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(talker), make_tokenizer()
    question, answer = rows[0]["messages"]
    ids = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    own = model.generate(**ids, max_new_tokens=8)[0, ids["input_ids"].shape[1] :]
    assert answer["content"] == tokenizer.decode(own)


def test_they_cover_every_category_with_some_follow_ups_and_no_repeats(tiny, server, tmp_path):
    server.answers = lambda body: f"{body['seed']}, yes."
    rows, _ = generate_prompts(tiny / "model", tmp_path / "out.jsonl", 100, "--server", server.url)
    categories = collections.Counter(row["category"] for row in rows)
    assert categories.keys() == {
        "chat",
        "code",
        "maths",
        "languages",
        "documents",
        "passages",
        "edits",
    }
    assert len(rows) == 100 < len(prompts(rows)) == len(set(prompts(rows))) < 140
    sent = [body for body in server.bodies if "prompt" in body]
    texts = [make_tokenizer().decode(body["prompt"]) for body in sent]
    assert {text[:11] for text in texts} == {"<|start|>u\n", "<|start|>s\n"}
    assert any(text.endswith("yes.<|end|>\n<|start|>u\n") for text in texts)
    assert sent[0]["stop_token_ids"] == [0, 1, 2] and sent[0]["temperature"] == 1


def test_long_prompts_hold_earlier_sampled_answers_whatever_the_order(tiny, server, tmp_path):
    server.answers = lambda body: f"Text {body['seed']} at {body['temperature']}."
    given = "--server", server.url
    rows, _ = generate_prompts(tiny / "model", tmp_path / "a.jsonl", 90, *given)
    generate_prompts(tiny / "model", tmp_path / "b.jsonl", 40, *given, "generate.concurrency=2")
    assert generate_prompts(tiny / "model", tmp_path / "b.jsonl", 90, *given)[0] == rows
    documents = {
        next(m["content"] for m in row["messages"] if m["role"] == "assistant"): row
        for row in rows
        if row["category"] == "documents"
    }
    drawing = [row for row in rows if row["category"] == "passages"]
    assert len(drawing) > 10 and all(text.endswith("at 0.9.") for text in documents)
    for row in drawing:
        sources = [own for text, own in documents.items() if text in prompts([row])[0]]
        assert row["held_out_group"] in [source["held_out_group"] for source in sources]
        assert row["messages"][-1]["content"].endswith("at 0.0.")


def test_where_the_template_has_tools_a_call_gets_a_result_and_an_answer(tiny, server, tmp_path):
    class Calling(dict):
        def get(self, said, default):
            call = {"id": "c", "function": {"name": "search", "arguments": "{}"}}
            return (
                {"tool_calls": [call]}
                if said.startswith(("Look", "Search", "Find o")) and "/" not in said
                else {}
            )

    server.answers, server.odd = lambda body: f"Text {body['seed']}.", Calling()
    model = save_target(tmp_path / "model", max_position_embeddings=4096)
    (model / "chat_template.jinja").write_text(trl.chat_template_utils.qwen3_chat_template)
    rows, _ = generate_prompts(model, tmp_path / "out.jsonl", 120, "--server", server.url)
    with_tools = [row for row in rows if row["category"] == "tools"]
    assert with_tools
    for row in with_tools:
        assert [m["role"] for m in row["messages"][:4]] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        assert row["tools"] and '"text": "Text' in row["messages"][2]["content"]


def test_topics_and_a_system_prompt_steer_them_and_stay_text(tiny, server, tmp_path):
    steering = "generate.topics=[bees, '<language> {x}']", f"generate.system={HOSTILE}"
    given = tiny / "model", tmp_path / "out.jsonl", 20, "--server", server.url
    rows, _ = generate_prompts(*given, *steering)
    assert {row["messages"][0]["content"] for row in rows} == {HOSTILE}
    openings = [row["messages"][1]["content"] for row in rows]
    bees, others = (
        [text for text in openings if topic in text] for topic in ("bees", "<language> {x}")
    )
    assert bees and others and len(bees) + len(others) == 20
    words = "generate", "--target", given[0], "--out", given[1], "--rows", 20, *given[3:]
    assert "begun with other settings" in refusal(*words)


def test_empty_and_repeated_prompts_and_loops_are_dropped_and_counted(tiny, server, tmp_path):
    said = iter(["", " A?", " B?", " b!", " C?"])
    server.goes_on = lambda body: next(said, "")
    server.answers = lambda body: "And so on. " * 40 if "A?" in str(body) else "Fine."
    one_opening = "generate.topics=x", "generate.concurrency=1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dflash_jax.generation.prompts._FOLLOW_UPS", (0,))
        patch.setattr(
            "dflash_jax.generation.openings.Openings.draw", lambda *_: Opening("chat", "Is")
        )
        rows, output = generate_prompts(
            tiny / "model", tmp_path / "o.jsonl", 2, "--server", server.url, *one_opening
        )
    assert prompts(rows) == ["Is B?", "Is C?"]
    assert "1 empty_prompt, 1 looping_answer, 1 repeated_prompt" in output


def test_a_target_that_writes_nothing_is_pointed_to_data(tiny, server, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_jax.generation.prompts._ATTEMPTS", 2)
    server.goes_on = lambda body: " "
    given = "--target", tiny / "model", "--out", tmp_path, "--server", server.url
    assert "Give it prompts with --data" in refusal("generate", *given, "--rows", "1e6")
    assert len(server.bodies) < 200


def test_the_two_ways_to_data_are_named_and_do_not_mix(tiny, tmp_path):
    given = "--target", tiny / "model", "--out", tmp_path
    assert "--data, or --rows" in refusal("generate", *given)
    assert "--data, or --minutes" in refusal("train", *given)
    both = *given, "--data", tiny / "chats.jsonl"
    assert "data.max_rows" in refusal("generate", *both, "--rows", 5)
    assert "generate.topics is for" in refusal("train", *both, "generate.topics=bees")


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma3", "deepseekv3", "glm4moe"])
def test_a_users_turn_starts_where_real_templates_put_it(name):
    template = getattr(trl.chat_template_utils, f"{name}_chat_template")
    tokenizer = make_tokenizer(template)
    tokenizer.bos_token = "<|start|>"
    turns = UserTurns(Encoder(tokenizer, {0}, None, 4096, 264))
    question = {"role": "user", "content": "Why is it so?"}
    whole = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    opened = tokenizer.decode(turns.prompt(Chat([]), "Why is"))
    assert whole.startswith(opened) and opened.endswith("Why is")
    assert turns.read("Why is" + whole.removeprefix(opened), ended=False) == question


def test_a_cut_prompt_ends_with_its_last_whole_sentence():
    turns = UserTurns(Encoder(make_tokenizer(), {0}, None, 512, 264))
    assert turns.read("It is 3.5 m. Why? And ho", ended=False)["content"] == "It is 3.5 m. Why?"


@pytest.mark.parametrize("seed", range(20))
def test_loops_of_any_period_are_found_wherever_they_are_cut(seed):
    dice, source = random.Random(seed), inspect.getsource(random)
    start, period = dice.randrange(20_000), dice.choice([3, 20, 90, 400])
    opening, unit = source[start : start + 300], source[start + 300 :][:period] + "é"
    repeats = "".join(f"{n}. {unit}" for n in range(3000 // period))
    assert loops((opening + repeats)[: -dice.randrange(1, 200)] + "\ufffd" * (seed % 2))
    assert not loops(source[start : start + 3000], is_cut=True)


def test_a_long_stretch_twice_counts_only_in_an_answer_that_never_ended():
    code = inspect.getsource(loops_module)
    assert (
        loops(code * 2, is_cut=True) and not loops(code * 2) and not loops("Yes, yes, yes.", True)
    )
