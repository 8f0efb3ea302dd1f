# Lets a cluster without Kubeflow Trainer hold training runtimes:
#   kubectl create -f runtime-crds.yaml
# `create` leaves Kubeflow's own definitions alone where they exist, which is also why this file is
# no part of the kustomization. A runtime is validated when a job names it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingruntimes.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  scope: Namespaced
  names: {kind: TrainingRuntime, singular: trainingruntime, plural: trainingruntimes}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustertrainingruntimes.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  scope: Cluster
  names: {kind: ClusterTrainingRuntime, singular: clustertrainingruntime, plural: clustertrainingruntimes}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
