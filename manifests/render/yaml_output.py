"""Writes Kubernetes objects as YAML that people can read and compare."""

from collections.abc import Sequence

import yaml

from headrace_core.kube.objects import Object


class _Dumper(yaml.SafeDumper):
    """Writes repeated values out in place of aliases, and text of several lines as a block."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(objects: Sequence[Object]) -> str:
    """Returns one YAML document for each object, with the fields in their own order."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=100)
