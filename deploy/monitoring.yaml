# Prometheus, Alertmanager and Grafana, for a Compose project of your own that has staygpu in it.
#   include: [staygpu/deploy/sidecar.yaml, staygpu/deploy/monitoring.yaml]
# Compose would merge them into services of yours with the same names, so their names and ports are their own.
# A link gives only that one container the name which its settings use.
services:
  staygpu-prometheus:
    extends: {file: monitoring-base.yaml, service: prometheus}
    ports: ["127.0.0.1:11489:9090"]
    volumes: ["staygpu-prometheus:/prometheus"]
    links: ["staygpu-alertmanager:alertmanager"]

  staygpu-alertmanager:
    extends: {file: monitoring-base.yaml, service: alertmanager}
    ports: ["127.0.0.1:11490:9093"]
    volumes: ["staygpu-alertmanager:/alertmanager"]

  staygpu-grafana:
    extends: {file: monitoring-base.yaml, service: grafana}
    ports: ["127.0.0.1:11488:3000"]
    volumes: ["staygpu-grafana:/var/lib/grafana"]
    links: ["staygpu-prometheus:prometheus"]

volumes:
  staygpu-prometheus:
  staygpu-alertmanager:
  staygpu-grafana:
