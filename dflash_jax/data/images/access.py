"""From an image as a row names it to a data URL, which is how a chat holds it."""

import base64
import binascii
import contextlib
import io
import urllib.parse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import PIL.Image
import PIL.ImageOps

from dflash_jax.data.rows import BadRow
from dflash_jax.errors import first_line

MOST_BYTES, MOST_PIXELS = 10 << 20, 1 << 26
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"  # others may start a program
_FETCH_SECONDS = 30


class ImageAccess(NamedTuple):
    """The settings `data.image_root` and `data.fetch_images`."""

    root: str | None = None
    fetches: bool = False

    def data_url(self, name: str, place: str) -> str:
        """`place` is the row's file and line."""
        return as_data_url(self.read(name, place))

    def read(self, name: str, place: str) -> bytes:
        if name.startswith("data:"):
            return _within_limit(bytes_of(name))
        if name.lower().startswith(("http://", "https://")):
            return self._fetched(name)
        file = Path(place.rpartition(":")[0])
        if not (self.root or file.is_file()):
            raise BadRow("image_path", "rows that are in no file need data.image_root")
        root = Path(self.root).expanduser() if self.root else file.parent
        if name.startswith("file://"):
            name = urllib.parse.unquote(name.removeprefix("file://"))
        try:
            if not (path := (root / name).resolve()).is_relative_to(root.resolve()):
                raise BadRow("image_path", f"{name[:200]} lies outside {root}; set data.image_root")
            if not path.is_file():
                raise BadRow("image_path", f"{root} has no file {name[:200]}; set data.image_root")
            with path.open("rb") as source:
                return _within_limit(source.read(MOST_BYTES + 1))
        except (OSError, ValueError) as error:
            raise BadRow(
                "image_path", f"cannot read {name[:200]!r}: {first_line(error)[:200]}"
            ) from None

    def _fetched(self, url: str) -> bytes:
        if not self.fetches:
            raise BadRow("image_url", "web addresses are fetched only with data.fetch_images=true")
        data = b""
        try:
            with httpx.stream(
                "GET", url, timeout=_FETCH_SECONDS, follow_redirects=True
            ) as response:
                if not response.is_success:
                    raise BadRow("image_url", f"its server answers {response.status_code}")
                for part in response.iter_bytes():
                    data = _within_limit(data + part)
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # whose text may hold a signed URL
            raise BadRow("image_url", f"it cannot be fetched ({type(error).__name__})") from None
        return data


def as_data_url(data: bytes) -> str:
    with opened(data) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def bytes_of(data_url: str) -> bytes:
    try:
        return base64.b64decode(data_url.partition(",")[2])
    except (binascii.Error, ValueError):
        raise BadRow("bad_image", "its base64 is damaged") from None


def unreadable(value: Any) -> dict[str, str]:
    """Stands in a row for what JSON cannot hold, so that it is not overlooked. An image is kept."""
    marked = {"unreadable": type(value).__name__}
    if isinstance(value, PIL.Image.Image):
        decoded_image(value).save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        with contextlib.suppress(BadRow):
            marked["url"] = as_data_url(value)
    return marked


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Any]:
    """Only its header has been read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise PIL.Image.DecompressionBombError
        yield image
    except PIL.Image.DecompressionBombError:
        raise BadRow("image_too_large", f"an image may have {MOST_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError):
        raise BadRow("bad_image", f"it is cut short, or none of {', '.join(_FORMATS)}") from None


def decoded(data: bytes) -> PIL.Image.Image:
    with opened(data) as image:
        return decoded_image(image)


def decoded_image(image: Any) -> PIL.Image.Image:
    """As vLLM takes it: upright, and on white where it is transparent."""
    upright: Any = PIL.ImageOps.exif_transpose(image)
    if not upright.has_transparency_data:
        return upright.convert("RGB")
    white = PIL.Image.new("RGBA", upright.size, "white")
    return PIL.Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


def _within_limit(data: bytes) -> bytes:
    if len(data) > MOST_BYTES:
        raise BadRow("image_too_large", f"an image may have {MOST_BYTES >> 20} MiB")
    return data
