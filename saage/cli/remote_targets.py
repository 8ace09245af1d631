"""The `saage remote` commands that look after targets."""

from __future__ import annotations

import click
import msgspec

from saage.cli.output import print_json, say, table
from saage.config import credentials_path
from saage.errors import UsageError
from saage.remote import ssh
from saage.remote.s3 import Bucket, storage_settings
from saage.remote.targets import Target, all_targets, find_target, key_file
from saage.values import seconds

_FOREVER_SECONDS = 1e9  # JSON has no infinity
_NO_STORAGE = """\
storage: none, so a run can move to another box only from its last `saage remote fetch`.
To mirror runs as they go, add this to {file} (mode 600):

  [storage]
  endpoint = "https://..."   # leave it out for Amazon S3
  bucket = "..."
  access_key = "..."
  secret_key = "..."
"""


@click.command()
def init() -> None:
    """Make saage's ssh key, and check ssh and the storage for mirrors.

    \b
    Example:
      saage remote init
    """
    click.echo(f"ssh: {ssh.program('ssh')}")
    click.echo(f"key for spawned boxes: {ssh.own_key()}")
    if settings := storage_settings():
        Bucket(settings).check()
        click.echo(f"storage: bucket {settings['bucket']} works")
    else:
        click.echo(_NO_STORAGE.format(file=credentials_path()))
    click.echo("Next: saage remote add-target NAME --host HOST, or saage remote spawn")


@click.command("add-target")
@click.argument("name")
@click.option("--host", required=True, help="A name, an address, or an alias from ~/.ssh/config.")
@click.option("--user", help="Whom to log in as.")
@click.option("--port", type=click.IntRange(1, 65535), help="The port of its sshd.")
@click.option("--key", metavar="FILE", help="A private key; by default, ssh chooses.")
@click.option("--hourly-usd", type=float, default=0.0, help="Its rent, which a usd budget counts.")
def add_target(
    name: str, host: str, user: str | None, port: int | None, key: str | None, hourly_usd: float
) -> None:
    """Name a box that runs can be handed to, and try it. Giving a name again changes it.

    \b
    Example:
      saage remote add-target gpu --host gpu.example.org --user me --hourly-usd 1.29
    """
    if user is None and "@" in host:
        user, _, host = host.rpartition("@")
    if (earlier := all_targets().get(name)) and earlier.instance:
        raise UsageError(f"{name} is a rented machine; `saage remote terminate {name}` ends it")
    target = Target(name, host, user, port, key and key_file(key), hourly_usd)
    target.save()
    try:
        box = ssh.probe(target)
        say(f"added {name}: {box.python}, {', '.join(box.gpus) or 'no GPU'}")
    except UsageError as error:
        say(f"added {name}, but it cannot take a run yet: {error}")


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def list_(as_json: bool) -> None:
    """List the targets.

    \b
    Example:
      saage remote list
    """
    targets = all_targets().values()
    if as_json:
        print_json([msgspec.structs.asdict(target) for target in targets])
    elif not targets:
        say("There are no targets yet; add one with `saage remote add-target`.")
    else:
        rows = (
            (t.name, t.address, f"${t.hourly_usd:.2f}" if t.hourly_usd else "-", t.instance or "")
            for t in targets
        )
        click.echo(table([("TARGET", "ADDRESS", "PER HOUR", "LAMBDA INSTANCE"), *rows]))


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option("--forget", is_flag=True, help="Only take these targets off the list.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def cleanup(names: tuple[str, ...], forget: bool, dry_run: bool) -> None:
    """Delete fetched runs and unused installs from the boxes, and forget terminated boxes.

    \b
    Example:
      saage remote cleanup --dry-run
    """
    from saage.remote.cleanup import clean_up

    targets = list(map(find_target, names) if names else all_targets().values())
    if forget:
        if not names or any(target.instance for target in targets):
            raise UsageError("--forget takes names of targets; a spawned one needs `terminate`")
        for target in () if dry_run else targets:
            target.forget()
    gone = [f"target {name}" for name in names] if forget else list(clean_up(targets, dry_run, say))
    for what in gone:
        click.echo(f"{'would remove' if dry_run else 'removed'} {what}")
    if not gone:
        say("There is no run or target to remove.")


@click.command()
@click.option("--gpu", metavar="TYPE", help="Such as a100 or gpu_8x_h100_sxm5; else the cheapest.")
@click.option("--name", metavar="NAME", help="The target's name.")
@click.option("--region", metavar="NAME", help="Such as us-east-1; by default, any.")
@click.option("--wait", default="20m", show_default=True, metavar="TIME", help="For the boot.")
def spawn(gpu: str | None, name: str | None, region: str | None, wait: str) -> None:
    """Rent a Lambda Cloud machine as a target, and print the target's name.

    \b
    Example:
      saage remote spawn --gpu a100 --name gpu
    """
    from saage.remote import instances

    target = instances.spawn(name, gpu, region, seconds_of("--wait", wait), say)
    price = f"${target.hourly_usd:.2f} an hour"
    say(f"{target.name} is ready. It bills {price} until: saage remote terminate {target.name}")
    click.echo(target.name)


@click.command()
@click.argument("name", metavar="TARGET")
@click.option("--force", is_flag=True, help="Even with a run at work, and without copying any.")
def terminate(name: str, force: bool) -> None:
    """End a spawned machine and its billing. Runs that are only there are copied here first.

    \b
    Example:
      saage remote terminate gpu
    """
    end(name, force)


def seconds_of(flag: str, text: str) -> float:
    try:
        return min(seconds(text), _FOREVER_SECONDS)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def end(name: str, force: bool, if_due: bool = False) -> None:
    from saage.remote import instances

    price = f" its ${box.hourly_usd:.2f} an hour" if (box := all_targets().get(name)) else ""
    instance = instances.terminate(name, force, say, if_due=if_due)
    say(f"{name} (instance {instance}) is terminated, and no longer bills{price}")


COMMANDS = (init, add_target, list_, cleanup, spawn, terminate)
