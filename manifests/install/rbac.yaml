# The gateway has no account: it holds no Kubernetes credentials.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: headrace-autoscaler
  namespace: headrace-system
  labels: {app.kubernetes.io/part-of: headrace}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-autoscaler
  labels: {app.kubernetes.io/part-of: headrace}
rules:
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [list, watch]
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices/status]
    verbs: [patch]
  # Some clusters want delete on whatever is given an owner reference.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments/scale]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  # patch sets the deletion cost.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # By name only, for API keys and for the S3 settings that KServe keeps on them.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  # Only an event says why a StatefulSet has no pods.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  # To find the fabric.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  # Where the cluster has them. They are KServe's in whichever group Headrace serves.
  - apiGroups: [serving.kserve.io]
    resources: [servingruntimes, clusterservingruntimes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: headrace-autoscaler
  labels: {app.kubernetes.io/part-of: headrace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: headrace-autoscaler}
subjects:
  - {kind: ServiceAccount, name: headrace-autoscaler, namespace: headrace-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: headrace-autoscaler
  namespace: headrace-system
  labels: {app.kubernetes.io/part-of: headrace}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  # It makes the gateways' token, so that no secret has to be kept in git.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: headrace-autoscaler
  namespace: headrace-system
  labels: {app.kubernetes.io/part-of: headrace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: headrace-autoscaler}
subjects:
  - {kind: ServiceAccount, name: headrace-autoscaler, namespace: headrace-system}
