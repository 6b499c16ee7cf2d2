import json
import logging
import re
import socket

import grpc
import pytest

from smg.telemetry import logs
from tests.support.gateway import END, HELLO, both_modes, eventually

CHAT = "/v1/chat/completions"


def lines_of(gw, request_id):
    def found():
        return [json.loads(line) for line in gw.log.splitlines() if f'"request_id": "{request_id}"' in line]

    assert eventually(lambda: any(line["message"] == "Request ended" for line in found()))
    return found()


@both_modes
def test_the_id_in_the_response_names_one_log_line(observed, stream):
    observed.say("a", " b", END)
    response = observed.post(CHAT, messages=HELLO, stream=stream)
    (line,) = lines_of(observed, response.headers["x-request-id"])
    assert (line["level"], line["api"], line["outcome"], line["completion_tokens"]) == ("debug", CHAT, "ok", 3)
    assert line["worker"] in [engine.url for engine in observed.engines]


@pytest.mark.parametrize("path", ["/readiness", "/nowhere", CHAT])
def test_every_response_has_an_id_of_its_own(observed, path):
    first, second = (observed.http.get(path).headers["x-request-id"] for _ in range(2))
    assert first != second and re.fullmatch("[0-9a-f]{32}", first)


@pytest.mark.parametrize(
    ("offered", "kept"),
    [
        (b"req_1.a-B:2", True),
        (b"a" * 128, True),
        (b"a" * 129, False),
        (b"a b", False),
        (b'"<', False),
        (b"\xe9", False),
    ],
)
def test_a_clients_id_is_kept_only_if_short_and_plain(observed, offered, kept):
    given = observed.http.get("/readiness", headers={"x-request-id": offered}).headers["x-request-id"]
    assert given == offered.decode() if kept else re.fullmatch("[0-9a-f]{32}", given)


def test_a_workers_error_is_logged_without_the_prompt_that_it_quotes(observed):
    observed.say(END, fail=grpc.StatusCode.INTERNAL, fail_detail="cannot run 'my secret plan'")
    response = observed.post(CHAT, messages=[{"role": "user", "content": "my secret plan"}])
    assert "my secret plan" in response.text
    *retries, last = lines_of(observed, response.headers["x-request-id"])
    assert retries and (last["level"], last["outcome"], last["worker_status"]) == ("warning", "worker", 13)
    assert "secret plan" not in observed.log


def test_a_malformed_header_is_not_logged(observed):
    with socket.create_connection(("127.0.0.1", observed.http.base_url.port)) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\nauthorization: Bearer secret-key\x00\r\n\r\n")
        assert b" 400 " in client.recv(4096)
    assert "secret-key" not in observed.log


@pytest.mark.parametrize("formatter", [logs._Plain(), logs._Json()], ids=["plain", "json"])
def test_an_exception_keeps_its_frames_and_loses_its_message(formatter):
    prompt = "my secret plan"
    with pytest.raises(ValueError, match=prompt) as caught:
        raise ValueError(prompt) from KeyError(prompt)
    text = formatter.format(logging.makeLogRecord({"msg": "Failed", "exc_info": (ValueError, caught.value, None)}))
    assert prompt not in text and all(word in text for word in ("ValueError", "KeyError", "test_logs.py"))


@pytest.mark.parametrize("formatter", [logs._Plain(), logs._Json()], ids=["plain", "json"])
def test_a_workers_text_cannot_forge_a_line(formatter):
    text = formatter.format(logging.makeLogRecord({"msg": "Worker: %s", "args": ("a\nb\x1b[2J\u2028",)}))
    assert text.isprintable() and "a\\nb" in text
