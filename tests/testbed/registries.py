"""Runs Debian's container registry on loopback, and builds model images to push to it."""

import base64
import gzip
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from serve.weights.image.layer import zstd
from serve.weights.image.manifest import machine_platform
from tests.testbed import TESTBED
from tests.testbed.waiting import free_port, wait_until

REGISTRY = TESTBED / "registry" / "bin" / "docker-registry"
USER, PASSWORD = "reader", "test-password"
_PASSWORD_BCRYPT = "$2b$04$4AQ1Ovo1oeLaJiRHyGeMWuidEQUDZN8IOWIN.1U6GRufaHPaQiELq"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
_COMPRESSORS = {"": bytes, "+gzip": lambda tar: gzip.compress(tar, 1), "+zstd": zstd.compress}


def symlink(target):
    return tarfile.SYMTYPE, target


def hardlink(target):
    return tarfile.LNKTYPE, target


def layer(members):
    """Returns a tar archive. A member is a file's bytes, or a type and a link's target."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.mode = 0o755
            if isinstance(content, bytes):
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = content
                tar.addfile(info)
    return archive.getvalue()


def model_layer(folder):
    return layer({f"models/{file.name}": file.read_bytes() for file in folder.iterdir()})


def shell_files():
    """Returns the programs that a model image needs in a pod, and their libraries, by path."""
    files = {}
    for name in ("sh", "ln", "mkdir", "sleep"):
        program = shutil.which(name)
        files[f"usr/bin/{name}"] = Path(program).read_bytes()
        libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        paths = [word for word in libraries.split() if word.startswith("/")]
        files |= {path[1:]: Path(path).read_bytes() for path in paths}
    return files


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def docker_config(host, password=PASSWORD):
    auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
    return json.dumps({"auths": {host: {"auth": auth}}})


def pull_secret(host, password=PASSWORD, name="pull"):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "kubernetes.io/dockerconfigjson",
        "metadata": {"name": name},
        "stringData": {".dockerconfigjson": docker_config(host, password)},
    }


class Repository:
    """A new repository in a registry. Its methods push, and return descriptors."""

    def __init__(self, server):
        self.server, self.name = server, f"models/m{uuid.uuid4().hex[:12]}"

    def uri(self, reference=":1", host=None):
        return f"oci://{host or self.server.host}/{self.name}{reference}"

    def blob(self, content, media_type):
        http, digest = self.server.http, digest_of(content)
        upload = http.post(f"/v2/{self.name}/blobs/uploads/").raise_for_status()
        url = httpx.URL(upload.headers["location"]).copy_add_param("digest", digest)
        http.put(url, content=content).raise_for_status()
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    def document(self, media_type, tag, **fields):
        body = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        url, headers = f"/v2/{self.name}/manifests/{tag}", {"content-type": media_type}
        self.server.http.put(url, content=body, headers=headers).raise_for_status()
        return {"mediaType": media_type, "digest": digest_of(body), "size": len(body)}

    def image(self, *tars, tag="1", compression="+gzip", media_type=None):
        media_type = media_type or f"application/vnd.oci.image.layer.v1.tar{compression}"
        self.layers = [self.blob(_COMPRESSORS[compression](tar), media_type) for tar in tars]
        config = {
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin"]},
            "architecture": machine_platform().partition("/")[2],
            "rootfs": {"type": "layers", "diff_ids": [digest_of(tar) for tar in tars]},
        }
        config = self.blob(json.dumps(config).encode(), "application/vnd.oci.image.config.v1+json")
        return self.document(MANIFEST, tag, config=config, layers=self.layers)

    def index(self, images_by_platform, tag="1"):
        manifests = [
            image | {"platform": dict(zip(("os", "architecture"), name.split("/"), strict=True))}
            for name, image in images_by_platform.items()
        ]
        return self.document(INDEX, tag, manifests=manifests)


class Server:
    def __init__(self, folder, port):
        self.folder, self.port, self.host = folder, port, f"127.0.0.1:{port}"
        self.http = httpx.Client(base_url=f"http://{self.host}", auth=(USER, PASSWORD), timeout=120)

    def repository(self):
        return Repository(self)

    def push(self, *tars, **options):
        """Pushes an image to a new repository, and returns its address."""
        repository = self.repository()
        repository.image(*tars, **options)
        return repository.uri()

    def stored_file(self, descriptor):
        name = descriptor["digest"].removeprefix("sha256:")
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"


@contextmanager
def running(folder, private=False):
    if not REGISTRY.exists():
        pytest.skip("needs a container registry: tests/testbed/install.sh registry")
    server = Server(folder, free_port())
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": server.host},
    }
    if private:
        (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_BCRYPT}\n")
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    (folder / "config.yaml").write_text(json.dumps(config))
    with (folder / "log").open("w") as log:
        command = [REGISTRY, "serve", folder / "config.yaml"]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_until(lambda: server.http.get("/v2/").is_success, "the registry")
        yield server
    finally:
        server.http.close()
        process.kill()
        process.wait(timeout=60)
