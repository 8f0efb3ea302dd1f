"""Tests what enters the revision hash."""

from manifests.kinds.inference_service.interpret import parse_inference_service
from tests.testbed.product import manifest


def test_only_what_replicas_depend_on_changes_the_revision():
    def revision(**changes):
        return parse_inference_service(manifest(**changes)).revision

    assert revision(minReplicas=0, maxReplicas=9, scaleTarget=3) == revision()
    waits = {"headrace.dev/node-wait-seconds": "5"}
    assert revision(canaryTrafficPercent=10, annotations=waits) == revision()
    changes = [{}, {"uri": "s3://b/2"}, {"model": {"args": ["--x"]}}, {"containerConcurrency": 2}]
    changes.append({"model": {"env": [{"name": "A", "value": "1"}]}})
    changes += [{"model": {"image": "mine:2"}}, {"model": {"runtimeVersion": "2"}}]
    assert len({revision(**change) for change in changes}) == len(changes)
