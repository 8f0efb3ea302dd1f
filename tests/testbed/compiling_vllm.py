"""Stands in for `vllm serve`: it "compiles" what its caches lack, and then answers probes.

With HOLD_FILE set, it warms up for as long as that file exists.
"""

import json
import os
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path


def install(folder):
    """Writes the `vllm` command, and returns the variables that make a replica use it."""
    command = folder / "vllm"
    command.write_text(f'#!/bin/sh\nexec {sys.executable} -S {__file__} "$@"\n')
    command.chmod(0o755)
    # A cache is valid only at its own path, so like pods, all have one path to different folders.
    return {"HEADRACE_VLLM": str(command), "XDG_CACHE_HOME": "/proc/self/cwd/cache"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = json.dumps({"data": [{"id": "demo", "max_model_len": 64}]})
        body = models.encode() if self.path == "/v1/models" else b""
        self.send_response_only(200)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


def main():
    print("Model loading took 0.1 GiB memory and 0.1 seconds", flush=True)
    while "HOLD_FILE" in os.environ and Path(os.environ["HOLD_FILE"]).exists():
        time.sleep(0.05)
    graph = Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache/graph/code")
    kernel = Path(os.environ["TRITON_CACHE_DIR"], "kernel/cubin")
    for path in (graph, kernel):
        if not path.exists():
            print(f"compiling {path.parent.name}", flush=True)
            path.parent.mkdir(parents=True)
            path.write_text(str(os.getpid()))
    socket = sys.argv[sys.argv.index("--uds") + 1]
    socketserver.ThreadingUnixStreamServer(socket, Handler).serve_forever()


if __name__ == "__main__":
    main()
