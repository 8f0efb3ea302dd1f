"""Writes the manifest of `headrace init`, with a comment on each thing to tune."""

import re
import sys

import yaml

from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.parse.documents import parse_documents
from manifests.parse.metadata import to_valid_name

_TEMPLATE = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: {name}  # also the model's name in requests
spec:
  predictor:
    minReplicas: {min_replicas}  # 0 scales to zero
    maxReplicas: {max_replicas}
    scaleTarget: {target}  # requests at once, per replica
    model:
      modelFormat:
        name: huggingface
      storageUri: {uri}
      # args: [--max-model-len=4096]  # flags for the engine
"""
_GPU_TEMPLATE = """\
      resources:
        limits:
          nvidia.com/gpu: {gpus}
"""


def name_from_uri(uri: str) -> str:
    """Makes a service's name from the last part of a storage URI, without its revision."""
    last_part = uri.rstrip("/").rpartition("/")[2]
    return to_valid_name(re.sub(":.*", "", last_part))


def scaffold_manifest(
    name: str, uri: str, gpus: int, min_replicas: int, max_replicas: int, target: int
) -> str:
    """Returns the text of a new InferenceService. Raises `BadField` if it would be refused."""
    text = _TEMPLATE.format(
        name=_yaml_string(name),
        uri=_yaml_string(uri),
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        target=target,
    )
    if gpus:
        text += _GPU_TEMPLATE.format(gpus=gpus)
    (document,) = parse_documents(text.encode(), "the new manifest")
    parse_inference_service(document.body)
    return text


def _yaml_string(text: str) -> str:
    """Writes text as a YAML scalar on one line, with quotes only where it needs them."""
    style = None if text.isprintable() else '"'
    dumped = yaml.safe_dump(text, default_style=style, width=sys.maxsize, allow_unicode=True)
    return dumped.partition("\n")[0]
