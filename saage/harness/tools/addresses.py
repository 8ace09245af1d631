"""Which network addresses are public."""

from __future__ import annotations

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from saage.harness.tools.base import ToolError
from saage.harness.tools.run_once import in_thread


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        inner = address.ipv4_mapped or address.sixtofour
        if address in ip_network("64:ff9b::/96"):  # NAT64
            inner = IPv4Address(address.packed[-4:])
        if inner is not None:
            return is_public(str(inner))
        return address in ip_network("2000::/3") and address.is_global
    # Older Pythons take most of the first for public. The second is Azure's host agent.
    special = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))
    return address.is_global and not address.is_multicast and not any(address in n for n in special)


async def public_addresses(host: str) -> list[str]:
    """Connect to these, and not to the name, which may mean another address the next time."""
    try:
        found = await in_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise ToolError(f"cannot find the host {host}: {error}") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not all(map(is_public, addresses)):
        raise ToolError(f"{host} is not a public address, and only those can be fetched")
    return addresses
