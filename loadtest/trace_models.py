"""Finds the service that each row of a trace is for, by the name in its `model` column."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from headrace_core.errors import BadInput, closest
from loadtest.trace_table import Row, Table
from manifests.spec import ServiceSpec

_NAMES_SHOWN = 10
_NAME_CHARACTERS_SHOWN = 100


def service_keys(table: Table, rows: Iterable[Row], services: Sequence[ServiceSpec]) -> list[str]:
    """Returns the key of each row's service. Raises `BadInput` unless it has exactly one."""
    owners = _owners(services)
    keys = []
    unknown: dict[str, int] = {}  # each name's first line
    for row in rows:
        model = table.model(row)
        if not model:
            raise BadInput(f"{table.path}:{row[0]}: the model is empty; name one of the services")
        if model not in owners:
            unknown.setdefault(model, row[0])
        elif len(owners[model]) > 1:
            raise BadInput(
                f"{table.path}:{row[0]}: the model {model!r} is ambiguous; write one of "
                f"{some_of(owners[model])}"
            )
        else:
            keys.append(owners[model][0])
    if unknown:
        raise _unknown_models(table, unknown, owners, services)
    return keys


def some_of(names: Sequence[str], limit: int = _NAMES_SHOWN) -> str:
    """Lists the first few names, and counts the others."""
    others = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + others


def _owners(services: Sequence[ServiceSpec]) -> dict[str, list[str]]:
    """Returns the keys of the services that answer to each name.

    As at the gateway, a full name wins over a served name. An object's name comes last, since
    the gateway knows it only as a host.
    """
    by_full_name, by_served_name, by_name = (defaultdict[str, list[str]](list) for _ in range(3))
    for service in services:
        for name in (service.key, *(f"{service.key}/{adapter}" for adapter in service.adapters)):
            by_full_name[name].append(service.key)
        for name in {service.served_name, *service.adapters}:
            by_served_name[name].append(service.key)
        by_name[service.name].append(service.key)
    return {**by_name, **by_served_name, **by_full_name}


def _unknown_models(
    table: Table, lines: dict[str, int], known: Iterable[str], services: Sequence[ServiceSpec]
) -> BadInput:
    names = [name[:_NAME_CHARACTERS_SHOWN] for name in lines]
    for index, name in enumerate(names[:_NAMES_SHOWN]):
        suggestion = closest(name, known)
        names[index] = f"{name!r} (did you mean {suggestion}?)" if suggestion else repr(name)
    return BadInput(
        f"{table.path}:{min(lines.values())}: no manifest has the "
        f"{'models' if len(names) > 1 else 'model'} {some_of(names)}. The manifests serve "
        f"{some_of([service.served_name for service in services])}"
    )
