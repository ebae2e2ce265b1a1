"""A target's image processor: the tokens that an image becomes, and the pixels for its tower."""

import collections
import concurrent.futures
import copy
import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers
from torch import Tensor

from dflash_jax.data.images.access import decoded
from dflash_jax.data.images.tokens import ImageShelf, Tokens, images_in, name_of, plain, rows_of
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError, first_line
from dflash_jax.target.gpus import gpu_count

_AHEAD, _THREADS = 32, 8  # for each GPU: batches whose pixels are made early, and by how many
_TYPES = "token_type_ids", "mm_token_type_ids"  # which say of each token whether it is an image's
_Names = tuple[tuple[int, ...], ...]  # of each row's images


class _Expansion(NamedTuple):
    text: str  # that takes the place of a template's placeholder
    before: int  # tokens of it before the first row
    rows: int
    after: int
    values: int  # of its pixels


class Vision:
    """It is pickled for workers, each of which builds its own processor."""

    def __init__(self, model: str, options: dict[str, Any], config: Any, tokenizer: Any) -> None:
        self._model, self._options = model, options
        self._config, self._tokenizer = config, tokenizer
        self.shelf = ImageShelf()
        self.placeholder: str = str(self._processor.image_token)
        self.token: int = tokenizer.convert_tokens_to_ids(self.placeholder)
        self._expansions: dict[tuple[int, int], _Expansion] = {}
        self._begun = collections.OrderedDict[_Names, concurrent.futures.Future[Any]]()

    def __getstate__(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if k not in ("_processor", "_threads")}
        return own | {"_begun": collections.OrderedDict()}

    @property
    def identity(self) -> list[Any]:
        """All that decides what an image becomes."""
        stated = self._processor.image_processor.to_dict()
        return [{k: v for k, v in stated.items() if not k.endswith(("_type", "_class"))}]

    @functools.cached_property
    def _processor(self) -> Any:
        """Without its parts for video and audio, which would need further packages."""
        tokenizer = copy.deepcopy(self._tokenizer)  # some processors add tokens to it
        if tokenizer.pad_token is None:  # a batch's texts are padded, and then not used
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
        try:
            whole = transformers.PROCESSOR_MAPPING[type(self._config)]
            lenient = type(whole.__name__, (whole,), {"check_argument_for_proper_class": _any_part})
            stated, _ = whole.get_processor_dict(self._model, **self._options)
            known = inspect.signature(whole.__init__).parameters
            parts = dict.fromkeys(whole.get_attributes()) | {
                "image_processor": transformers.AutoImageProcessor.from_pretrained(
                    self._model, **self._options
                ),
                "tokenizer": tokenizer,
            }
            return lenient(**{k: v for k, v in stated.items() if k in known} | parts)
        except Exception as error:  # transformers and the hub raise many kinds
            raise UserError(
                f"The data has images, but the image processor of {self._model} cannot be loaded: "
                f"{first_line(error).rstrip('.')}. To skip those rows, set target.vision=false."
            ) from None

    def expand(self, prompt: str, images: Sequence[bytes]) -> tuple[str, list[int]]:
        """The prompt as the processor would write it, and the tokens for its images' rows."""
        first, *rest = prompt.split(self.placeholder)
        if len(rest) != len(images):
            raise BadRow(
                "template", f"the prompt has places for {len(rest)} of its {len(images)} images"
            )
        parts, rows = [first], []
        for data, following in zip(images, rest, strict=True):
            expansion = self._expansion(_size_of(data))
            self.shelf.put(name := name_of(data), data)
            parts += [expansion.text, following]
            rows += rows_of(name, expansion.rows)
        return "".join(parts), rows

    def collapsed(self, tokens: Tokens) -> tuple[list[int], list[bytes]]:
        """The tokens with one placeholder for each image, as engines take them; and the images."""
        kept, images = np.ones(len(tokens), bool), []
        for name, rows in images_in(tokens):
            images.append(self.shelf.get(name))
            found = self._expansion(_size_of(images[-1]))
            kept[rows[0] - found.before : rows[-1] + 1 + found.after], kept[rows[0]] = False, True
        return plain(tokens, self.token)[kept].tolist(), images

    def values(self, tokens: Tokens) -> int:
        """The numbers that the processor makes of these tokens' images."""
        sizes = (_size_of(self.shelf.get(name)) for name, _ in images_in(tokens))
        return sum(self._expansion(size).values for size in sizes)

    def begin(self, rows: Sequence[Tokens]) -> None:
        """Starts on the pixels for a later call of `inputs`."""
        if all(names := _names(rows)) and names not in self._begun:
            self._begun[names] = self._threads.submit(self._pixels, names)
        while len(self._begun) > _AHEAD * max(gpu_count(), 1):
            self._begun.popitem(last=False)[1].cancel()

    def inputs(
        self, rows: Sequence[Tokens], device: torch.device, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """The whole model's arguments for rows of equal length, each of which has images."""
        found, ids = dict(self._awaited(_names(rows))), np.stack(rows)
        found.pop("attention_mask", None)
        found |= {key: torch.from_numpy(ids < 0).long() for key in found.keys() & _TYPES}
        ids = np.where(ids == self.token, 0, ids)  # the model refuses a place that has no image
        found["input_ids"] = torch.from_numpy(plain(ids, self.token))
        moved = {key: value.to(device) for key, value in found.items()}  # or the host would cast
        return {key: x.to(dtype) if x.is_floating_point() else x for key, x in moved.items()}

    @functools.cached_property
    def _threads(self) -> concurrent.futures.Executor:
        count = min(len(os.sched_getaffinity(0)), _THREADS * max(gpu_count(), 1))
        return concurrent.futures.ThreadPoolExecutor(count, "images")

    def _awaited(self, names: _Names) -> Any:
        begun = self._begun.pop(names, None)
        return begun.result() if begun else self._pixels(names)

    def _pixels(self, names: _Names) -> Any:
        return self._processed([[decoded(self.shelf.get(name)) for name in row] for row in names])

    def _processed(self, images: list[list[PIL.Image.Image]]) -> Any:
        text = [self.placeholder * len(row) for row in images]
        padding = {"padding": True} if len(images) > 1 else {}
        return self._processor(
            text=text, images=images, add_special_tokens=False, return_tensors="pt", **padding
        )

    def _expansion(self, size: tuple[int, int]) -> _Expansion:
        if size not in self._expansions:
            try:
                made = self._processed([[PIL.Image.new("RGB", size)]])
            except ValueError as error:
                raise BadRow(
                    "bad_image", f"the target does not take it: {first_line(error)}"
                ) from None
            ids = made["input_ids"][0].tolist()
            if len(rows := np.flatnonzero(np.array(ids) == self.token).tolist()) < 2:
                raise BadRow("bad_image", "it is too small for the target")
            text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            values = max(x.numel() for x in made.values() if isinstance(x, Tensor))
            after = len(ids) - 1 - rows[-1]
            self._expansions[size] = _Expansion(text, rows[0], len(rows), after, values)
        return self._expansions[size]


def takes_images(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _names(rows: Sequence[Tokens]) -> _Names:
    return tuple(tuple(name for name, _ in images_in(tokens)) for tokens in rows)


@functools.lru_cache(maxsize=64)
def _size_of(data: bytes) -> tuple[int, int]:
    """It decodes the image, so that a damaged one loses its row and not the run."""
    return decoded(data).size


def _any_part(*_: Any) -> None:
    return None
