# Opens the gateways' public port to everybody, and the admin ports only to Headrace's own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace
  namespace: headrace-system
  labels: {app.kubernetes.io/part-of: headrace}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: headrace}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8080, protocol: TCP}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: headrace}
      ports:
        - {port: 8081, protocol: TCP}
        - {port: 8082, protocol: TCP}
