"""The table of fields in the manual, held against the schema."""

import re

from manifests.kinds.inference_service import annotations, schema
from manifests.kinds.inference_service.interpret import IGNORED, REFUSED
from tests.testbed import PROJECT

OWNERS = {
    "": schema.InferenceService,
    "metadata.": schema.Metadata,
    "spec.": schema.Spec,
    "predictor.": schema.Predictor,
    "model.": schema.ModelSpec,
    "modelFormat.": schema.ModelFormat,
    "storage.": schema.Storage,
    "storageUris.": schema.StorageUri,
    "resources.": schema.Resources,
    "env.": schema.EnvVar,
}
FIELDS = {
    prefix + (field.alias or name)
    for prefix, owner in OWNERS.items()
    for name, field in owner.model_fields.items()
}


def table():
    """Each name with its verdict and how. `prefix.`: stands before the names that follow it."""
    page = (PROJECT / "docs/manifests.md").read_text()
    rows = {}
    for names, verdict, how in re.findall(
        r"^\| (.*?) \| (\w+) \|(.*)\|$", page.split("\n## ")[2], re.M
    ):
        prefix = ""
        for name in re.findall("`(.*?)`", names):
            if name.endswith((".", "/")):
                prefix = name
            else:
                assert prefix + name not in rows
                rows[prefix + name] = verdict, how.strip()
    return rows


def test_the_table_has_every_field_and_no_other():
    assert {name for name in table() if not re.search("[/-]", name)} == FIELDS
    assert set(annotations.READ) <= table().keys()
    described = {owner.__name__ for owner in (*OWNERS.values(), schema.Container)}
    assert schema.InferenceService.model_json_schema()["$defs"].keys() <= described


def test_its_verdicts_are_the_code_s():
    rows = table()
    refused = {
        name.partition(".")[2] for name, (verdict, _) in rows.items() if verdict == "refused"
    }
    assert refused == REFUSED.keys()
    assert all(rows[f"predictor.{name}"][1].startswith("Ignored") for name in IGNORED)
    assert all(how for verdict, how in rows.values() if verdict != "honoured")
