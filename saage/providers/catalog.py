"""The provider types: what each speaks, where it lives and which key it takes."""

from __future__ import annotations

import os
import re
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl

from saage import extras
from saage.config import PROGRAMS, ProviderSpec
from saage.errors import UsageError


class Service(NamedTuple):
    url: str  # may hold {region} or {resource}
    key_variable: str | None
    url_variable: str | None = None
    protocol: Literal["messages", "responses", "chat"] = "chat"
    price_list: str | None = None  # its name in genai-prices
    token_variable: str | None = None  # a bearer token, in place of the key
    # The rest is for clouds, where a login can replace the key.
    places: dict[str, tuple[str, ...]] = {}  # noqa: RUF012  # settings, and their variables
    extra: str | None = None
    sign_in: str = ""

    @property
    def exported_url(self) -> str:
        return exported(self.url_variable).rstrip("/")


SERVICES = {
    "anthropic": Service(
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        protocol="messages",
        price_list="anthropic",
        token_variable="ANTHROPIC_AUTH_TOKEN",
    ),
    "openai": Service(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        protocol="responses",
        price_list="openai",
    ),
    "gemini": Service(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        price_list="google",
    ),
    "openrouter": Service(
        "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", price_list="openrouter"
    ),
    "nvidia": Service("https://integrate.api.nvidia.com/v1", "NVIDIA_API_KEY"),
    "local": Service("http://localhost:11434/v1", None),
    "bedrock": Service(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "AWS_BEARER_TOKEN_BEDROCK",
        "ANTHROPIC_BEDROCK_BASE_URL",
        protocol="messages",
        price_list="aws",
        places={"region": ("AWS_REGION", "AWS_DEFAULT_REGION")},
        extra="bedrock",
        sign_in="Sign in to AWS (`aws sso login`, AWS_PROFILE or access keys)",
    ),
    "vertex": Service(
        "https://{region}-aiplatform.googleapis.com/v1",
        None,
        "ANTHROPIC_VERTEX_BASE_URL",
        protocol="messages",
        price_list="google",
        places={
            "region": ("CLOUD_ML_REGION",),
            "project": ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
        },
        extra="vertex",
        sign_in="Run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS",
    ),
    "foundry": Service(
        "https://{resource}.services.ai.azure.com/anthropic",
        "ANTHROPIC_FOUNDRY_API_KEY",
        "ANTHROPIC_FOUNDRY_BASE_URL",
        protocol="messages",
        price_list="azure",
        token_variable="ANTHROPIC_FOUNDRY_AUTH_TOKEN",
        places={"resource": ("ANTHROPIC_FOUNDRY_RESOURCE",)},
        extra="azure",
        sign_in="Sign in to Azure (`az login`)",
    ),
    "azure": Service(
        "https://{resource}.openai.azure.com",
        "AZURE_OPENAI_API_KEY",
        "AZURE_OPENAI_ENDPOINT",
        protocol="responses",
        price_list="azure",
        token_variable="AZURE_OPENAI_AD_TOKEN",
        places={"resource": ()},
        extra="azure",
        sign_in="Sign in to Azure (`az login`)",
    ),
}
NOT_SERVICES = ("scripted", *PROGRAMS)  # types that saage sends no request for
PLACES = ("region", "project", "resource")
HEADER_VARIABLE = re.compile(r"\$\{(\w+)\}", re.ASCII)
_VERTEX_AREAS = {
    "global": "https://aiplatform.googleapis.com/v1",
    "us": "https://aiplatform.us.rep.googleapis.com/v1",
    "eu": "https://aiplatform.eu.rep.googleapis.com/v1",
}

# SDKs and agent programs know these too. saage never sends them, but they are as secret.
_UNUSED_KEYS = ("OPENAI_ADMIN_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY")
KEY_VARIABLES = (
    *(name for s in SERVICES.values() for name in (s.key_variable, s.token_variable) if name),
    *_UNUSED_KEYS,
)


def exported(variable: str | None) -> str:
    return os.environ.get(variable or "", "").strip()


def is_plugin(spec: ProviderSpec) -> bool:
    return spec.type not in (*SERVICES, *NOT_SERVICES)


def service_of(spec: ProviderSpec) -> Service:
    """saage knows no address or key for a plug-in."""
    return SERVICES.get(str(spec.type), Service("", None))


def place_of(spec: ProviderSpec, name: str) -> str | None:
    """A region, project or resource: the setting, else what the cloud's own tools would take."""
    values = (getattr(spec, name), *map(exported, service_of(spec).places.get(name, ())))
    value = next(filter(None, values), None)
    return _aws_profile_region() if not value and spec.type == "bedrock" else value


def _aws_profile_region() -> str | None:
    try:
        from botocore.session import Session

        return Session().get_config_variable("region") or None
    except ImportError:
        return None
    except Exception as error:
        raise UsageError(f"provider bedrock: {error}; check AWS_PROFILE and ~/.aws") from None


def url_of(spec: ProviderSpec) -> str:
    """It keeps `{region}` or `{resource}` if that is not known."""
    service = service_of(spec)
    if url := spec.base_url or (not spec.resource and service.exported_url):
        return url.strip().rstrip("/")
    url = service.url
    for name in service.places:
        if value := place_of(spec, name):
            url = url.replace(f"{{{name}}}", value)
    return _VERTEX_AREAS.get(str(place_of(spec, "region")), url) if spec.type == "vertex" else url


def split_query(url: str) -> tuple[str, dict[str, str]]:
    root, _, query = url.partition("?")
    return root.rstrip("/"), dict(parse_qsl(query, keep_blank_values=True))


def key_variable_of(spec: ProviderSpec) -> str | None:
    service = service_of(spec)
    has_only_token = exported(service.token_variable) and not exported(service.key_variable)
    return spec.api_key_env or (service.token_variable if has_only_token else service.key_variable)


def header_variables(spec: ProviderSpec) -> list[str]:
    return HEADER_VARIABLE.findall("\n".join(spec.headers.values()))


def missing_extra(spec: ProviderSpec, has_key: bool) -> str | None:
    """What to do about it. A key is enough, but for Bedrock, whose stream only botocore reads."""
    extra = service_of(spec).extra
    if extra is None or (has_key and extra != "bedrock"):
        return None
    key = f"a key in {key_variable_of(spec)}, or " if extra == "azure" else ""
    needed = extras.missing(extra)
    return needed and f"provider {spec.type} needs {key}{needed}"


def name_of(spec: ProviderSpec) -> str:
    return f"{spec.type}/{spec.model}" if spec.model else str(spec.type)


def name_and_url(spec: ProviderSpec) -> str:
    url = url_of(spec)
    return f"{name_of(spec)} at {shown(url)}" if url else name_of(spec)


def shown(url: str) -> str:
    """A URL without the password or query that it may carry."""
    scheme, separator, rest = url.partition("://")
    return scheme + separator + rest.partition("?")[0].rpartition("@")[2]
