"""Reads manifests, and renders the Kubernetes objects that they stand for, without any network.

A service goes from a file to Kubernetes objects in four steps:

1. `parse.documents` loads YAML or JSON into `Document`s, which know the line of each field.
2. `read` picks out the services, and finds the runtime or the configs that each one names.
3. Its row in `kinds.table` validates one and fills in its defaults. The result is a
   `spec.ServiceSpec`, which is what the autoscaler, the simulator and `headrace up` work from.
4. `render.children` turns a `ServiceSpec` into a Deployment or StatefulSets, a Service, a
   PodDisruptionBudget and a NetworkPolicy. `render.pod` makes their pod.

In a cluster the autoscaler gets its objects from the API server, and so starts at step 3.

Each of these imports only those after it: `render`, `read`, `kinds`, `parse`, `spec`, and last
`accelerators` and `names`. The folders without Python hold kustomizations and examples.
"""
