"""Shows each service's replicas and load."""

import json

from rich.table import Table
from rich.text import Text

from headrace.connection import connection, json_of
from headrace.locate import located
from headrace.terminal import out
from headrace_core.errors import HeadraceError
from headrace_core.text import strip_controls
from manifests.names import AUTOSCALER

_COUNTS = ("ready", "starting", "draining", "desired", "running", "queued")


def show_status(url: str | None, context: str | None = None, as_json: bool = False) -> None:
    with located(url, context, AUTOSCALER, 8081) as url, connection(url) as http:
        response = http.get("/status")
    if response.status_code == 503:
        raise HeadraceError(f"the autoscaler at {url} is still starting")
    if not isinstance(services := json_of(response), list):
        raise HeadraceError(f"{url} is not Headrace's admin port, which is 8081 by default")
    if as_json:
        print(json.dumps(services, indent=2))
        return
    table = Table("SERVICE", *(count.upper() for count in _COUNTS), box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for service in services:
        name = f"{service['namespace']}/{service['name']}".removeprefix("default/")
        table.add_row(Text(name), *(str(service[count]) for count in _COUNTS))
    out.print(table, "")
    for service in services:
        out.print(strip_controls(f"{service['name']}: {service['reason']}"))
        if len(shares := service.get("traffic", [])) > 1:
            split = ", ".join(f"{share['percent']}% to {share['revision']}" for share in shares)
            out.print(strip_controls(f"{service['name']}: {split}"))
