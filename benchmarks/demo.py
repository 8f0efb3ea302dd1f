"""Starts a local S3 server, pushes the small model, serves it, and sends a burst."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from loadtest.report.charts import timeline
from loadtest.results import Objective, load_run
from tests.testbed import isolate, s3
from tests.testbed.models import REAL
from tests.testbed.product import HEADRACE, manifest, up, write

LOAD = ["--steps=15s@0.2,45s@1.2,75s@0.1", "--prompt-tokens=20", "--output-tokens=60"]
FIRST_TOKEN_S = 5


def main(out: Path) -> None:
    isolate()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, s3.running(Path(scratch)) as server:
        os.environ.update(server.env)
        uri = server.new_bucket().uri("smollm2")
        subprocess.run([*HEADRACE, "push", f"hf://{REAL}", uri], check=True)
        file = write(out / "demo.yaml", manifest("smollm2", uri, maxReplicas=3, scaleTarget=2))
        print("Starting the service; then a little over two minutes of load.")
        with up(file, env={"XDG_CACHE_HOME": f"{scratch}/cache"}) as system:
            system.wait_for(ready=1)
            target = [system.url, "--model=smollm2", f"--admin-url={system.admin_url}"]
            outputs = [f"--report={out}/report.html", f"--records={out}/records.jsonl"]
            subprocess.run(
                [*HEADRACE, "load", *target, *LOAD, f"--slo-ttft={FIRST_TOKEN_S}", *outputs]
            )
    svg = timeline([load_run(out / "records.jsonl")], Objective(FIRST_TOKEN_S)).svg_file()
    (out / "timeline.svg").write_text(svg + "\n")
    print(f"Open {out}/report.html")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
