# The gateways' public port is open to all, and the admin ports to Headrace alone.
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
