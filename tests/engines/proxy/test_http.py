"""The limits of the HTTP server under the router and the simulator."""

import socket

import pytest

from engines.http import server

KEY = b"authorization: Bearer key\r\n"


@pytest.fixture
def connect(serve, monkeypatch):
    async def echo(request, response):
        response.send(200, request.body)

    monkeypatch.setenv("PDRUN_API_KEY", "key")
    port, opened = serve(server.guarded({("POST", "/echo"): echo, ("GET", "/health"): server.healthy})), []

    def send(data):
        opened.append(connection := socket.create_connection(("127.0.0.1", port), timeout=20))
        connection.sendall(data)
        return connection

    yield send
    for connection in opened:
        connection.close()


def post(*headers):
    return b"POST /echo HTTP/1.1\r\n%b\r\n" % b"".join(headers)


def answer(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("opening", "status"),
    [
        (post(b"content-length: 250000000\r\nexpect: 100-continue\r\n"), 401),
        (post(b"transfer-encoding: chunked\r\n") + b"0\r\n" + KEY + b"\r\n", 401),
        (post(KEY, b"content-length: 99999999999\r\n"), 413),
        (b"GET /health HTTP/1.1\r\ncontent-length: 250000000\r\n\r\n", 413),
        (b"POST /other HTTP/1.1\r\ncontent-length: 250000000\r\n\r\n", 404),
        (b"GET /health HTTP/1.1\r\na: " + b"a" * 2**20, 431),
        (b"GET /" + b"a" * 2**17, 431),
        (post(*[b"a: " + b"a" * 99 + b"\r\n"] * 700), 431),
    ],
    ids=["no key", "key in a trailer", "body", "open route", "no route", "header", "path", "many headers"],
)
def test_a_request_is_refused_before_the_rest_of_it_has_come(connect, opening, status):
    assert answer(connect(opening)).startswith(b"HTTP/1.1 %d " % status)


def test_uploads_share_one_limit_and_give_their_part_back(connect, monkeypatch):
    monkeypatch.setattr(server, "MAX_UPLOADING_BYTES", 150)
    most = post(KEY, b"content-length: 101\r\nconnection: close\r\n") + b"a" * 100
    first = connect(most)
    answer(connect(b"GET /health HTTP/1.0\r\n\r\n"))  # by now the first has been read
    assert b" 503 " in answer(connect(most))
    first.sendall(b"a")
    assert b" 200 " in answer(first)
    assert b" 200 " in answer(connect(most + b"a"))


def test_a_connection_that_brings_no_whole_request_is_closed(connect, monkeypatch):
    monkeypatch.setattr(server, "IDLE_S", 0.05)
    assert [answer(connection) for connection in (connect(b""), connect(b"GET /hea"))] == [b"", b""]


def test_an_offer_to_upgrade_is_ignored(connect):
    offer = post(KEY, b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\ncontent-length: 5\r\n") + b"hello"
    replies = answer(connect(offer + b"GET /health HTTP/1.0\r\n\r\n"))
    assert (replies.count(b" 200 OK"), b"hello" in replies) == (2, True)
