"""The real chat templates that trl ships, against what serving would build."""

import re

import pytest
import tokenizers
import transformers

from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.rows import BadRow
from tests.real_templates import TOOLS, WITH_TOOLS, encoder_of, folder, shared_tokenizer, source_of
from tests.tiny_models import TEMPLATE, chat

ALL = sorted(path.stem for path in folder().glob("*.jinja") if "_training" not in path.stem)


def turns(encoder, row):
    """Each supervised stretch, with all the text before it."""
    found = []
    for tokens, mask in encoder.documents(Forms().example_of(row))[0]:
        for stretch in re.finditer(b"\1+", mask.tobytes()):
            parts = tokens[: stretch.start()], tokens[stretch.start() : stretch.end()]
            found.append(tuple(encoder.decode(part.tolist()) for part in parts))
    return found


def reasoning(*texts):
    row = chat(*texts)
    for n, message in enumerate(row["messages"][1::2], 1):
        message |= dict.fromkeys(("reasoning_content", "thinking"), f"R{n}")
    return row


def served(messages, thinking):
    options = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    return shared_tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )


def knows_reasoning(name):
    return bool(
        re.search(
            r"think>|\[THINK|thought|analysis<|to=self|content_thinking",
            source_of(name),
        )
    )


TEXT = [name for name in ALL if not name.startswith(("idefics", "llava", "smolvlm"))]


@pytest.mark.parametrize("name", TEXT)
def test_every_answer_is_trained_once_behind_the_prompt_that_serving_builds(name):
    for thinking in (None, True, False):
        encoder = encoder_of(name, thinking)
        for row in (
            chat("Q1", "A1"),
            chat("Q1", "A1", "Q2", "A2"),
            reasoning("Q1", "A1", "Q2", "A2"),
        ):
            found = turns(encoder, row)
            assert len(found) == len(row["messages"]) // 2
            for n, (prompt, answer) in enumerate(found, 1):
                assert prompt == served(row["messages"][: 2 * n - 1], thinking)
                assert re.findall(r"[QA]\d", answer) == [f"A{n}"]
                since_question = (prompt + answer).rpartition(f"Q{n}")[2]
                assert since_question.count("<think>") <= since_question.count("</think>") <= 1
                if thinking and "thinking" in row["messages"][1]:
                    expected = [f"R{n}"] * knows_reasoning(name) + [f"A{n}"]
                    assert re.findall(r"[RA]\d", answer) == expected


def test_a_tool_call_is_trained_or_its_row_refused_but_never_dropped():
    trained = []
    for name in TEXT:
        try:
            (asked, call), (prompt, answer) = turns(encoder_of(name), WITH_TOOLS)
        except BadRow as bad:
            assert bad.reason == "template"
            continue
        first = WITH_TOOLS["messages"][:1]
        assert asked == shared_tokenizer().apply_chat_template(
            first, TOOLS, tokenize=False, add_generation_prompt=True
        ), name
        assert "lookup" in call and "Oslo" in call and "T1" not in call, name
        assert "T1" in prompt and "A2" in answer and "Oslo" not in answer, name
        trained.append(name)
    named = "qwen2_5 qwen3 qwen3_5_think qwen3_6 llama3_1 gemma4 gptoss deepseekv3 glm4moe glm5"
    assert {*named.split(), "mistral_medium_3_5"} <= set(trained)
    assert (len(TEXT), len(trained)) == (103, 80)


@pytest.mark.parametrize(
    ("name", "thinking", "expected"),
    [
        ("qwen2_5", None, "A1<|im_end|>"),
        ("qwen3", True, "<think>\nR1\n</think>\n\nA1<|im_end|>"),
        ("qwen3", False, "A1<|im_end|>"),
        ("qwen3_5_think", None, "R1\n</think>\n\nA1<|im_end|>"),
        ("qwen3_6", False, "A1<|im_end|>"),
        ("llama3_1", None, "A1<|eot_id|>"),
        ("gemma3", None, "A1<end_of_turn>"),
        ("gemma4_v9", True, "<|channel>thought\nR1\n<channel|>A1<turn|>"),
        ("gemma4_v9", False, "A1<turn|>"),
        (
            "gptoss",
            None,
            "<|channel|>analysis<|message|>R1<|end|><|start|>assistant<|channel|>final<|message|>A1<|return|>",
        ),
        ("deepseekv3", None, "R1\n</think>\n\nA1<｜end▁of▁sentence｜>"),
        ("glm5", None, "R1</think>A1"),
        ("mistral", None, " A1<|end|>"),
        ("phi3", None, "A1<|end|>"),
    ],
)
def test_the_answer_is_what_the_model_would_generate_and_reads_back(name, thinking, expected):
    encoder, row = encoder_of(name, thinking), reasoning("Q1", "A1")
    assert [answer for _, answer in turns(encoder, row)] == [expected]
    generated = re.sub(r"(<[^<]*>)$", "", expected)
    message = encoder.template.read_answer(Chat(row["messages"][:1]), generated)
    assert turns(encoder, [row["messages"][0], message]) == turns(encoder, row)
    assert message["content"].strip() == "A1"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "deepseekv3", "olmo3_think"])
def test_reasoning_inside_the_content_gives_the_same_tokens(name):
    encoder, inline = encoder_of(name), chat("Q1", "<think>\nR1\n</think>\n\nA1")
    assert turns(encoder, inline) == turns(encoder, reasoning("Q1", "A1"))


def test_a_template_that_drops_earlier_reasoning_gives_a_document_for_each_turn():
    row = Forms().example_of(reasoning("Q1", "A1", "Q2", "A2"))
    assert [len(encoder_of(name).documents(row)[0]) for name in ("qwen3", "qwen2_5")] == [2, 1]


def test_an_answer_cut_at_the_limit_gets_no_end_and_one_of_weight_0_no_loss():
    row = reasoning("Q1", "A1", "Q2", "")
    row["messages"][1]["weight"], row["messages"][3]["finish_reason"] = 0, "length"
    assert [answer for _, answer in turns(encoder_of("qwen3"), row)] == ["<think>\nR2"]


def test_sentencepiece_adds_no_space_before_an_answer():
    symbols = ["<|end|>", "<|start|>", *"▁\nuaQA12"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(symbols[:2])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)
    row = chat("Q1", "A1", "Q2", "A2")
    [(tokens, _)], _ = Encoder(tokenizer, [0], None, 99, 99).documents(Forms().example_of(row))
    assert tokens.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]
