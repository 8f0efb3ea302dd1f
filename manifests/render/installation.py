"""The objects of an installation: the files of install/, with the settings put in."""

from pathlib import Path

import yaml

from headrace_core.kube.objects import Object, dig
from manifests.names import AUTOSCALER, KSERVE_GROUP, OWN_GROUP, PART_OF, Group
from manifests.render.services import to_yaml
from manifests.render.settings import SETTINGS_KEY, Settings

FOLDER = Path(__file__).parents[1] / "install"


def installation(settings: Settings, group: Group, job_controller: bool = False) -> list[Object]:
    """In the order to apply them. The kustomizations give the same for the default settings."""
    files = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    text = "\n---\n".join((FOLDER / file).read_text() for file in files)
    objects: list[Object] = list(yaml.safe_load_all(text.replace(KSERVE_GROUP, group)))
    objects += controller_objects() if job_controller else []
    for item in objects:
        if item["kind"] == "ConfigMap" and settings != Settings():
            item["data"][SETTINGS_KEY] = to_yaml([settings.model_dump(by_alias=True)])
        elif item["kind"] == "CustomResourceDefinition" and group == OWN_GROUP:
            item["spec"]["names"]["shortNames"] = ["hisvc"]  # `isvc` stays KServe's
        elif (item["kind"], item["metadata"]["name"]) == ("ClusterRole", AUTOSCALER):
            runtimes = next(
                rule for rule in item["rules"] if "servingruntimes" in rule["resources"]
            )
            runtimes["apiGroups"] = [KSERVE_GROUP]
        elif item["kind"] == "Deployment":
            pod = item["spec"]["template"]["spec"]
            pod["containers"][0]["image"] = settings.image
            if settings.pull_secrets:
                pod["imagePullSecrets"] = [{"name": name} for name in settings.pull_secrets]
    return objects


def controller_objects() -> list[Object]:
    file = FOLDER.with_name("job-controller") / "controller.yaml"
    return list(yaml.safe_load_all(file.read_text()))


def priority_class() -> Object:
    return dict(yaml.safe_load((FOLDER / "priority.yaml").read_text()))


def is_ours(item: Object) -> bool:
    return bool(dig(item, "metadata", "labels", PART_OF) == "headrace")
