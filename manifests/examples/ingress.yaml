# Opens the gateway to the outside. A service without API keys is then open to everybody, so give
# each one keys, or put authentication in front.
# The backend is the gateway itself: load balancers cannot follow a service's ExternalName.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: headrace
  namespace: headrace-system
  annotations:
    # Streams must pass unbuffered, and a request may wait through a cold start.
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "600"
    nginx.ingress.kubernetes.io/proxy-body-size: 16m
    alb.ingress.kubernetes.io/target-type: ip
    alb.ingress.kubernetes.io/healthcheck-path: /ready
spec:
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: headrace-gateway
                port: {name: http}
