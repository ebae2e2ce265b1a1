"""Requests to vLLM for hidden states and answers. Every server and every reply is checked."""

import contextlib
import functools
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.config.sampler import GREEDY
from dflash_jax.config.schema import Config
from dflash_jax.data.images.access import as_data_url
from dflash_jax.data.images.tokens import has_images
from dflash_jax.data.rows import BadRow
from dflash_jax.decoding.interface import Request
from dflash_jax.errors import UserError, first_line
from dflash_jax.features.served.checkpoint import EmbeddingAndHead, FinalNorm
from dflash_jax.logs import log
from dflash_jax.servers import files, hedging
from dflash_jax.servers.command import serve_command, stated_layers
from dflash_jax.servers.endpoints import (
    Endpoint,
    Endpoints,
    TransientError,
    UnusableServer,
    is_same_name,
    json_of,
)
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.logits import scaled_and_capped
from dflash_jax.target.verify.rounding import relative_errors

_T = TypeVar("_T")
_PROBE = "Seven ferries crossed the strait before noon, and the harbour master counted"
_PROBE_TOKENS, _TOP = 16, 10
# Mean error of the likeliest tokens' log-probabilities. In bf16, logits of 32 have steps of 0.25.
_LOG_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.25, torch.bfloat16: 0.25}
_BETWEEN_SERVERS = 0.15  # relative error; 64 layers in bf16 round by 0.1
# vLLM keeps no states for a whole batch once a request in it has no room for a drafted token.
_SPARE_POSITIONS = 2
_NO_PARAMETERS = "repeat_penalty", "return_token_ids"  # of a request, which vLLM's sampler lacks
_POLL = 0.02  # seconds
_LAST_REPLIES = 10.0  # seconds to wait for them, so that their files can be deleted


class _WrongModel(UnusableServer):
    """At the start it ends the job, since nothing is lost by that."""


class _Server(NamedTuple):
    model: str  # the name to ask for
    layers: list[int]
    longest: int  # of a prompt and its answer


class Client:
    """`layers` are vLLM's ids."""

    def __init__(
        self,
        config: Config,
        info: TargetInfo,
        matrices: EmbeddingAndHead,
        layers: list[int],
    ) -> None:
        asked = config.generate.model_copy(update={"server": config.target.servers})
        self.endpoints = Endpoints(asked, "target.servers")
        self.layers = layers
        self.command = serve_command(config.target, layers, config.target.gpus_per_replica or 1)
        self.norm: FinalNorm = matrices.norms[0]
        self.precision = torch.float32  # of the servers' states
        self._info, self._matrices, self._timeout = info, matrices, asked.timeout
        self._checked: dict[Endpoint, _Server] = {}
        self._checking = {endpoint: threading.Lock() for endpoint in self.endpoints}
        self._probed: tuple[Endpoint, Tensor] | None = None  # by the first server
        self._first = threading.Lock()
        self._folders: set[Path] = set()

    def connect(self, threads: ThreadPool) -> int:
        """Returns the longest document that the servers take. At least one must be up."""
        checks = {e: threads.apply_async(self._server, [e]) for e in self.endpoints}
        while not (self._checked or all(check.ready() for check in checks.values())):
            time.sleep(_POLL)
        faults, until = [], time.monotonic() + hedging.LEAST_PATIENCE
        for endpoint, check in checks.items():
            try:
                check.get(max(until - time.monotonic(), 0))
            except _WrongModel:
                raise
            except UnusableServer as fault:
                self.endpoints.set_aside(endpoint, fault)
            except (TransientError, BadRow, multiprocessing.TimeoutError) as fault:
                faults.append(
                    f"{endpoint.url}: {getattr(fault, 'detail', str(fault)) or 'it lags'}"
                )
                self.endpoints.rest(endpoint, "it is not ready")
        if not self._checked:
            raise self._refusal(faults[0])
        for problem in faults:
            log.warning("%s; it is tried again later", problem)
        self._sweep()
        return min(server.longest for server in list(self._checked.values()))

    def close(self) -> None:
        self.endpoints.is_closed, began = True, time.monotonic()

        def is_awaited(endpoint: Endpoint) -> bool:
            patience = _LAST_REPLIES / (10 if endpoint.failures else 1)
            return endpoint.requests > 0 and time.monotonic() < began + patience

        with self.endpoints:
            while any(map(is_awaited, self.endpoints)):
                time.sleep(_POLL)
        self._sweep()

    def states(self, tokens: list[int], tried: list[Endpoint]) -> Float[Tensor, "T layers H"]:
        """The last layer's are not normed."""
        return self._retrying(lambda at, server: self._states(at, server, tokens)[0], tried)

    def answer(self, request: Request, tried: list[Endpoint]) -> list[int]:
        return self._retrying(functools.partial(self._answer, request), tried)

    def _retrying(self, send: Callable[[Endpoint, _Server], _T], tried: list[Endpoint]) -> _T:
        def checked(endpoint: Endpoint) -> _T:
            try:
                return send(endpoint, self._server(endpoint))
            except TransientError:
                self._checked.pop(endpoint, None)  # it may come back as another
                raise

        try:
            return self.endpoints.retrying(checked, tried)
        except BadRow as bad:
            raise UserError(f"target.servers: {bad.detail}.") from None
        except TransientError as fault:
            raise UserError(
                f"target.servers: a request failed {self.endpoints.tries} times, last at "
                f"{tried[-1].url}: {fault}. The same command resumes."
            ) from None

    def _server(self, endpoint: Endpoint) -> _Server:
        with self._checking[endpoint]:
            if not (server := self._checked.get(endpoint)):
                self._probe(endpoint, server := self._describe(endpoint))
                self._checked[endpoint] = server
            return server

    def _describe(self, endpoint: Endpoint) -> _Server:
        response = endpoint.get(f"{endpoint.url}/models")
        with _reading(endpoint, response, "list of models"):
            models = json_of(response)["data"]
            model = next((m for m in models if stated_layers(m["id"])), models[0])
            positions = int(model.get("max_model_len") or self._info.max_positions)
            layers = stated_layers(model["id"])
        if layers is None:
            raise self._refusal(f"{endpoint.url} does not say which layers it hands out")
        if not is_same_name(name := model["id"].rpartition("@")[0], self._info.name):
            raise self._refusal(f"{endpoint.url} serves {name[:200]}, not {self._info.name}")
        if not set(self.layers) <= set(layers):
            raise self._refusal(f"{endpoint.url} hands out layers {layers}, not {self.layers}")
        return _Server(model["id"], layers, positions - _SPARE_POSITIONS)

    def _probe(self, endpoint: Endpoint, server: _Server) -> None:
        """A server's last layer, through our norm and head, must give its own log-probabilities."""
        info, head = self._info, self._matrices.head
        tokens = info.tokenizer.encode(_PROBE)[: min(_PROBE_TOKENS, server.longest)]
        asked = {"logprobs": _TOP, "return_tokens_as_token_ids": True}
        states, response = self._states(endpoint, server, tokens, **asked)
        with _reading(endpoint, response, "log-probabilities"):
            top = json_of(response)["choices"][0]["logprobs"]["top_logprobs"][0]
            ids = [int(name.removeprefix("token_id:")) for name in top]
            theirs = torch.tensor(list(top.values()), dtype=torch.float32)
        normed = torch.stack([norm(states[-1, -1]) for norm in self._matrices.norms])
        products = torch.cat([normed @ x.float().T for x in head.split(8192)], 1)
        logits = scaled_and_capped(products, info)
        errors = (logits.log_softmax(-1)[:, torch.tensor(ids) % len(head)] - theirs).abs().mean(-1)
        if not errors.min() < max(_LOG_TOLERANCES[x.dtype] for x in (states, head)):
            raise self._refusal(
                f"the last layer from {endpoint.url} does not give its own logits through the head "
                f"of {info.name}, so it has another model or other layers"
            )
        with self._first:
            if self._probed is None:
                self._probed, self.precision = (endpoint, states), states.dtype
                self.norm = self._matrices.norms[int(errors.argmin())]
        first, expected = self._probed
        if not (relative_errors(states, expected).median(0).values < _BETWEEN_SERVERS).all():
            raise self._refusal(f"{endpoint.url} gives other states than {first.url} did")

    def _states(
        self, endpoint: Endpoint, server: _Server, tokens: list[int], **asked: Any
    ) -> tuple[Float[Tensor, "T layers H"], Any]:
        if len(tokens) > server.longest:
            raise TransientError(f"its --max-model-len leaves no room for {len(tokens)} tokens")
        response = self._post(endpoint, server, tokens, max_tokens=1, **asked)
        with _reading(endpoint, response, "completion"):
            path = files.named_in(json_of(response))
        if not path:
            raise self._refusal(f"{endpoint.url} hands out no hidden states")
        with files.taking(path, self._timeout):
            self._folders.add(path.parent)
            try:
                found = safetensors.torch.load(path.read_bytes())
                states, echoed = found["hidden_states"], found["token_ids"].tolist()
            except (OSError, KeyError, safetensors.SafetensorError) as error:
                raise TransientError(f"its file cannot be read ({first_line(error)})") from None
        shape = [len(tokens), len(server.layers), self._info.config.hidden_size]
        if list(states.shape[1:]) != shape[1:] or states.dtype not in _LOG_TOLERANCES:
            raise self._refusal(
                f"{endpoint.url} gives states of {list(states.shape)} in {states.dtype}, not of "
                f"{shape} in 16 or 32 bits"
            )
        if len(states) != len(tokens) or echoed != self._info.plain(tokens).tolist():
            raise TransientError("its file holds other tokens than were sent")
        sizes = states.abs().amax(-1)
        if not (sizes.isfinite() & (sizes > 0)).all():
            raise TransientError("its file holds states that are blank or not finite")
        return states[:, [server.layers.index(layer) for layer in self.layers]], response

    def _answer(self, request: Request, endpoint: Endpoint, server: _Server) -> list[int]:
        response = self._post(
            endpoint,
            server,
            request.prompt,
            max_tokens=request.limit,
            **request.sampler.fields(),
            seed=request.seed,
            stop_token_ids=sorted(request.stops),
            return_token_ids=True,
        )
        with _reading(endpoint, response, "answer in tokens"):
            files.discard(reply := json_of(response), self._timeout)
            choice = reply["choices"][0]
            tokens, vocabulary = choice["token_ids"], range(len(self._matrices.head))
            is_whole = choice["finish_reason"] in ("stop", "length")
            if not (is_whole and tokens and all(token in vocabulary for token in tokens)):
                raise ValueError
        return tokens

    def _post(self, endpoint: Endpoint, server: _Server, prompt: list[int], **asked: Any) -> Any:
        body: dict[str, Any] = {"model": server.model, "request_id": files.request_id()}
        if not (self._info.vision and has_images(prompt)):
            return endpoint.post("completions", body | {"prompt": prompt} | GREEDY.fields() | asked)
        body["token_ids"], images = self._info.vision.collapsed(prompt)
        body["content_parts"] = [{"type": "image_url", "url": as_data_url(x)} for x in images]
        fields = GREEDY.fields() | asked
        body["sampling_params"] = {k: v for k, v in fields.items() if k not in _NO_PARAMETERS}
        try:
            return endpoint.post_beside("inference/v1/generate", body)
        except UnusableServer:
            raise self._refusal(f"{endpoint.url} takes no tokens with images") from None

    def _sweep(self) -> None:
        for folder in list(self._folders):
            files.sweep(folder, own_too=True)

    def _refusal(self, problem: str) -> _WrongModel:
        return _WrongModel(
            f"target.servers: {problem.rstrip('.')}. Start each server with: {self.command}"
        )


@contextlib.contextmanager
def _reading(endpoint: Endpoint, response: Any, what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise TransientError(f"it gave no {what}: {endpoint.said(response)}") from None
