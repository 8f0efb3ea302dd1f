"""Tests the settings of the gateways' count."""

import pytest

from headrace_core.errors import BadInput
from manifests.render.settings import Settings, validate_settings


@pytest.mark.parametrize(
    ("fields", "bounds"),
    [
        ({"version": 1}, (2, 8)),
        ({"minGateways": 3, "maxGateways": 3}, (3, 3)),
        ({"minGateways": "12"}, (12, 12)),
        ({"maxGateways": 1}, (1, 1)),
    ],
)
def test_a_default_bound_gives_way_to_the_one_that_is_stated(fields, bounds):
    assert validate_settings(fields).gateway_bounds == bounds


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"minGateways": 0}, "minGateways is wrong"),
        ({"maxGateways": True}, "maxGateways is wrong: must be a whole number"),
        ({"minGateways": 4, "maxGateways": 3}, "maxGateways is wrong: 3 is less than minGateways"),
        ({"gatewayCpuPercent": 101}, "gatewayCpuPercent is wrong"),
        ({"gatewayScaleDownSeconds": "5m"}, "gatewayScaleDownSeconds is wrong"),
    ],
)
def test_a_bad_value_is_refused_by_name(fields, words):
    with pytest.raises(BadInput, match=words):
        validate_settings(fields)


def test_keys_that_the_first_release_would_refuse_are_stored_only_when_set():
    assert not [key for key in Settings().to_stored() if "gateway" in key.lower()]
    settings = validate_settings({"maxGateways": 4, "scaleGateways": False})
    assert validate_settings(settings.to_stored()) == settings
