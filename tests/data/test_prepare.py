import json

import numpy as np
import pytest

from dflash_jax.data import rows, workers
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.mixing import mix
from dflash_jax.data.prepare import fingerprint_of, open_store
from dflash_jax.data.sources import find_data
from dflash_jax.errors import UserError
from tests.tiny_models import END, TEMPLATE, chat, make_tokenizer, write_rows

TOKENIZER = make_tokenizer()


def prepare(path, tokenizer=TOKENIZER, max_length=256, names=None, **sample):
    encoder = Encoder(tokenizer, [END], None, max_length, 264)
    data = find_data("data.path", names or str(path), **sample)
    return open_store(path.parent / "store", fingerprint_of(data, encoder), data, encoder, 0.1)


def supervised_text(store):
    return TOKENIZER.decode(store.tokens[store.supervised].tolist())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chats.jsonl"


def test_answers_and_their_end_of_turn_are_supervised(path):
    row = chat("2+2?", "4", "Sure?", "Да ✓")
    store = prepare(write_rows(path, [row]))
    assert supervised_text(store) == "4<|end|>Да ✓<|end|>" and len(store.lengths) == 1
    rendered = TOKENIZER.apply_chat_template(row["messages"], tokenize=False)
    assert TOKENIZER.decode(store.tokens.tolist()) + "\n" == rendered


def test_bad_rows_are_counted_and_shown(path, caplog):
    good, rejected = json.dumps(chat("a", "b")), json.dumps(chat("a", "b")).replace("user", "tool")
    path.write_text("\n".join([good, rejected, good, '{"messages": [', good]))
    summary = prepare(path).summary
    assert (summary["rows"], summary["kept"]) == (5, 3)
    assert summary["skipped"] == {"template": 1, "broken_json": 1}
    assert f"{path}:2: skipped (template): the template rejects it: no tools here" in caplog.text
    assert f"{path}:4: skipped (broken_json)" in caplog.text


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"[" * 9000, "too_deep"),
        (b"[" * 200, "too_deep"),
        (b"[" * 101 + b"]" * 101, "too_deep"),
        (b'{"input_ids": [1, 264], "loss_mask": [1, 1]}', "bad_tokens"),
        (b'{"input_ids": [1, 2]}', "bad_tokens"),
        (b'[{"role": "user", "content": [{"type": "input_audio"}]}]', "not_text"),
        (b"7", "unknown_form"),
        (b'{"messages": [7]}', "bad_message"),
        (json.dumps(chat("caf?", "b")).encode().replace(b"?", b"\xe9"), "bad_encoding"),
        (json.dumps(chat("\ud83d", "b")).encode(), "bad_encoding"),
        (json.dumps(chat("a" * 300, "b")).encode(), "prompt_too_long"),
        (json.dumps(chat("a" * 30000, "b")).encode(), "too_large"),
        (json.dumps(chat("c")).encode(), "no_answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_reason(path, monkeypatch, line, reason):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 10_000)
    good = json.dumps(chat("a", "b")).encode()
    path.write_bytes(b"\n".join([good, line, good]))
    summary = prepare(path).summary
    assert (summary["kept"], summary["skipped"]) == (2, {reason: 1})


def test_too_many_bad_rows_or_no_answers_stop_the_run(path):
    with pytest.raises(UserError, match=r"no supervised token.*dflash-jax generate"):
        prepare(write_rows(path, [chat("a")] * 3))
    with pytest.raises(UserError, match=r"11 of the 31 rows.*data.max_skipped"):
        prepare(write_rows(path, [chat("c")] * 11 + [chat("a", "b")] * 20))


def test_truncation_is_reported(path, caplog):
    store = prepare(write_rows(path, [chat("a", "b" * 50)]), max_length=20)
    assert store.lengths.tolist() == [20] and "1 chats were cut" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_as_people_save_it_gives_the_same_tokens(path, encoding):
    clean = np.array(prepare(write_rows(path, [chat("é\u2028", "中"), chat("b", "c")])).tokens)
    text = path.read_text().replace("\n", "\r\n \r\n").replace('"user"', '" User"')
    path.write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(prepare(path).tokens, clean)


def test_the_store_is_reused_until_one_character_changes(path):
    def built(tokenizer=TOKENIZER):
        return prepare(path, tokenizer).fingerprint, (path.parent / "store").stat().st_ino

    write_rows(path, [chat("a", "b")])
    first = built()
    assert built() == first
    template = built(make_tokenizer(TEMPLATE.replace("here", "hers")))
    vocabulary = built(make_tokenizer(specials=("<|end|>", "<|start|>", "<|unuser|>")))
    write_rows(path, [chat("a", "c")])
    assert len({first[0], template[0], vocabulary[0], built()[0]}) == 4
    assert supervised_text(prepare(path)) == "c<|end|>"


def test_a_held_out_prompt_is_never_trained_on(path):
    store = prepare(write_rows(path, [chat(f"q{n % 20}", f"a{n}") for n in range(60)]))
    documents, prompts = store.split(5)
    texts = [TOKENIZER.decode(store.tokens[store.span(n)].tolist()) for n in documents]
    assert len(texts) == 45 and len(prompts) == 5
    for prompt in map(TOKENIZER.decode, prompts):
        assert prompt.endswith("<|start|>a\n") and not any(t.startswith(prompt) for t in texts)


def test_a_damaged_store_is_refused(path):
    prepare(write_rows(path, [chat("a", "b")]))
    (path.parent / "store" / "tokens.bin").write_bytes(bytes(8))
    with pytest.raises(UserError, match="damaged"):
        prepare(path)


def test_a_cap_samples_the_whole_file_by_the_seed(path):
    write_rows(path, [chat(f"{n}", "AB"[n // 100]) for n in range(200)])

    def sample(seed):
        return np.array(prepare(path, max_rows=50, seed=seed).tokens).tolist()

    answers = supervised_text(prepare(path, max_rows=50))
    assert answers.count("A") + answers.count("B") == 50 and 10 < answers.count("A") < 40
    assert sample(0) == sample(0) != sample(1)


def test_sources_get_their_share_of_tokens_and_lose_no_row(path):
    other = write_rows(path.with_name("b.jsonl"), [chat(f"{n}", "b" * 40) for n in range(20)])
    write_rows(path, [chat(f"{n}", "a") for n in range(300)])
    store = prepare(path, names=f"{path},{other}")
    epoch = mix(store, np.arange(320), "ab", [1, 3], 0)
    assert store.sources == [300, 20] and set(epoch) == set(range(320))
    assert store.lengths[epoch[epoch >= 300]].sum() / store.lengths[epoch].sum() == pytest.approx(
        0.75, abs=0.01
    )
    with pytest.raises(UserError, match="would repeat b"):
        mix(store, np.arange(320), "ab", [1, 1e9], 0)


def test_worker_processes_build_the_same_store(path, monkeypatch):
    write_rows(path, [chat(f"{n}", "ab" * (1 + n % 9)) if n % 50 else {} for n in range(400)])
    alone = prepare(path)
    expected = alone.summary, np.array(alone.tokens), np.array(alone.supervised), alone.groups
    (path.parent / "store" / "store.json").unlink()
    monkeypatch.setattr(workers, "PARALLEL_FROM", 2000)
    monkeypatch.setattr(workers, "_BATCH", 1000)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(workers, "_encode", None)  # so that only other processes can do it
    store = prepare(path)
    np.testing.assert_equal((store.summary, store.tokens, store.supervised, store.groups), expected)
