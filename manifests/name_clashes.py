"""Finds the model names that several services claim, and that a caller's key does not settle."""

from collections import defaultdict
from collections.abc import Iterable

from manifests.spec import ServiceSpec


def name_clash_warnings(services: Iterable[ServiceSpec]) -> dict[str, list[str]]:
    """Returns warnings by service key. Of each clash, it tells the later service."""
    claims: dict[str, list[ServiceSpec]] = defaultdict(list)
    warnings: dict[str, list[str]] = defaultdict(list)
    for service in services:
        for name in dict.fromkeys((service.served_name, *service.aliases, *service.adapters)):
            if other := next((s for s in claims[name] if _clash(s, service)), None):
                warnings[service.key].append(
                    f"the model name {name} is ambiguous: {other.key} has it too, and only one of "
                    "them gets the callers whose key does not tell them apart; call this one "
                    f"{service.key}, or give each keys of its own"
                )
            claims[name].append(service)
    return warnings


def _clash(one: ServiceSpec, other: ServiceSpec) -> bool:
    """Returns whether a common name is a mistake. The services of a group mean to share it."""
    group, other_group = (s.publication and s.publication.group for s in (one, other))
    share_traffic = group and (one.namespace, group) == (other.namespace, other_group)
    return not share_traffic and not _keys_differ(one, other)


def _keys_differ(one: ServiceSpec, other: ServiceSpec) -> bool:
    """Returns whether both have keys, and from no common source."""
    if not one.key_sources or not other.key_sources:
        return False
    return not _sources(one) & _sources(other)


def _sources(service: ServiceSpec) -> set[object]:
    keys = service.key_sources
    assert keys
    secrets = {(service.namespace, *secret) for secret in keys.secrets}
    return {*keys.digests, *secrets, *filter(None, [keys.file])}
