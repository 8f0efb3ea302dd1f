"""An LLMInferenceService and its config under `headrace up`."""

import pytest

from tests.testbed.llm_services import MODEL, addresses, llm_config, llm_service, pod
from tests.testbed.product import up, write
from tests.testbed.services import SYNTHETIC

pytestmark = pytest.mark.heavy


def test_it_serves_at_each_address_with_its_key_and_follows_its_config(tmp_path):
    def write_config(length):
        flags = f"--max-model-len {length} --api-key 'sk-a'"
        write(tmp_path / "config.yaml", llm_config(template=pod(flags)))

    def answers(key):
        ask = {"model": MODEL, "prompt": "a", "max_tokens": 5000}
        return [
            system.http.post(
                f"{prefix}/v1/completions",
                json=ask,
                headers=headers | {"authorization": f"Bearer {key}"},
            )
            for prefix, headers in addresses("default")
        ]

    write_config(901)
    service = llm_service(annotations=SYNTHETIC, configs=["base"], rolloutStrategy={"maxSurge": 1})
    write(tmp_path / "service.yaml", service)
    with up(tmp_path) as system:
        system.wait_for(ready=1)
        assert {answer.status_code for answer in answers("sk-wrong")} == {401}
        assert all("901" in answer.text for answer in answers("sk-a"))
        write_config(902)
        system.wait_until(lambda: all("902" in a.text for a in answers("sk-a")), "the rollout")
