"""The user's own settings: config.yaml, an engine.yaml given with --config, and credentials."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Struct, structs

from saage.documents import load
from saage.documents.nodes import Node
from saage.documents.reading import Mark
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, Problem, UsageError
from saage.values import seconds

ProviderType = Literal[
    "anthropic", "openai", "openrouter", "nvidia", "local", "scripted", "claude", "codex"
]
PROGRAMS = ("claude", "codex", "acp")  # agent programs; only a step's `uses` can choose the last

# The built-in rules for agents' commands, in the order that they are tried: each one's name, and
# what the model is told. saage.harness.policy has the test for each.
_LEAVE_IT = "Leave that to the user: say in your answer what needs doing."
DEFAULT_DENY: Mapping[str, str] = MappingProxyType(
    {
        "wipe": "would wipe or ruin a root, home or system folder. Name paths in the workspace.",
        "recursive_delete": (
            "is a recursive forced delete. Name exactly what should go, without forcing:"
            " `rm -r FOLDER`, `rm FILE` or the delete_file tool."
        ),
        "privilege": "runs as another user. Work as this one, and install into the workspace.",
        "device_write": "writes to a raw device. Write to a file in the workspace.",
        "format": f"erases or repartitions a disk. {_LEAVE_IT}",
        "system_write": f"changes the system's own files or settings. {_LEAVE_IT}",
        "shutdown": "stops the machine or all its processes. Stop only your own, by their ids.",
        "fork_bomb": "starts processes without limit. Start a fixed number of them.",
        "unseen_code": (
            "runs downloaded or encoded code that nobody has read. Use a package manager, or save"
            " the code to a file and read it first."
        ),
        "credentials": (
            "touches a credential file. Do without it; a secret that the task needs belongs under"
            " the flow's `secrets`."
        ),
        "forced_push": "overwrites or deletes a remote's history. Push to a new branch, unforced.",
    }
)


class Frozen(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Base of everything that people write in YAML."""


class Retry(Frozen, frozen=True):
    max_attempts: int = 5
    base_delay: float | str = 0.5
    max_delay: float | str = 30


class Price(Frozen, frozen=True):
    """USD per million tokens."""

    input: float
    output: float


class ProviderSpec(Frozen, frozen=True):
    type: ProviderType | None = None
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    max_tokens: int | None = None
    effort: str | None = None
    timeout: float | str | None = None
    context_window: int | None = None
    price: Price | None = None
    options: dict[str, Any] = {}
    fallback: tuple[ProviderSpec, ...] = ()
    retry: Retry | None = None


class McpServer(Frozen, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}


def _regex_problem(pattern: str) -> str | None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        return f"holds a regex that does not compile, {pattern[:100]!r}: {error}"
    return None


_Regex = Annotated[str, Mark(check=_regex_problem)]


class CommandPolicy(Frozen, frozen=True):
    use_defaults: bool = True
    deny: tuple[_Regex, ...] = ()
    allow: tuple[_Regex, ...] = ()


class Sandbox(Frozen, frozen=True):
    mode: Literal["none", "workspace"] = "none"
    network: bool = False


def _duration_problem(value: object) -> str | None:
    try:
        return None if seconds(value) > 0 else "must be more than 0"
    except ValueError:
        return f"must be a duration (seconds, or 90s, 15m or 2h), not {value!r}"


def _time_problem(value: object) -> str | None:
    return None if re.fullmatch(SLURM_TIME, str(value)) else _duration_problem(value)


def _option_problem(option: str) -> str | None:
    if not re.match(r"--[a-z][\w-]*(=|$)", option):
        return f"must be written as --name or --name=value, not {option!r}"
    if re.match(r"--(array|clusters?|test-only|wait|wrap)(=|$)", option):
        return f"cannot hold {option}: saage follows one job a command, on the default cluster"
    return None


def _address_problem(address: str) -> str | None:
    if re.fullmatch(r"https?://(\[[\w:]+\]|[\w.-]+)(:\d+)?(/[\w./:~%-]*)?", address, re.ASCII):
        return None
    return "must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, with no password"


SLURM_TIME = r"\d+-\d+(:\d+){0,2}|\d+(:\d+){1,2}"
_Duration = Annotated[float | str, Mark(check=_duration_problem)]
_Count = Annotated[int, Mark(check=lambda count: None if count >= 0 else "must be 0 or more")]


class _Executor(Frozen, frozen=True, kw_only=True, tag_field="type"):
    poll: _Duration = 5  # between two queries of the scheduler
    lag: _Duration = 90  # how long the output of a job that has ended may take to arrive
    reruns: _Count = 5  # of a job that was pre-empted, or lost with its node
    cpus: _Count = 1


class SlurmSpec(_Executor, frozen=True, kw_only=True, tag="slurm"):
    partition: str | None = None
    account: str | None = None
    time: Annotated[float | str, Mark(check=_time_problem)] | None = None
    mem: str | None = None
    gpu_type: str | None = None
    options: tuple[Annotated[str, Mark(check=_option_problem)], ...] = ()


class RaySpec(_Executor, frozen=True, kw_only=True, tag="ray"):
    address: Annotated[str, Mark(check=_address_problem)]
    shared: bool = False  # whether the nodes see the workspace at the same path
    keep: tuple[str, ...] = ()
    resources: dict[str, float] = {}


ExecutorSpec = SlurmSpec | RaySpec


def variable_in(written: str) -> str | None:
    """The name in a secret that is written as `$NAME` or `${NAME}`."""
    match = re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", written, re.ASCII)
    return (match[1] or match[2]) if match else None


def secret_value(written: str, credentials: Callable[[], Credentials]) -> str:
    """Empty if it names a variable that is neither exported nor saved."""
    if name := variable_in(written):
        return os.environ.get(name, "").strip() or credentials().secrets.get(name, "").strip()
    return written.strip()


def _notify_url_problem(url: str) -> str | None:
    if variable_in(url) or (re.match(r"[A-Za-z0-9]{1,32}://", url) and "${" not in url):
        return None
    return "must hold Apprise URLs, each either written out whole or as $NAME"


def _zone_problem(name: str) -> str | None:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return f"must be a time zone such as Europe/Paris or UTC, not {name!r}"
    return None


def matching(pattern: str, noun: str) -> Mark:
    return Mark(check=lambda text: None if re.fullmatch(pattern, text) else f"must be {noun}")


Zone = Annotated[str, Mark(check=_zone_problem)]
Address = Annotated[
    str, matching(r"https?://[^\s/?#@]+(/[^\s?#]*)?", "a URL with no query or password")
]
NotifyEvent = Literal["finished", "failed", "waiting"]


class Notify(Frozen, frozen=True):
    urls: tuple[Annotated[str, Mark(check=_notify_url_problem)], ...] = ()
    events: tuple[NotifyEvent, ...] = ("finished", "failed", "waiting")
    server_url: Address | None = None
    digest: (
        Annotated[str, matching(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", "a time such as 08:00")] | None
    ) = None
    timezone: Zone | None = None


def _urls_alone(node: Node) -> Node:
    return Node({"urls": node}, node.line) if isinstance(node.value, (str, list)) else node


class Config(Frozen, frozen=True):
    provider: ProviderSpec | None = None
    command_policy: CommandPolicy = CommandPolicy()
    sandbox: Sandbox = Sandbox()
    mcp_servers: dict[str, McpServer] = {}
    executors: dict[str, ExecutorSpec] = {}
    notify: Annotated[Notify | None, Mark(expand=_urls_alone)] = None


class Credentials(Frozen, frozen=True):
    keys: dict[str, str] = {}
    secrets: dict[str, str] = {}
    storage: dict[str, str] = {}  # where remote runs are mirrored


def saage_home() -> Path:
    return Path(os.environ.get("SAAGE_HOME") or "~/.saage").expanduser().absolute()


def credentials_path() -> Path:
    return saage_home() / "credentials.toml"


def load_config(extra: Path | None = None) -> Config:
    """The user's config.yaml, then `extra` over it, key by key. Command rules add up."""
    own = saage_home() / "config.yaml"
    config = load(own, Config) if os.path.lexists(own) else Config()
    if extra is None:
        return config
    over = load(extra, Config)
    # Only what the file spells out counts: a default must not switch off the user's sandbox.
    written = load(extra, dict[str, Any])
    policy = structs.replace(
        _overlay(config.command_policy, over.command_policy, written.get("command_policy")),
        deny=config.command_policy.deny + over.command_policy.deny,
        allow=config.command_policy.allow + over.command_policy.allow,
    )
    provider = over.provider or config.provider
    # A model or a base URL never carries over to another type of provider.
    if config.provider and over.provider and over.provider.type in (None, config.provider.type):
        provider = _overlay(config.provider, over.provider, written["provider"])
    return structs.replace(
        _overlay(config, over, written),
        provider=provider,
        command_policy=policy,
        sandbox=_overlay(config.sandbox, over.sandbox, written.get("sandbox")),
        mcp_servers=config.mcp_servers | over.mcp_servers,
        executors=config.executors | over.executors,
    )


_Settings = TypeVar("_Settings", bound=Frozen)


def _overlay(base: _Settings, over: _Settings, written: Mapping[str, Any] | None) -> _Settings:
    names = [name for name, value in (written or {}).items() if value is not None]
    return structs.replace(base, **{name: getattr(over, name) for name in names})


def load_credentials() -> Credentials:
    """No message from here quotes the file, since any part of it may be a secret."""
    path = credentials_path()
    if not os.path.lexists(path):
        return Credentials()
    text = decode(read_bytes(path), str(path))
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise UsageError(f"{path} is open to other users; run: chmod 600 {shlex.quote(str(path))}")
    tables = _read_toml(text, path)
    for section, table in tables.items():
        if section not in Credentials.__struct_fields__ or not isinstance(table, dict):
            raise UsageError(f"{path}: every entry must stand under [keys], [secrets] or [storage]")
        if not all(isinstance(value, str) for value in table.values()):
            raise UsageError(f'{path}: write each entry under [{section}] as NAME = "value"')
    return Credentials(**tables)


def _read_toml(text: str, path: Path) -> dict[str, Any]:
    import tomlkit
    from tomlkit.exceptions import KeyAlreadyPresent, TOMLKitError

    try:
        return tomlkit.parse(text).unwrap()
    except KeyAlreadyPresent:
        raise UsageError(f"{path}: a name is given twice in one section") from None
    except TOMLKitError as error:
        message = 'invalid TOML; write each section once, and each entry as NAME = "value"'
        raise InvalidFile([Problem(str(path), getattr(error, "line", 1), message)]) from None
