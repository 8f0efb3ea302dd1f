import sys

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from headrace_core.kube.client import KubeError, connect

# A cloud's plugin, which gives the token that is valid now.
PLUGIN = """
import json, sys
status = {"token": open(sys.argv[1]).read()}
version = "client.authentication.k8s.io/v1"
print(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
"""


async def test_a_token_that_has_expired_is_asked_for_again(tmp_path, monkeypatch):
    token_file, valid_token = tmp_path / "token", "first"
    token_file.write_text(valid_token)

    async def answer(request):
        allowed = request.headers["authorization"] == f"Bearer {valid_token}"
        return web.json_response({"message": "m"}, status=200 if allowed else 401)

    app = web.Application()
    app.router.add_get("/version", answer)
    async with TestServer(app) as server:
        plugin = {"command": sys.executable, "args": ["-c", PLUGIN, str(token_file)]}
        plugin["apiVersion"] = "client.authentication.k8s.io/v1"
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
            "users": [{"name": "u", "user": {"exec": plugin}}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        async with connect(None) as api:
            assert await api.get("/version")
            valid_token = "second"
            token_file.write_text(valid_token)
            assert await api.get("/version")
            valid_token = "withheld"
            with pytest.raises(KubeError):
                await api.get("/version")
