"""Images in rows: their spellings, and where they may be read."""

import base64
import http.server
import json
import threading

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from dflash_jax.data.images import access
from dflash_jax.data.images.parts import as_parts
from dflash_jax.data.images.tokens import ImageShelf, images_in, name_of, rows_of
from dflash_jax.data.records import Records
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset, find_data
from tests.seeing import asking, picture, url_of
from tests.tiny_models import write_rows

A, B = picture(1), picture(2)
EXPECTED = asking(1, "Compare ", 2, "them")
TAGGED = "<image>\nCompare <image>\nthem"


def prompt_of(data):
    [(_, row)] = data.rows()
    return as_parts(data.forms().read(row).messages[0])


def in_file(folder, row, **options):
    (folder / "in").mkdir(exist_ok=True)
    for name, data in {"a.png": A, "in/b.png": B}.items():
        (folder / name).write_bytes(data)
    return find_data("data.path", str(write_rows(folder / "rows.jsonl", [row])), **options)


def user(first, second):
    parts = [first, {"type": "text", "text": "Compare "}, second, {"type": "text", "text": "them"}]
    return {"messages": [{"role": "user", "content": parts}]}


def anthropic(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


ROWS = {
    "OpenAI": {"messages": [EXPECTED]},
    "paths": user(
        {"type": "image_url", "image_url": "a.png"}, {"type": "image", "image": "in/b.png"}
    ),
    "Responses": user(*({"type": "input_image", "image_url": url_of(x)} for x in (A, B))),
    "Anthropic": user(anthropic(A), anthropic(B)),
    "LLaVA": {
        "image": ["a.png", "in/b.png"],
        "conversations": [{"from": "human", "value": TAGGED}],
    },
    "TRL": user({"type": "image"}, {"type": "image"}) | {"images": ["a.png", url_of(B)]},
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_each_spelling_gives_the_same_message(tmp_path, row):
    assert prompt_of(data := in_file(tmp_path, row)) == EXPECTED and data.has_images


def test_a_table_and_python_hand_over_bytes_and_pictures(tmp_path):
    row = {"prompt": TAGGED, "images": [{"bytes": x, "path": "gone.png"} for x in (A, B)]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert prompt_of(find_data("data.path", str(tmp_path / "rows.parquet"))) == EXPECTED
    row = {"question": "What?", "image": access.decoded(A)}
    assert prompt_of(Dataset((Records([row]),))) == asking(1, "What?")


def test_an_image_is_read_only_inside_its_root(tmp_path):
    (inner := tmp_path / "data").mkdir()
    (tmp_path / "secret.png").write_bytes(A)
    (inner / "link.png").symlink_to(tmp_path / "secret.png")
    for name in ("../secret.png", f"file://{tmp_path}/secret.png", "link.png", "no\0ne"):
        with pytest.raises(BadRow, match="image_path"):
            prompt_of(in_file(inner, {"prompt": "?", "image": name}))
    wider = in_file(inner, {"prompt": "?", "image": "secret.png"}, image_root=str(tmp_path))
    assert prompt_of(wider) == asking(1, "?")


def test_a_web_address_is_fetched_only_if_asked(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(A)

    asked = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        row = {"prompt": "?", "image": f"http://127.0.0.1:{server.server_port}/a.png"}
        with pytest.raises(BadRow, match="fetch_images=true"):
            prompt_of(in_file(tmp_path, row))
        assert not asked and prompt_of(in_file(tmp_path, row, fetch_images=True)) == asking(1, "?")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "?", "image": url_of(b"%!PS-Adobe-3.0 EPSF-3.0")}, "bad_image"),
        ({"prompt": "<image><image>", "image": "a.png"}, "1 images for 2 places"),
        (user({"type": "image"}, {"type": "image"}), "0 images for 2 places"),
        ({"prompt": "?", "image": "huge.png"}, "image_too_large"),
        ({"messages": [asking("?"), asking(1) | {"role": "assistant"}]}, "not_text"),
    ],
)
def test_an_unusable_image_skips_its_row_with_the_reason(tmp_path, monkeypatch, row, reason):
    monkeypatch.setattr(access, "MOST_PIXELS", 10_000)
    PIL.Image.new("1", (101, 100)).save(tmp_path / "huge.png")
    with pytest.raises(BadRow, match=reason):
        prompt_of(in_file(tmp_path, json.loads(json.dumps(row))))


def test_tokens_spell_their_images_and_the_shelf_returns_them(monkeypatch):
    monkeypatch.setattr("dflash_jax.data.images.tokens._MOST_IN_MEMORY", 9000)
    shelf, pictures = ImageShelf(), [picture(n % 9) for n in range(12)]
    tokens = [7]
    for data in pictures:
        shelf.put(name_of(data), data)
        shelf.settle()
        *first, last = rows_of(name_of(data), 3)
        tokens += [*first, 9, last]
    assert [shelf.get(name) for name, _ in images_in(np.array(tokens, np.int32))] == pictures
