# For a cluster without KServe. Beside a real KServe use ../beside-kserve, which leaves its CRD alone.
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
