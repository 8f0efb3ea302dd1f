"""What an LLMInferenceService's fields mean, and where a fault in them is reported."""

import json
import random
from contextlib import suppress
from copy import deepcopy

import pytest
import yaml

from headrace_core.errors import BadField, BadInput
from manifests.kinds.inference_service.server_inputs import no_objects
from manifests.kinds.table import LLM_INFERENCE_SERVICE
from manifests.parse.documents import parse_documents
from manifests.read import service_specs_in
from manifests.render.settings import Settings
from manifests.spec import Mount, Parallelism, Publication
from tests.manifests.builders import render_objects
from tests.testbed.llm_services import MODEL, llm_config, llm_service, pod
from tests.testbed.product import manifest

GPUS = {"limits": {"nvidia.com/gpu": 4}}
WEIGHTS = {"uri": "s3://weights/chat", "name": MODEL}
KEDA = {"triggers": [{"type": "cpu"}], "idleReplicaCount": 0, "cooldownPeriod": 90}
FULL = llm_service(
    model=WEIGHTS | {"lora": {"maxRank": 32, "adapters": [{"name": "a/sql", "uri": "hf://a/sql"}]}},
    template=pod("--seed 1 --api-key sk-secret", resources=GPUS),
    parallelism={"tensor": 4},
    scaling={"minReplicas": 1, "maxReplicas": 4, "keda": KEDA},
    rolloutStrategy={"maxSurge": 1},
    kvCacheOffloading={"cpu": "1Gi", "secondary": [{"fileSystem": {"emptyDir": {"size": "9Gi"}}}]},
    tracing={"samplerArg": "1"},
    router={"route": {"group": "chat", "weight": 9}, "gateway": {"refs": [{"name": "edge"}]}},
)


def read(*bodies, local=False):
    files = [parse_documents(yaml.safe_dump(b).encode(), f"{i}.yaml") for i, b in enumerate(bodies)]
    (service,) = service_specs_in([document for (document,) in files], local=local)
    return service


def by_kind(*bodies):
    return {item["kind"]: item for item in render_objects(*bodies)}


def main_container(*bodies):
    return by_kind(*bodies)["Deployment"]["spec"]["template"]["spec"]["containers"][0]


def test_the_fields_become_flags_volumes_and_bounds():
    service = read(FULL)
    *flags, offloading = service.engine_args[:-2]
    assert " ".join(flags) == (
        "--seed 1 --enable-lora --lora-modules a/sql=/mnt/lora/a-sql --max-lora-rank 32 "
        "--max-loras 1 --tensor-parallel-size 4 --kv-transfer-config"
    )
    assert json.loads(offloading)["kv_connector_extra_config"] == {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 1 << 30,
        "eviction_policy": "lru",
        "secondary_tiers": [{"type": "fs", "root_dir": "/mnt/kv-cache-0"}],
    }
    assert service.engine_args[-2:] == ("--otlp-traces-endpoint", "http://otel-collector:4317")
    assert service.env["OTEL_TRACES_SAMPLER_ARG"] == "1"
    assert service.pod["volumes"] == [{"name": "kv-cache-0", "emptyDir": {"sizeLimit": "9Gi"}}]
    assert service.adapters == ("a/sql",)
    assert service.mounts == (Mount("/mnt/lora/a-sql", "hf://a/sql"),)
    scaling = service.scaling
    assert (scaling.min_replicas, scaling.max_replicas, scaling.scale_to_zero_delay_s) == (0, 4, 90)
    assert service.publication == Publication(MODEL, "chat", 9)
    assert "own policy" in " ".join(service.warnings)


def test_a_revisions_record_needs_no_config_and_holds_no_key():
    config = llm_config(**FULL["spec"])
    service = read(llm_service(configs=["base"]), config)
    assert service.key_sources.digests
    assert "sk-secret" not in json.dumps(service.merged_manifest) + str(render_objects(FULL))
    again = LLM_INFERENCE_SERVICE.parse_record(service.merged_manifest, [], no_objects, {})
    assert (again.revision, again.scaling) == (service.revision, service.scaling)


def test_a_refused_edit_closes_a_service_only_if_it_changes_the_keys():
    def closes(flags, in_force):
        refused = llm_service(template=pod(flags), replicas="many")
        return LLM_INFERENCE_SERVICE.may_change_api_keys(refused, [], in_force, no_objects)

    keys = read(FULL).key_sources
    assert closes("--api-key sk-new", None) and closes("--api-key sk-new", keys)
    assert not closes("--seed 2", None) and not closes("--api-key sk-secret", keys)


def test_configs_merge_in_order_under_the_service_and_an_edit_makes_a_revision():
    env = [{"name": "A", "value": "{{ .ObjectMeta.Name }}"}, {"name": "B", "value": "first"}]
    first = llm_config("first", replicas=2, template=pod(env=env, args=["--seed=1"]))
    child = "{{ ChildName .Name `-x` }} {{ or .Spec.Parallelism.Tensor 1 }} {{.Spec.Model.Name}}"
    second = llm_config(
        "second", model={"name": "theirs"}, template=pod(env=[{"name": "B", "value": child}])
    )
    second["metadata"]["namespace"] = "kserve"
    body = llm_service(configs=["first", "second"], replicas=3, template=pod(resources=GPUS))
    service = read(body, second, first)
    assert service.env == {"A": "demo", "B": "demo-x 1 theirs"}
    assert (service.served_name, service.engine_args, service.gpus) == ("theirs", ("--seed=1",), 4)
    assert service.scaling.min_replicas == 3
    first["spec"]["template"] = pod(env=env, args=["--seed=2"])
    assert read(body, second, first).revision != service.revision


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"replica": 1}, r"1.yaml:6: in the .*Config base, spec.replica: .*did you mean replicas"),
        (
            {"template": pod("--a '{{ if .X }}'")},
            r"1.yaml:10: .*env\[0\].value: {{ if .X }} cannot",
        ),
        ({"template": pod("--a; rm x")}, r"1.yaml:9: .*env\[0\]: ; needs a shell"),
        ({"baseRefs": [{"name": "more"}]}, "1.yaml:6: .*a config cannot have any"),
    ],
)
def test_a_fault_in_a_config_is_reported_in_its_file(spec, message):
    body = llm_service(configs=["base"], template=pod(env=[{"name": "OWN", "value": "1"}]))
    with pytest.raises(BadInput, match=message):
        read(body, llm_config(**spec))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"configs": ["gone"]}, r"0.yaml:8: spec.baseRefs\[0\].name: there is no .* gone"),
        ({"model": {"name": "a"}}, "spec.model.uri: is missing"),
        ({"model": WEIGHTS | {"confidential": {"enabled": True}}}, "encrypted weights"),
        ({"replicas": 1, "scaling": {"maxReplicas": 2}}, "spec.replicas: cannot be combined"),
        ({"scaling": {"minReplicas": 2}}, "spec.scaling.maxReplicas"),
        ({"worker": pod()}, "spec.worker: needs parallelism"),
        ({"parallelism": {"data": 2}}, "data and dataLocal come together"),
        ({"rolloutStrategy": {"maxSurge": 0, "maxUnavailable": "0%"}}, "both at 0"),
        ({"router": {"route": {"weight": 1}}}, "group and weight"),
        ({"router": {"route": {"http": {"spec": {"rules": [{"filters": [{}]}]}}}}}, "may guard"),
        ({"template": pod("--ssl-certfile /mine.crt")}, "cannot serve TLS"),
        ({"template": pod("--api-key k", image="vllm")}, r"containers\[0\].env: .*would not check"),
        ({"template": pod(resources={"limits": {"gpu": 1}})}, r"containers\[0\].resources.limits"),
        ({"template": {"containers": [{"name": "server"}]}}, "the server's is main"),
        ({"prefill": {"template": pod("--api-key k")}}, "spec.prefill: has an API key"),
        ({"storageInitializer": {"enabled": False}}, "enabled: is false, and no volume"),
        ({"annotations": {"security.opendatahub.io/enable-auth": "true"}}, "would be open"),
        ({"annotations": {"headrace.dev/min-replica": "0"}}, "mean headrace.dev/min-replicas"),
        ({"annotations": {"headrace.dev/max-replicas": "0"}}, "from 1 to"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_field(fields, message):
    with pytest.raises(BadInput, match=message):
        read(llm_service(**fields))


def test_two_kinds_cannot_share_a_name():
    with pytest.raises(BadInput, match="also defined at"):
        read(llm_service(), manifest("demo"))


def test_annotations_win_over_replicas_and_zero_replicas_stop_it():
    names = ("min-replicas", "max-replicas", "scale-target", "timeout-seconds")
    annotations = {f"headrace.dev/{n}": v for n, v in zip(names, "0579", strict=True)}
    service = read(llm_service(annotations=annotations, replicas=2))
    scaling = service.scaling
    assert (scaling.min_replicas, scaling.max_replicas, scaling.target) == (0, 5, 7)
    assert (service.timeout_s, service.stopped, service.warnings) == (9, False, ())
    assert read(llm_service(replicas=0)).stopped
    assert read(llm_service(annotations={"serving.kserve.io/stop": "true"})).stopped


def test_what_plan_suggests_sets_the_bounds_and_the_target():
    text = LLM_INFERENCE_SERVICE.scaling_snippet.format(
        min_replicas=0, max_replicas=3, scale_target=6
    )
    scaling = read(llm_service(annotations=yaml.safe_load(text)["metadata"]["annotations"])).scaling
    assert (scaling.min_replicas, scaling.max_replicas, scaling.target) == (0, 3, 6)


def test_prefill_and_data_parallel_groups_become_ordinary_replicas():
    nixl = pod("""--seed 1 --kv-transfer-config '{"kv_connector": "NixlConnector"}'""")
    service = read(llm_service(template=nixl, prefill={"replicas": 2, "template": nixl}))
    assert (service.scaling.min_replicas, service.engine_args) == (3, ("--seed", "1"))
    assert "prefill is served by ordinary replicas" in service.warnings[0]

    sizes = {"data": 8, "dataLocal": 4}
    service = read(llm_service(template=pod(resources=GPUS), worker=pod(), parallelism=sizes))
    assert (service.scaling.min_replicas, service.pods) == (2, 1)
    assert service.engine_args == ("--tensor-parallel-size", "1", "--data-parallel-size", "4")


def test_a_pipeline_with_workers_is_a_gang():
    each = pod("--seed 1", resources=GPUS)
    body = llm_service(template=each, worker=each, parallelism={"tensor": 4, "pipeline": 3})
    assert (read(body).parallelism, read(body).warnings) == (Parallelism(3, 4, 3), ())
    assert by_kind(body)["StatefulSet"]["spec"]["serviceName"].startswith("demo-kserve-")


def test_an_image_runs_vllm_and_a_command_runs_as_it_is():
    probe = {"livenessProbe": {"periodSeconds": 30}}
    container = main_container(llm_service(template=pod("--seed 1", image="vllm:1", **probe)))
    assert " ".join([*container["command"], *container["args"]]) == (
        f"vllm serve /mnt/models --seed 1 --served-model-name={MODEL} --port=8000"
    )
    assert container["livenessProbe"]["httpGet"]["port"] == 8000 and container["startupProbe"]

    tls = ["--ssl-keyfile", "/var/run/kserve/tls/tls.key"]
    body = llm_service(template=pod(command=["serve"], args=["a b", *tls, "--fast"]))
    container = main_container(body)
    assert (container["image"], container["args"]) == (Settings().vllm_image, ["a b", "--fast"])
    assert read(body).served_name == MODEL and not read(body, local=True).custom


def test_its_service_and_its_route_lead_to_the_gateway():
    objects = by_kind(FULL)
    assert objects["Service"]["metadata"]["name"] == "demo-kserve-workload-svc"
    route = objects["HTTPRoute"]["spec"]
    (rule,) = route["rules"]
    assert route["parentRefs"] == [{"name": "edge"}]
    assert rule["backendRefs"][0]["name"] == "headrace-gateway"
    paths = [match["path"]["value"] for match in rule["matches"]]
    assert paths == ["/default/demo", f"/publishers/default/models/{MODEL}", "/v1", "/v1"]
    assert "HTTPRoute" not in by_kind(llm_service())


def test_any_value_in_any_field_is_accepted_or_refused_by_name():
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    rng, refusals = random.Random(1), 0
    for _ in range(300):
        config = llm_config(**deepcopy(FULL["spec"]))
        body = llm_service(configs=["base"], **deepcopy(FULL["spec"]))
        parent, key = rng.choice(list(places(rng.choice([body, config])["spec"])))
        parent[key] = rng.choice([None, "", "{{", "'", 0, -1, 1.5, True, [], [1], {}, {"a": []}])
        refusals += 1
        with suppress(BadField):
            LLM_INFERENCE_SERVICE.parse(body, [config])
            refusals -= 1
        assert LLM_INFERENCE_SERVICE.may_change_api_keys(body, [config], None, no_objects)
    assert 100 < refusals < 300


@pytest.mark.parametrize(
    "name", ["headrace.dev/api-keys-secret", "security.opendatahub.io/enable-auth"]
)
def test_protection_asked_for_on_a_configs_own_metadata_is_refused(name):
    body, config = llm_service(configs=["base"]), llm_config()
    config["metadata"]["annotations"] = {name: "true"}
    with pytest.raises(BadInput, match=rf"1.yaml:5: .*{name}: does not pass"):
        read(body, config)
    assert LLM_INFERENCE_SERVICE.may_change_api_keys(body, [config], None, no_objects)
    config["metadata"]["annotations"] = {"security.opendatahub.io/enable-auth": "false"}
    assert not read(body, config).warnings


def test_what_a_gang_leaves_out_of_worker_is_warned_of():
    def gang(worker):
        template = pod(resources=GPUS)
        return read(llm_service(template=template, worker=worker, parallelism={"pipeline": 2}))

    assert "the workers' image other is ignored" in gang(pod(image="other")).warnings[0]
    sidecar = {"name": "logs", "image": "logs", "env": [{"name": "OF_LOGS", "value": "1"}]}
    service = gang({"containers": [sidecar]})
    assert "sidecars are ignored" in service.warnings[0] and "OF_LOGS" not in service.env


def test_a_routes_spec_is_not_dropped_in_silence():
    spec = {"parentRefs": [{"name": "inner"}]}
    with pytest.raises(BadInput, match=r"http\.spec: cannot be combined with refs"):
        read(llm_service(router={"route": {"http": {"spec": spec, "refs": [{"name": "own"}]}}}))
    router = {"route": {"http": {"spec": spec}}, "gateway": {"refs": [{"name": "edge"}]}}
    assert "parentRefs is ignored" in read(llm_service(router=router)).warnings[0]


@pytest.mark.parametrize("name", ["/mnt/models", "My Model", "../../other/models/chat"])
def test_a_model_name_that_is_no_path_stays_out_of_the_routes_paths(name):
    body = llm_service(model=WEIGHTS | {"name": name}, router={"route": {}})
    (rule,) = by_kind(body)["HTTPRoute"]["spec"]["rules"]
    assert [match["path"]["value"] for match in rule["matches"]] == ["/default/demo", "/v1"]
    assert "the HTTPRoute leaves out" in read(body).warnings[0]


def test_every_adapter_stays_in_ram_unless_the_spec_says_otherwise():
    lora = {"maxAdapters": 1, "adapters": [{"name": n, "uri": f"hf://a/{n}"} for n in "xyz"]}
    flags = read(llm_service(model=WEIGHTS | {"lora": lora})).engine_args
    assert flags[-4:] == ("--max-loras", "1", "--max-cpu-loras", "3")


def test_the_status_has_a_condition_for_each_part_that_is_asked_for():
    def conditions(body):
        states = {"PredictorReady": "False", "IngressReady": "True"}
        states |= {"LatestDeploymentReady": "False", "Ready": "False"}
        common = {
            "conditions": [{"type": name, "status": state} for name, state in states.items()],
            "address": {"url": "http://demo"},
            "readyReplicas": 0,
        }
        status = LLM_INFERENCE_SERVICE.status(body, read(body), common, "", "now")
        return {(item["type"], item["status"]) for item in status["conditions"]}

    body = llm_service(prefill={}, scaling={"maxReplicas": 2}, router={"scheduler": {}})
    assert conditions(body) - conditions(llm_service()) == {
        ("PrefillWorkloadReady", "False"),
        ("SchedulerWorkloadReady", "True"),
        ("ScalingReady", "True"),
    }


def test_a_served_name_that_only_a_shell_knows_is_taken_for_the_model_s():
    command = ["sh", "-c", "N=$(cat /name); vllm serve /mnt/models --served-model-name $N"]
    service = read(llm_service(model=WEIGHTS, template=pod(image="vllm", command=command)))
    assert (service.served_name, service.aliases) == (MODEL, ())


def test_on_a_machine_an_image_draws_one_warning_and_keeps_its_flags():
    service = read(llm_service(model=WEIGHTS, template=pod("--seed 1", image="vllm")), local=True)
    assert service.warnings == ("the image vllm is ignored: Headrace's own engine serves this",)
    assert service.engine_args == ("--seed", "1")
