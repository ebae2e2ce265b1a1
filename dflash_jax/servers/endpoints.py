"""Sending requests to several servers: the least busy one first, and another when one fails."""

import contextlib
import ipaddress
import os
import re
import threading
import time
from collections.abc import Callable, Container, Iterator
from pathlib import PurePosixPath
from typing import Any, TypeVar

import httpx
import tenacity

from dflash_jax.config.schema import GenerateConfig
from dflash_jax.config.values import addresses_in
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError, first_line
from dflash_jax.logs import log

_T = TypeVar("_T")
FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_SETTING = "generate.server"
_ROW_AT_FAULT = 400, 413, 422
_TRANSIENT = 408, 409, 425, 429
_BRIEF = 20.0  # seconds for a request that generates nothing
_WARN_AFTER = 3  # failures in a row
_SET_ASIDE_AFTER = 3  # requests in a row that it refused and another server took
CONCURRENCY = 64  # for each server


class TransientError(Exception):
    """A request may succeed if it is sent again."""

    def __init__(self, problem: str, retry_after: str = "") -> None:
        super().__init__(problem)
        self.least_wait = float(retry_after) if retry_after.isdecimal() else 0.0


class UnusableServer(UserError):
    """No request to this server can succeed."""


def json_of(response: httpx.Response) -> Any:
    """Raises `ValueError` for a body that is no JSON."""
    try:
        return response.json()
    except RecursionError:
        raise ValueError from None


def is_same_name(one: str, other: str) -> bool:
    """Whether two names of models differ at most in how much of a folder's path they give."""
    parts = (PurePosixPath(re.sub(r"^(~/|\.\./)+", "", name)).parts for name in (one, other))
    short, long = sorted(parts, key=len)
    return short == long[len(long) - len(short) :] and bool(short)


class Endpoint:
    def __init__(self, address: str, asked: GenerateConfig, setting: str) -> None:
        self._key_variable, self._setting = asked.key_variable, setting
        try:
            url = httpx.URL(address.strip())
        except (httpx.InvalidURL, UnicodeError):
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
            raise UserError(
                f"{setting} must look like http://localhost:8000/v1. A key goes in the "
                f"variable {asked.key_variable}."
            )
        base = url.path.removesuffix("/").removesuffix("/chat/completions") or "/v1"
        self.url = url.copy_with(path=base)
        self._key = os.environ.get(asked.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{asked.key_variable} holds characters that no key has.")
        self.client = self._connect(asked.timeout)
        self.requests = self.failures = self.refusals = 0  # under way; in a row; in a row
        self.resting_until = self.heard = 0.0  # when it last answered
        self.is_set_aside, self._aliases = False, set[str]()

    def _connect(self, timeout: float) -> httpx.Client:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        try:
            return httpx.Client(
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
                limits=limits,
                # With a transport of its own, httpx takes no proxy from the environment.
                transport=httpx.HTTPTransport(limits=limits) if _is_here(self.url.host) else None,
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise UserError(
                f"{self._setting}: the proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY cannot be "
                f"used for {self.url}. Unset it, or for SOCKS install `httpx[socks]`."
            ) from None

    def post(self, route: str, body: dict[str, Any]) -> httpx.Response:
        return self._send("POST", f"{self.url}/{route}", json=body)

    def post_beside(self, route: str, body: dict[str, Any]) -> httpx.Response:
        """To a route outside the OpenAI API."""
        return self._send("POST", f"{str(self.url).removesuffix('/v1')}/{route}", json=body)

    def get(self, url: str) -> httpx.Response:
        return self._send("GET", url, timeout=_BRIEF)

    def _send(self, method: str, url: str, **details: Any) -> httpx.Response:
        try:
            response = self.client.request(method, url, **details)
        except (UnicodeError, ValueError):
            raise BadRow("bad_encoding", "the row cannot be sent as JSON") from None
        except (httpx.HTTPError, RuntimeError) as error:  # the second once it is closed
            raise TransientError(self._without_key(first_line(error))) from None
        if response.is_success:
            return response
        problem = f"status {response.status_code}: {self.said(response)}"
        if response.status_code in _ROW_AT_FAULT:
            raise BadRow("refused", f"the server answers {problem}")
        if response.is_server_error or response.status_code in _TRANSIENT:
            raise TransientError(problem, response.headers.get("Retry-After", ""))
        advice = f"Check {self._setting}"
        advice += ", and that --target is the served model's name" * (self._setting == _SETTING)
        if response.status_code in (401, 403):
            advice = f"Only a key in {self._key_variable} is sent"
            advice += ", and there is none" * (not self._key)
            advice += ". Put it there, or name another variable with generate.key_variable"
        raise UnusableServer(f"{response.url} answers {problem}. {advice}.")

    def are_aliases(self, one: str, other: str) -> bool:
        """Whether both name one model. vLLM replies with the first of a model's names."""
        if is_same_name(one, other) or {one, other} <= self._aliases:
            return True
        with contextlib.suppress(
            TransientError, BadRow, ValueError, LookupError, TypeError, AttributeError
        ):
            listed = json_of(self.get(f"{self.url}/models"))["data"]
            roots = {model["id"]: model.get("root") for model in listed}
            if roots[one] and roots[one] == roots[other]:
                self._aliases = {one, other}
        return {one, other} <= self._aliases

    def said(self, response: httpx.Response) -> str:
        return " ".join(self._without_key(response.text).split())[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _is_here(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"


class Endpoints:
    """Use it as a context manager.

    A server that fails is rested, for longer each time. One that cannot work is set aside, unless
    it is the last.
    """

    def __init__(self, asked: GenerateConfig, setting: str = _SETTING) -> None:
        self._all = [Endpoint(url, asked, setting) for url in addresses_in(asked.server)]
        self.tries = (asked.retries + 1) * len(self._all)
        self.is_closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        self.is_closed = True
        for endpoint in self._all:
            endpoint.client.close()

    def require_open(self) -> None:
        if self.is_closed:
            raise UserError("The servers are no longer in use.")

    @property
    def usable(self) -> list[Endpoint]:
        return [endpoint for endpoint in self._all if not endpoint.is_set_aside]

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __str__(self) -> str:
        return ", ".join(str(endpoint.url) for endpoint in self._all)

    def retrying(self, send: Callable[[Endpoint], _T], tried: list[Endpoint] | None = None) -> _T:
        """Sends to the least `tried` server, and waits only once every server has failed."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_attempt(self.tries),
            wait=self._wait,
            reraise=True,
        )
        return retrying(self._try, send, [] if tried is None else tried)

    def _try(self, send: Callable[[Endpoint], _T], tried: list[Endpoint]) -> _T:
        """A row is at fault only if every server refuses it."""
        refusers: dict[Endpoint, BadRow] = {}
        while endpoint := self._choose(tried, refusers):
            try:
                result = send(endpoint)
            except TransientError as fault:
                self.rest(endpoint, str(fault))
                raise
            except UnusableServer as fault:
                self.set_aside(endpoint, fault)
            except BadRow as bad:
                if bad.reason != "refused":
                    raise
                refusers[endpoint] = bad
            else:
                endpoint.failures = endpoint.refusals = 0
                endpoint.heard = time.monotonic()
                self._blame(refusers)
                return result
            finally:
                with self._lock:
                    endpoint.requests -= 1
        raise next(iter(refusers.values()))

    def _choose(self, tried: list[Endpoint], passed_over: Container[Endpoint]) -> Endpoint | None:
        self.require_open()
        with self._lock:
            now, others = time.monotonic(), [e for e in self.usable if e not in passed_over]
            endpoint = min(
                others,
                key=lambda e: (tried.count(e), e.resting_until > now, e.requests),
                default=None,
            )
            if endpoint:
                tried.append(endpoint)
                endpoint.requests += 1
            return endpoint

    def _blame(self, refusers: dict[Endpoint, BadRow]) -> None:
        """Another server took what these refused. One that has answered may just have less room."""
        for endpoint, bad in refusers.items():
            endpoint.refusals += 1
            if endpoint.refusals >= _SET_ASIDE_AFTER and not endpoint.heard:
                self.set_aside(endpoint, UnusableServer(f"{endpoint.url}: {bad.detail}."))

    def set_aside(self, endpoint: Endpoint, fault: UnusableServer) -> None:
        """Raises `fault` if no other server is left."""
        with self._lock:
            if self.usable == [endpoint]:
                raise fault
            if not endpoint.is_set_aside:
                endpoint.is_set_aside = True
                log.warning("%s This server is set aside, and the others take its rows", fault)

    def rest(self, endpoint: Endpoint, fault: str) -> None:
        with self._lock:
            endpoint.failures += 1
            rest = FIRST_WAIT * 2 ** min(endpoint.failures, 16)
            endpoint.resting_until = time.monotonic() + min(rest, _LONGEST_WAIT)
            if endpoint.failures == _WARN_AFTER:
                sequel = "its rows go to the other servers" if len(self) > 1 else "trying again"
                log.warning("%s: %s; %s", endpoint.url, fault, sequel)

    def _wait(self, state: Any) -> float:
        rounds, more = divmod(state.attempt_number, len(self))
        if more:
            return 0.0
        doubling = FIRST_WAIT * 2 ** (rounds - 1) + tenacity.wait_random(0, FIRST_WAIT)(state)
        return min(max(doubling, state.outcome.exception().least_wait), _LONGEST_WAIT)
