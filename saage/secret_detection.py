"""What counts as a credential, by a variable's name and by its value."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

# One with a password is a credential, yet an agent program cannot reach its model without it.
PROXIES: tuple[str, ...] = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")
if os.name == "posix":
    PROXIES += tuple(map(str.lower, PROXIES))

# Names are matched in upper case, with `_` between their words.
_COPY = r"(_?\d|_(PROD|PRODUCTION|STAGING|DEV|TEST|OLD|NEW|RO|RW))*$"
_PASSWORD = rf"(PASS(WORD|WD|PHRASE)|(^|_|SSH|DB)PASS|_PWD?){_COPY}"
_KEY = r"(API|ACCESS|ACCOUNT|APP|AUTH|ENCRYPTION|LICENSE|MASTER|PRIVATE|SECRET|SIGNING)_?KEYS?"
_SURELY = re.compile(rf"{_PASSWORD}|(TOKEN|SECRET|_PAT|{_KEY}){_COPY}")
_MAYBE = re.compile(
    r"PASSW|_PASS_|SECRET|(^|_)(KEYS?|TOKENS?|PAT|AUTH|AUTHORIZATION|CREDENTIALS?|CREDS|COOKIE|SALT)"
    r"(_|\d*$)"
)
_ABOUT_A_PASSWORD = re.compile(r"PASSW|_PASS_|BASIC_AUTH")
_NOT_ITSELF = re.compile(
    r"_(FILE|PATH|DIR|SOCK|ID|NAME|USER|USERNAME|ARN|HOST|DOMAIN|ENV|CMD|COMMAND|FINGERPRINT)$"
    r"|(^|_)(PUBLIC|PUB|PUBLISHABLE|GIT_CONFIG|(PAD|BOS|EOS|UNK|SEP|CLS|MASK)_TOKEN)(_|$)|^GPG_KEY$"
)

_NO_SECRET = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|(en|dis)abled|required|x+|your[-_ ].*)|\d+\.\d+"
    r"|<.*>|\[\w+\]|\$[A-Z_][A-Z0-9_]*|\$\d|.*\$\{\w.*\}.*|\$\(.*|(ssh|ecdsa)-\S+ AAAA.*"
)
_URL = re.compile(r"[\w+:]+://")
_PATH = re.compile(r"(~|\.{0,2}|\w:)[/\\]|.*\.(pem|key|json|txt|p12)$")
_SETTING_VALUE = re.compile(r"[a-z_./-]+\d?|[A-Za-z_.]+|[\d.]+[a-z]?")  # such as `argon2` or `30m`
_FILE = re.compile(r".+/[\w.-]+\.[a-z]{1,12}")
_SHORTEST_KEY = 10
_WORD_OR_NUMBER = re.compile(r"[A-Za-z]{0,15}\d{0,4}|\d+")

_URL_PASSWORD = re.compile(r"://[^\s:/]*:(?!\d+[/?,;])([^\s@]+(?:@[^\s/@?,]*)*)@")
_GO_PASSWORD = re.compile(r"\A\w+:(\S+)@(?:tcp|unix)\(")
_IN_JSON = re.compile(r'"([\w.-]+)"\s*:\s*("[^"]*")')
_SETTING = re.compile(r"""(?:^|[;&?,\s])([\w.-]+)=("[^"]*"|'[^']*'|[^;&\s]+)""")
_TOKEN = re.compile(
    r"(?:(?<=://)(?=[\w-]{20,}[@:](?:[^\s/]*@|(?<=@)))|(?<=Bearer )|(?<=Basic )|(?<![\w/.-])(?="
    r"gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|whsec_|xox[abprs]-|hf_|AIza|npm_|pypi-|eyJ))"
    r"[\w.+/=-]{16,}"
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.+?-----END [A-Z ]+-----", re.DOTALL)


def credentials_in(name: str, value: str) -> list[str]:
    """The parts of a variable that are credentials, however weak: all of it, some, or none."""
    name, value = _in_words(name), value.strip()
    whole = [value] if _is_credential(name, value) else []
    parts = (part for part in _parts(value) if part and not _NO_SECRET.fullmatch(part))
    return list(dict.fromkeys([*whole, *parts]))


def _in_words(name: str) -> str:
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).upper()


def _is_credential(name: str, value: str) -> bool:
    if not value or _NOT_ITSELF.search(name):
        return False
    if _URL.match(value):
        is_hook = "HOOK" in name or re.search(r"//hooks\.|/webhooks/", value)
        return bool(is_hook) and not _is_wording("".join(value.split("/", 3)[3:]))
    if _SURELY.search(name):
        is_number = value.isdigit() and not re.search(_PASSWORD, name)
        return not (is_number or _is_plainly_none(value))
    if _is_plainly_none(value) or not _MAYBE.search(name):
        return False
    if _ABOUT_A_PASSWORD.search(name):  # people make these up, so they may look like wording
        return not (_SETTING_VALUE.fullmatch(value) and _is_wording(value))
    return len(value) >= _SHORTEST_KEY and not (_is_wording(value) or _FILE.fullmatch(value))


def _is_plainly_none(value: str) -> bool:
    # One base64 key in 64 starts with a slash, so a leading slash does not prove a path.
    is_path = _PATH.match(value) and (_is_wording(value) or os.path.exists(value))
    return bool(is_path or _NO_SECRET.fullmatch(value))


def _is_wording(value: str) -> bool:
    """Like `created_at` or `data/part1.csv`, and unlike anything that was generated."""
    return all(map(_WORD_OR_NUMBER.fullmatch, re.split(r"[\W_]+", value)))


def _parts(value: str) -> Iterator[str]:
    for password in (*_URL_PASSWORD.findall(value), *_GO_PASSWORD.findall(value)):
        yield from (password, unquote(password))
    for key, written in (*_SETTING.findall(value), *_IN_JSON.findall(value)):
        key, written = _in_words(key), written.strip("'\"")
        key = {"PWD": "PASSWORD", "SIG": "SECRET"}.get(key, key)  # as in ODBC, and Azure's links
        if _is_credential(key, written):
            yield from (written, unquote(written))
    yield from (token for token in _TOKEN.findall(value) if not _is_wording(token))
    yield from _PRIVATE_KEY.findall(value)
