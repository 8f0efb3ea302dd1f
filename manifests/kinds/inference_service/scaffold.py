"""The text of a first manifest, with a comment on each thing to tune."""

import re
import sys

import yaml

from manifests.kinds.inference_service.interpret import parse_service, valid_name
from manifests.parse.documents import parse_documents

_TEMPLATE = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: {name}  # also the model's name in requests
spec:
  predictor:
    minReplicas: {least}  # 0 scales to zero
    maxReplicas: {most}
    scaleTarget: {target}  # requests at once, per replica
    model:
      modelFormat:
        name: huggingface
      storageUri: {uri}
      # args: [--max-model-len=4096]  # flags for the engine
"""
_GPUS = """\
      resources:
        limits:
          nvidia.com/gpu: {gpus}
"""


def name_for(uri: str) -> str:
    return valid_name(re.sub(":.*", "", uri.rstrip("/").rpartition("/")[2]))


def scaffold_manifest(name: str, uri: str, gpus: int, least: int, most: int, target: int) -> str:
    """Raises `BadField` for one that would be refused."""
    text = (_TEMPLATE + _GPUS * bool(gpus)).format(
        name=_scalar(name), uri=_scalar(uri), gpus=gpus, least=least, most=most, target=target
    )
    (document,) = parse_documents(text.encode(), "the new manifest")
    parse_service(document.body)
    return text


def _scalar(text: str) -> str:
    style = None if text.isprintable() else '"'
    dumped = yaml.safe_dump(text, default_style=style, width=sys.maxsize, allow_unicode=True)
    return dumped.partition("\n")[0]
