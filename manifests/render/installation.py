"""Renders Headrace's own objects for `headrace install`, from the YAML that kustomize uses too."""

from pathlib import Path

import yaml

from headrace_core.kube.objects import Object, dig
from manifests.names import AUTOSCALER, KSERVE_GROUP, OWN_GROUP, PART_OF, Group
from manifests.render.crd import is_own_llm_crd
from manifests.render.settings import SETTINGS_KEY, Settings
from manifests.render.yaml_output import to_yaml

INSTALL_DIR = Path(__file__).parents[1] / "install"


def installation_objects(
    settings: Settings, group: Group, job_controller: bool = False, llm_crds: bool = True
) -> list[Object]:
    """Returns the objects of an installation in the API group `group`, in the order to apply them.

    With the default settings they equal those of the kustomizations. Without `llm_crds`, the
    CRDs of LLMInferenceService are left out, since those in that group are KServe's.
    """
    files = yaml.safe_load((INSTALL_DIR / "kustomization.yaml").read_text())["resources"]
    text = "\n---\n".join((INSTALL_DIR / file).read_text() for file in files)
    objects: list[Object] = list(yaml.safe_load_all(text.replace(KSERVE_GROUP, group)))
    objects = [item for item in objects if llm_crds or not is_own_llm_crd(item)]
    if job_controller:
        objects += job_controller_objects()
    for item in objects:
        kind, name = item["kind"], item["metadata"]["name"]
        if kind == "ConfigMap" and settings != Settings():
            item["data"][SETTINGS_KEY] = to_yaml([settings.to_stored()])
        elif kind == "CustomResourceDefinition" and group == OWN_GROUP:
            crd_names = item["spec"]["names"]  # `isvc` and `llmisvc` stay KServe's
            crd_names["shortNames"] = [f"h{short}" for short in crd_names["shortNames"]]
        elif kind == "ClusterRole" and name == AUTOSCALER:
            # Any installation reads KServe's runtimes and configs, so their rule keeps that group.
            rule = next(rule for rule in item["rules"] if "servingruntimes" in rule["resources"])
            rule["apiGroups"] = [KSERVE_GROUP]
        elif kind == "Deployment":
            pod = item["spec"]["template"]["spec"]
            pod["containers"][0]["image"] = settings.image
            if settings.pull_secrets:
                pod["imagePullSecrets"] = [{"name": secret} for secret in settings.pull_secrets]
    return objects


def job_controller_objects() -> list[Object]:
    """Returns the objects of the optional job controller."""
    file = INSTALL_DIR.with_name("job-controller") / "controller.yaml"
    return list(yaml.safe_load_all(file.read_text()))


def priority_class() -> Object:
    """Returns the PriorityClass of training jobs."""
    return dict(yaml.safe_load((INSTALL_DIR / "priority.yaml").read_text()))


def is_part_of_headrace(item: Object) -> bool:
    """Returns whether an object has the label of Headrace's installation."""
    return bool(dig(item, "metadata", "labels", PART_OF) == "headrace")
