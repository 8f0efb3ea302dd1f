"""Makes the kubeconfigs of the test control plane."""


def kubeconfig(server, ca_file, token, namespace):
    cluster = {"server": server, "certificate-authority": ca_file}
    context = {"cluster": "test", "user": "test", "namespace": namespace}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": context}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
