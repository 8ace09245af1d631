import gzip
import json
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from saage.config import Sandbox
from saage.harness.tools import web
from saage.harness.tools.web import is_public

HTML = {"Content-Type": "text/html"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        answer = self.server.pages.get(urlsplit(self.path).path, (404, {}, b""))
        if answer is None:
            self.server.done.wait()
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_): ...


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.requests, server.done = {}, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture
def site(server, monkeypatch):
    """The address of `server` as a public site. No name is looked up for real."""
    real, server.lookups = socket.getaddrinfo, []

    def lookup(host, *args, **kwargs):
        server.lookups.append(host)
        if host not in ("site.test", "127.0.0.1"):
            raise socket.gaierror("no such name")
        return real("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(web, "is_public", lambda address: address == "127.0.0.1")
    return f"http://site.test:{server.server_port}"


def test_addresses_are_judged():
    public = "93.184.216.34 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822"
    private = (
        "127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.7 100.64.0.1"
        " 192.0.0.100 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1"
        " ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"
    )
    assert all(map(is_public, public.split()))
    assert not any(map(is_public, private.split()))


def test_a_private_address_is_not_fetched(agent, server):
    for host in ("127.0.0.1", "localhost"):
        assert "not a public address" in agent(
            "web_fetch", url=f"http://{host}:{server.server_port}"
        )
    assert server.requests == []


def test_each_redirect_is_checked(agent, server, site, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(web, "is_public", lambda address: next(verdicts))
    server.pages["/"] = (302, {"Location": f"http://127.0.0.1:{server.server_port}/inner"}, b"")
    assert "not a public address" in agent("web_fetch", url=site)
    assert len(server.requests) == 1


def test_a_page_comes_as_markdown_from_the_address_that_was_checked(agent, server, site):
    page = (
        "<meta charset=latin-1><script>x()</script><nav>Menu</nav><h1>Café</h1>"
        "<p>See <a href='b'>my_page</a>.<img src='data:abc' alt=''></p><pre>a  *\n b</pre>"
    )
    server.pages["/old"] = (301, {"Location": "docs/a"}, b"")
    server.pages["/docs/a"] = (200, HTML, page.encode("latin-1"))
    assert agent("web_fetch", url=f"{site}/old") == (
        f"# Café\n\nSee [my_page]({site}/docs/b).\n\n```\na  *\n b\n```"
    )
    assert server.requests[0][0] == site.removeprefix("http://")
    assert server.lookups.count("site.test") == 2


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_must_be_the_named_hosts(agent, server, site, tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=site.test"
        " -addext subjectAltName=DNS:site.test"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls, accept = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server.get_request
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server.get_request = lambda: (tls.wrap_socket(accept()[0], server_side=True), ("", 0))
    server.pages["/"] = (200, {"Content-Length": "4"}, b"safe")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert agent("web_fetch", url=site.removeprefix("http://")) == "safe"
    assert "certificate" in agent("web_fetch", url=f"https://127.0.0.1:{server.server_port}")


def test_long_text_comes_in_parts(agent, server, site):
    agent.limit = 1000
    server.pages["/"] = (200, {"Content-Type": "application/json"}, b"a" * 500 + b"end")
    server.pages["/deep"] = (200, HTML, b"<div>" * 3000 + b"found")
    assert agent("web_fetch", url=site).endswith(f"continue with offset={500}.]")
    assert agent("web_fetch", url=site, offset=500) == "end"
    assert agent("web_fetch", url=f"{site}/deep") == "found"


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ((500, {}, b""), "answered 500"),
        ((302, {"Location": "/"}, b""), "redirects more than"),
        ((302, {"Location": "ftp://site.test/"}, b""), "must be an http or https URL"),
        ((302, {"Location": "http://site.test:port"}, b""), "request failed"),
        ((200, {"Content-Type": "application/pdf"}, b"%PDF"), "not text"),
        ((200, {}, b"\0\1"), "binary"),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(b"a" * 6_000_000)), "larger than 5 MiB"),
        ((200, {"Content-Encoding": "gzip"}, b"not gzip"), "request failed"),
    ],
    ids=range(8),
)
def test_a_bad_answer_is_an_error(agent, server, site, answer, problem):
    server.pages["/"] = answer
    result = agent("web_fetch", url=site)
    assert result.startswith("ERROR") and problem in result


@pytest.mark.parametrize(
    "url",
    [
        "",
        "file:///x",
        "http://",
        "http://a:b@site.test",
        "http://site.test:99999",
        "gone.test",
        "\0",
    ],
)
def test_a_bad_address_is_an_error(agent, server, site, url):
    assert agent("web_fetch", url=url).startswith("ERROR")
    assert server.requests == []


def test_a_silent_server_is_given_up(agent, server, site, monkeypatch):
    monkeypatch.setattr(web, "SECONDS", 0.2)
    server.pages["/"] = None
    assert "no complete response" in agent("web_fetch", url=site)


def test_the_sandbox_closes_the_web(agent, server, site):
    agent.configure(sandbox=Sandbox("workspace"), environment={"SEARXNG_URL": site})
    assert "allows no network" in agent("web_fetch", url=site)
    assert "allows no network" in agent("web_search", query="x")
    assert server.requests == []


def test_search_through_searxng(agent, server):
    def search(status, reply):
        server.pages["/search"] = (status, {}, json.dumps(reply).encode())
        return agent("web_search", query="a&b=c", max_results=1)

    agent.configure(environment={"SEARXNG_URL": f"http://127.0.0.1:{server.server_port}/"})
    hit = {"title": "T", "url": "https://site.test", "content": "C", "score": 1.0}
    assert search(200, {"results": [hit, hit]}) == "1. T\nhttps://site.test\nC"
    assert parse_qs(urlsplit(server.requests[0][1]).query) == {"q": ["a&b=c"], "format": ["json"]}
    assert search(200, {"results": []}) == "No results."
    assert "x: CAPTCHA" in search(200, {"results": [], "unresponsive_engines": [["x", "CAPTCHA"]]})
    assert "search.formats" in search(403, {})
    assert "no search results" in search(200, "a page")


def test_search_through_ddgs(agent, monkeypatch):
    from ddgs.ddgs import DDGS
    from ddgs.results import TextResult

    class Engine:
        name = provider = "stand-in"

        def search(self, query, **_):
            return [TextResult("T", "https://site.test", "About x")] if query == "x" else []

    monkeypatch.setattr(DDGS, "_get_engines", lambda *_: [Engine()])
    agent.configure(environment={})
    assert agent("web_search", query="x") == "1. T\nhttps://site.test\nAbout x"
    assert agent("web_search", query="y").startswith("ERROR: the search returned nothing")
