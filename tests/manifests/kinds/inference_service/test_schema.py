"""Checks the manual's table of fields against the schema."""

import re

from manifests.kinds.inference_service import schema
from manifests.kinds.inference_service.annotations import SUPPORTED_ANNOTATIONS
from manifests.kinds.inference_service.interpret import IGNORED_FIELDS, REFUSED_FIELDS
from manifests.parse.schema import Container, EnvVar, Metadata, Resources
from tests.testbed import PROJECT

SCHEMA_BY_PREFIX = {
    "": schema.InferenceService,
    "metadata.": Metadata,
    "spec.": schema.InferenceServiceSpec,
    "predictor.": schema.Predictor,
    "model.": schema.ModelSpec,
    "modelFormat.": schema.ModelFormat,
    "storage.": schema.Storage,
    "storageUris.": schema.StorageUri,
    "resources.": Resources,
    "env.": EnvVar,
}
FIELDS = {
    prefix + (field.alias or name)
    for prefix, model in SCHEMA_BY_PREFIX.items()
    for name, field in model.model_fields.items()
}


def read_table():
    """Returns the verdict and the explanation of each name in the table.

    In a row, a name that ends in a dot or a slash is the prefix of the names after it.
    """
    page = (PROJECT / "docs/manifests.md").read_text()
    rows = {}
    for names, verdict, explanation in re.findall(
        r"^\| (.*?) \| (\w+) \|(.*)\|$", page.split("\n## ")[2], re.M
    ):
        prefix = ""
        for name in re.findall("`(.*?)`", names):
            if name.endswith((".", "/")):
                prefix = name
            else:
                assert prefix + name not in rows
                rows[prefix + name] = verdict, explanation.strip()
    return rows


def test_the_table_has_every_field_and_no_other():
    assert {name for name in read_table() if not re.search("[/-]", name)} == FIELDS
    assert set(SUPPORTED_ANNOTATIONS) <= read_table().keys()
    described = {model.__name__ for model in (*SCHEMA_BY_PREFIX.values(), Container)}
    assert schema.InferenceService.model_json_schema()["$defs"].keys() <= described


def test_the_verdicts_in_the_table_match_the_code():
    rows = read_table()
    refused = {
        name.partition(".")[2] for name, (verdict, _) in rows.items() if verdict == "refused"
    }
    assert refused == REFUSED_FIELDS.keys()
    assert all(rows[f"predictor.{name}"][1].startswith("Ignored") for name in IGNORED_FIELDS)
    assert all(explanation for verdict, explanation in rows.values() if verdict != "honoured")
