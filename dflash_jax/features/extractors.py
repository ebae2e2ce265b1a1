"""Three paths from a pack to its features, each document as if it were alone."""

import abc
import collections
import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.data.images.tokens import has_images
from dflash_jax.data.packs import Pack
from dflash_jax.features.leads import Leads
from dflash_jax.features.sources import FeatureSource
from dflash_jax.target.gpus import staged
from dflash_jax.target.load import Target
from dflash_jax.target.packing.attention import SlicedDocuments, TiledDocuments, document_spans
from dflash_jax.target.packing.delta import uses_fla

Ids = Int[np.ndarray, " T"]
_Document = tuple[Ids, slice]  # its tokens, and its place in a pack

_PACKS_AHEAD = 8  # whose images are being decoded


class Extractor(FeatureSource):
    """A path through one replica."""

    description: str

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        # A graph has only the addresses of the weights, so this also keeps them from being freed.
        self._target, self._taps, self._leads = target, taps, Leads(target, taps)
        self._coming: Iterator[Pack] = iter(())
        self._begun = collections.deque[Sequence[int]]()  # the documents of such packs

    @abc.abstractmethod
    def __call__(self, tokens: Ids, positions: Ids) -> Float[Tensor, "T F"]: ...

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        """Documents with a lead or with images pass through the target apart from the pack."""
        while pack.documents in self._begun:
            self._begun.popleft()
        self._look_ahead()
        if not (pack.leads or has_images(pack.tokens)):
            return self._packed(pack)
        size, width = len(pack.tokens), len(self._taps) * self._target.head.shape[1]
        texts = [(x, at) for x, at in pack.whole_documents() if not has_images(x)]
        led = [(x, at) for x, at in texts if len(x) > at.stop - at.start]
        found = self._target.embedding.new_zeros(size, width)
        if len(led) < len(texts):
            found = self._packed(pack._replace(tokens=pack.tokens.clip(min=0)))
        for tokens, span in led:
            found[span] = self._leads.features(tokens, span.stop - span.start, size)
        for batch in _batches_with_images(pack):
            states = self._target.tap_with_images(self._taps, [tokens for tokens, _ in batch])
            for (tokens, span), row in zip(batch, states, strict=True):
                found[span] = row[: len(tokens)][span.start - span.stop :]
        return found

    def expect(self, packs: Iterable[Pack]) -> None:
        self._coming = iter(packs)
        self._begun.clear()
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Other threads decode the images of the next packs while the GPU is at this one."""
        if vision := self._target.info.vision:
            for pack in itertools.islice(self._coming, _PACKS_AHEAD - len(self._begun)):
                self._begun.append(pack.documents)
                for batch in _batches_with_images(pack):
                    vision.begin([tokens for tokens, _ in batch])

    def _packed(self, pack: Pack) -> Float[Tensor, "T F"]:
        return self(pack.tokens, pack.positions)


def _batches_with_images(pack: Pack) -> Iterator[list[_Document]]:
    """Launching a pass takes as long as thousands of tokens, so these may be half padding."""
    documents = [(tokens, span) for tokens, span in pack.whole_documents() if has_images(tokens)]
    return _of_like_length(documents, 0.5, 2 * len(pack.tokens))


def _of_like_length(
    documents: list[_Document], shortest: float, tokens: int
) -> Iterator[list[_Document]]:
    """Batches of at most so many tokens, whose `shortest` row is a share of their longest."""
    left = sorted(documents, key=lambda document: -len(document[0]))
    while left:
        longest = len(left[0][0])
        count = sum(len(x) >= shortest * longest for x, _ in left[: max(tokens // longest, 1)])
        yield left[:count]
        left = left[count:]


def _recurrence(target: Target) -> str:
    if not target.delta_layers:
        return ""
    kernels = "flash-linear-attention" if uses_fla(target.delta_layers[0]) else "torch"
    return f", Gated DeltaNet in {kernels}"


class Packed(Extractor):
    """The whole pack in one eager pass, with attention that keeps its documents apart."""

    is_eager = True

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        super().__init__(target, taps)
        self.description = "packed documents" + _recurrence(target)
        self.windows: set[int | None] = set()  # those that the layers asked for

    def __call__(self, tokens: Ids, positions: Ids) -> Float[Tensor, "T F"]:
        ids = staged(np.stack([tokens, positions]), self._target.device)
        documents = SlicedDocuments(positions, ids[1])
        with self._target.packing():
            out = self._target.tap(self._taps, ids[:1], position_ids=ids[1:], documents=documents)
        self.windows |= documents.windows
        return out[0]

    def _packed(self, pack: Pack) -> Float[Tensor, "T F"]:
        if self._target.device.type != "cpu":  # a GPU's kernels and allocator prefer one shape
            return super()._packed(pack)
        used = max(pack.used, 1)
        found = self(pack.tokens[:used], pack.positions[:used])
        return torch.nn.functional.pad(found, (0, 0, 0, len(pack.tokens) - used))


class Graphed(Extractor):
    """The target's own layers, compiled by torch and captured once as a CUDA graph.

    Compiled code runs only inside the constructor. Calls replay the graph, which is safe from any
    thread and costs the host one launch.
    """

    def __init__(
        self, target: Target, taps: Sequence[int], size: int, windows: Iterable[int | None]
    ) -> None:
        self.description = f"packed documents{_recurrence(target)}, compiled layers in a CUDA graph"
        super().__init__(target, taps)
        self._ids = ids = torch.zeros(2, size, dtype=torch.long, device=target.device)
        self._graph = torch.cuda.CUDAGraph()

        def forward(tokens: Tensor, positions: Tensor) -> Tensor:
            documents = TiledDocuments(positions, windows)
            inputs = {"position_ids": positions[None], "documents": documents}
            return target.tap(taps, tokens[None], **inputs)[0]

        with target.packing(), _compiled(target), torch.cuda.device(target.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                forward(*ids)
            # JAX may be compiling on another thread; only this one's CUDA calls concern the graph.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._features = forward(*ids)

    def __call__(self, tokens: Ids, positions: Ids) -> Float[Tensor, "T F"]:
        with torch.cuda.device(self._target.device):
            self._ids.copy_(staged(np.stack([tokens, positions]), self._target.device))
            self._graph.replay()
        return self._features


@contextlib.contextmanager
def _compiled(target: Target) -> Iterator[None]:
    # Layers share their compiled code. Past its limit on variants dynamo would run them eagerly,
    # where flex attention is dense; fullgraph makes that an error.
    with contextlib.ExitStack() as undo:
        for layer in target.layers:
            layer.forward = torch.compile(layer.forward, fullgraph=True, dynamic=False)
            undo.callback(delattr, layer, "forward")
        # Once asked for hidden states, transformers leaves hooks behind that dynamo cannot trace.
        for module in target.layers.modules():
            hooks = module._forward_hooks
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("transformers.utils"):
                    undo.callback(hooks.__setitem__, key, hooks.pop(key))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # for a router
        undo.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        yield


class Bucketed(Extractor):
    """Documents of like length as rows of a batch, through the target's own code.

    Rows are padded on the right, which a causal model cannot see, so this suits any target.
    """

    description = "batches of documents bucketed by length"
    is_eager = True

    def __call__(self, tokens: Ids, positions: Ids) -> Float[Tensor, "T F"]:
        target = self._target
        width = len(self._taps) * target.embedding.shape[1]
        features = target.embedding.new_empty(len(tokens), width)
        documents = [(tokens[span], span) for span in document_spans(positions)]
        for batch in _of_like_length(documents, 0.75, 2 * len(tokens)):
            rows = np.stack([np.resize(own, len(batch[0][0])) for own, _ in batch])
            states = target.tap(self._taps, staged(rows, target.device))
            for (own, span), row in zip(batch, states, strict=True):
                features[span] = row[: len(own)]
        return features
