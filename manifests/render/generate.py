"""Updates what is generated in the committed YAML: the CRD, and the tags of Headrace's images.

`kubectl apply -k` reads those files as they are, so they must hold the version literally. Run
`python -m manifests.render.generate` after a change to the schema or to the version.
"""

import re
from pathlib import Path

from headrace_core.version import VERSION
from manifests.render.crd import crd_text

_PACKAGE_DIR = Path(__file__).parents[1]
# Finds the tag in `image: headrace:1.2.3`, and in the settings `cpuImage` and `vllmImage`.
_IMAGE_TAG = re.compile(r"(?P<before>[iI]mage: headrace(-\w+)?:)[\w.-]+")


def generate(package_dir: Path = _PACKAGE_DIR, version: str = VERSION) -> list[Path]:
    """Rewrites the YAML files under `package_dir` that are out of date, and returns them."""
    changed = []
    for file in sorted(package_dir.rglob("*.yaml")):
        text = file.read_text(encoding="utf-8")
        if file == package_dir / "install" / "crd.yaml":
            new_text = crd_text()
        else:
            new_text = _IMAGE_TAG.sub(rf"\g<before>{version}", text)
        if new_text != text:
            file.write_text(new_text, encoding="utf-8")
            changed.append(file)
    return changed


if __name__ == "__main__":
    for changed_file in generate():
        print(f"wrote {changed_file}")
