# Installs Headrace in a cluster without KServe. If KServe is installed, use ../beside-kserve, which
# leaves its CRD alone. `make crd` writes crd.yaml, and the image tags in the other files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - crd.yaml
  - rbac.yaml
  - priority.yaml
  - settings.yaml
  - autoscaler.yaml
  - gateway.yaml
  - network-policy.yaml
