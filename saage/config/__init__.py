"""The user's own settings: config.yaml, an engine.yaml given with --config, and credentials."""

from saage.config.credentials import Credentials, credentials_path, load_credentials, secret_value
from saage.config.executors import SLURM_TIME, ExecutorSpec, RaySpec, SlurmSpec
from saage.config.field_types import Frozen, matching
from saage.config.provider import PROGRAMS, ProviderSpec, ProviderType, Retry
from saage.config.settings import (
    DEFAULT_DENY,
    Address,
    CommandPolicy,
    Config,
    McpServer,
    Notify,
    Sandbox,
    Zone,
    load_config,
    saage_home,
    variable_in,
)

__all__ = [
    "DEFAULT_DENY",
    "PROGRAMS",
    "SLURM_TIME",
    "Address",
    "CommandPolicy",
    "Config",
    "Credentials",
    "ExecutorSpec",
    "Frozen",
    "McpServer",
    "Notify",
    "ProviderSpec",
    "ProviderType",
    "RaySpec",
    "Retry",
    "Sandbox",
    "SlurmSpec",
    "Zone",
    "credentials_path",
    "load_config",
    "load_credentials",
    "matching",
    "saage_home",
    "secret_value",
    "variable_in",
]
