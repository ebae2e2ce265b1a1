"""A logged request with its response, from the APIs of OpenAI and Anthropic, to a plain chat's row.

Gateways and batch jobs put their own envelopes around those, which differ in little but names.
"""

from typing import Any, NamedTuple

from dflash_jax.data.messages import (
    MEDIA,
    Message,
    fields_of,
    first,
    messages_of,
    text_of,
    unquoted,
)
from dflash_jax.data.rows import BadRow

# Rows of a log that no change to it would make usable. They are counted, but stop no run.
FAILED, OTHER_REQUEST = "failed_request", "other_request"

_REQUESTS = (
    *("request", "request_body", "body", "params", "modelinput"),
    *("standard_logging_object", "proxy_server_request"),  # LiteLLM's
)
_OPTIONS = "model_parameters", "extra_body"
_RESPONSES = "response", "response_body", "result", "modeloutput", "output", "body", "message"
_FAILURES = {"failure", "failed", "error", "errored", "cancelled", "canceled", "expired"}
_CUT = "max_tokens", "stop_sequence", "model_context_window_exceeded", "pause_turn", "refusal"
_REDACTED = "redacted-by-litellm", "litellm_truncated"
_READ = "system", "tools", "functions", "chat_template_kwargs", "reasoning_effort", *MEDIA

Fields = dict[str, Any]


class Exchange(NamedTuple):
    """What a row of a log holds."""

    request: Fields  # with the row's own fields
    response: Fields | None

    @property
    def items(self) -> list[Any]:
        """The request's messages, or its `input`."""
        said = self.request.get("messages") or self.request.get("input") or []
        listed = unquoted(said)
        return listed if _are_items(listed) else [{"role": "user", "content": said}] * bool(said)


def flattened(fields: Fields) -> Fields:
    """A row's fields, and those of the request in it. Its own win, unless they are empty."""
    for key in (*_REQUESTS, *_OPTIONS):
        inner = fields_of(unquoted(fields.get(key)))
        if inner and (
            key in _OPTIONS or inner.keys() & {"messages", "input", "prompt", *_REQUESTS}
        ):
            own = {k: v for k, v in fields.items() if k != key and v not in ("", "{}", {}, [])}
            return flattened(inner | own)
    if "model" not in fields and (response := response_in(fields)) and "model" in response:
        return fields | {"model": response["model"]}
    return fields


def response_in(fields: Fields) -> Fields | None:
    choices = fields["choices"] if isinstance(fields.get("choices"), list) else []
    if any(fields_of(choice).keys() & {"message", "delta", "finish_reason"} for choice in choices):
        return fields
    if fields.get("object") == "response" or _are_items(fields.get("output"), typed=True):
        return fields
    if fields.get("type") == "message" and fields.get("role") == "assistant":
        return fields
    inner = (fields_of(unquoted(fields[key])) for key in _RESPONSES if key in fields)
    return next(filter(None, map(response_in, inner)), None)


def exchange_in(fields: Fields) -> Exchange | None:
    """None if the row is not from a log."""
    request = flattened(fields)
    response, has_chat = response_in(request), "messages" in request or "input" in request
    is_wrapped = any(key in fields and key not in request for key in _REQUESTS)
    is_request = "call_type" in request or ("input" in request and "instructions" in request)
    is_request |= "input" in request and ("model" in request or _are_items(request["input"]))
    is_request &= response is not None or not request.keys() & {"instruction", "output"}
    if response or is_wrapped or is_request or ("messages" in request and _failure(request)):
        return Exchange(request, response) if has_chat or response or is_wrapped else None
    return None


def as_chat_row(exchange: Exchange, unused: set[str]) -> Fields:
    """`messages` with the answer, and what else the template is given."""
    request, response = exchange
    refuse_failure(request)
    if not (request.get("messages") or request.get("input")):
        if "prompt" in request and not response:
            return {key: request[key] for key in ("prompt", *_READ) if key in request}
        raise _without_chat(request)
    if not response and (logged := first(request, "response", "response_body")):
        response = _plain_response(logged)
    if request.get("previous_response_id") or request.get("conversation"):
        raise BadRow(
            "missing_history", "its earlier turns were kept by the server, and are not here"
        )
    messages = messages_of(_as_turns(exchange.items), unused)
    if response:
        messages = _answered(messages, answer_in(response))
    if any(mark in str(part) for mark in _REDACTED for m in messages for part in m.values()):
        raise BadRow("redacted", "the gateway has removed or shortened its text")
    row = {key: request[key] for key in _READ if key in request}
    row |= {"system": request["instructions"]} if request.get("instructions") else {}
    row |= {"reasoning_effort": fields_of(request.get("reasoning")).get("effort")} | row
    thinking = fields_of(request.get("thinking")).get("type")
    return fields_of(
        row | {"messages": messages, "enable_thinking": thinking and thinking != "disabled"}
    )


def refuse_failure(fields: Fields) -> None:
    if problem := _failure(fields):
        raise BadRow(FAILED, problem)


def _failure(fields: Fields) -> str | None:
    """A dataset's own columns may have such names, but its chats have their answers."""
    parts = [fields_of(unquoted(fields.get(key))) for key in _RESPONSES]
    for part in [fields] * (not _ends_with_an_answer(fields.get("messages"))) + parts:
        status = str(first(part, "status_code", "statuscode", "status", "type")).lower()
        if status in _FAILURES or (status.isdecimal() and int(status[:9]) >= 400):
            return f"its status is {status[:20]}"
        if part.get("error") or part.get("error_str"):
            return "it has an error"
    return None


def _ends_with_an_answer(messages: Any) -> bool:
    return _are_items(messages) and fields_of(messages[-1]).get("role") == "assistant"


def _without_chat(request: Fields) -> BadRow:
    if "prompt" in request:
        return BadRow(
            OTHER_REQUEST,
            "a plain completion has no chat; data.columns can name its prompt and answer",
        )
    return BadRow(
        "missing_request",
        "a response needs its request, in JSON; for a batch, name its input file too",
    )


def _plain_response(logged: Any) -> Fields | None:
    """Some logs keep only the answer's text, or its message."""
    value = unquoted(logged)
    if isinstance(value, list) or str(logged).startswith(("data:", "event:")):
        if str(logged).startswith(("data:", "event:")) or not _are_items(value, typed=True):
            raise _streamed()
        return {"output": value}
    fields = fields_of(value)
    if fields.get("object") == "list" or "results" in fields:
        raise BadRow(OTHER_REQUEST, "it asks for no text, as a request for embeddings does")
    if isinstance(logged, str) and value != {}:
        return {"role": "assistant", "content": logged}
    if fields and "content" not in fields and "tool_calls" not in fields:
        raise BadRow(
            "unknown_form", "the response is of no known API; data.columns can name its answer"
        )
    return {"role": "assistant"} | fields if fields else None


def _streamed() -> BadRow:
    return BadRow(
        "streamed",
        "the response is in pieces; to have it written anew, set data.columns={ignored: response}",
    )


def answer_in(response: Fields) -> Message:
    refuse_failure(response)
    if "choices" in response:
        choice = fields_of(response["choices"][0])
        if "message" not in choice:
            raise _streamed() if "delta" in choice else _without_chat({"prompt": ""})
        turns = [{"role": "assistant", "content": ""} | fields_of(choice["message"])]
        reason = choice.get("finish_reason")
    elif "role" in response:
        turns = [{k: v for k, v in response.items() if k in ("role", "content", "tool_calls")}]
        reason = "length" if response.get("stop_reason") in _CUT else None
    else:
        turns = _as_turns(response.get("output") or [{"role": "assistant", "content": ""}])
        reason = "length" if response.get("status") in ("incomplete", "in_progress") else None
    if len(found := messages_of(turns, set())) > 1 or found[0]["role"] != "assistant":
        raise BadRow("bad_message", "the response holds the results of tools that its server ran")
    return found[0] | ({"finish_reason": reason} if reason else {})


def _answered(messages: list[Message], answer: Message) -> list[Message]:
    """A request may end with the answer's first words. Some logs put the whole answer there."""
    if messages[-1]["role"] != "assistant":
        return [*messages, answer]
    begun = messages[-1]["content"]
    whole = answer["content"] if answer["content"].startswith(begun) else begun + answer["content"]
    return [*messages[:-1], answer | {"content": whole}]


def _are_items(value: Any, typed: bool = False) -> bool:
    if not (isinstance(value, list) and value and all(isinstance(x, dict) for x in value)):
        return False
    kinds = "message", "reasoning", "function_call", "function_call_output"
    has_role = any({"role", "from"} & fields_of(item).keys() for item in value)
    return any(item.get("type") in kinds for item in value) or (has_role and not typed)


def _as_turns(items: list[Any]) -> list[Any]:
    """The Responses API lists reasoning, words and each call apart. They make one message."""
    turns: list[Any] = []
    for item in items:
        fields = fields_of(item)
        kind = fields.get("type", "message")
        if kind == "function_call_output":
            said = {"content": fields.get("output"), "tool_call_id": fields.get("call_id")}
            turns.append({"role": "tool", **said})
        elif kind in ("reasoning", "function_call") or _goes_on(turns, fields):
            if not (turns and fields_of(turns[-1]).get("role") == "assistant"):
                turns.append({"role": "assistant", "content": ""})
            turns[-1] = _with_item(fields_of(turns[-1]), fields)
        elif "role" in fields or "from" in fields:
            turns.append(
                {key: value for key, value in fields.items() if key not in ("status", "phase")}
            )
        else:
            raise BadRow(
                "bad_message", f"an item of the type {str(kind)[:40]!r} is no part of a chat"
            )
    return turns


def _goes_on(turns: list[Any], fields: Fields) -> bool:
    is_answer = fields.get("type") == "message" and fields.get("role") == "assistant"
    return is_answer and bool(turns) and fields_of(turns[-1]).get("role") == "assistant"


def _with_item(turn: Fields, item: Fields) -> Fields:
    if item["type"] == "function_call":
        call = {"id": item.get("call_id"), "function": item}
        return turn | {"tool_calls": [*turn.get("tool_calls", ()), call]}
    # A reasoning item's `summary` is another model's words.
    key = "reasoning_content" if item["type"] == "reasoning" else "content"
    return turn | {key: text_of(turn.get(key)) + text_of(item.get("content"))}
