# Adds scraping, alerts and a dashboard. It needs the Prometheus Operator, and a Grafana that loads
# dashboards from labelled ConfigMaps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace-system
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: headrace-grafana-dashboard
    files: [grafana.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
