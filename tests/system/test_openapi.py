"""schemathesis over docs/openapi.yaml, through the gateway to a real model."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.testbed import PROJECT, models
from tests.testbed.product import manifest, up, write

pytestmark = pytest.mark.heavy
SCHEMA = schemathesis.openapi.from_path(PROJECT / "docs" / "openapi.yaml")
OPERATIONS = [result.ok() for result in SCHEMA.get_all_operations()]
_PARTS = SCHEMA.raw_schema["components"]["schemas"]
FIELDS = {*_PARTS["Sampling"]["properties"]}.union(
    *(_PARTS[name]["allOf"][1]["properties"] for name in ("ChatRequest", "CompletionRequest"))
)
GOOD = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
}
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")
    model = models.save_tiny(folder / "model", max_position_embeddings=96)  # so answers are short
    with up(write(folder / "demo.yaml", manifest(uri=model)), "--engine=transformers") as running:
        running.wait_for(ready=1)
        yield running


@pytest.mark.parametrize("examples", [24, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.label)
def test_no_request_gets_a_server_error(system, operation, examples):
    statuses = Counter()
    generates = operation.path in GOOD
    cases = operation.as_strategy()
    if operation.method == "post":
        cases |= operation.as_strategy(generation_mode=GenerationMode.NEGATIVE)

    @given(cases)
    @settings(
        max_examples=examples if generates else examples // 8,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    def check(case):
        # Chance would never name the model, and would seldom get every other field right at once.
        if isinstance(case.body, dict):
            turn = statuses.total()
            if generates and turn % 2 == 0:
                few = [item for item in case.body.items() if item[0] in FIELDS][: turn % 6]
                case.body = GOOD[operation.path] | dict(few)
            case.body = case.body | {"model": "demo"}
        response = case.call_and_validate(base_url=system.url, checks=CHECKS)
        assert b'"type":"server_error"' not in response.content
        statuses[response.status_code] += 1

    check()
    assert statuses[200] or not generates
