# Ollama and staygpu:            docker compose up -d
# With the dashboard and alerts: docker compose --profile monitoring up -d
name: staygpu

services:
  ollama:
    image: ollama/ollama:${OLLAMA_VERSION:-latest}
    restart: unless-stopped
    logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}
    ports: ["127.0.0.1:11434:11434"]
    volumes: ["ollama:/root/.ollama"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  staygpu:
    extends: {file: deploy/sidecar.yaml, service: staygpu}
    environment:
      STAYGPU_CONTAINER: ollama

  prometheus:
    extends: {file: deploy/monitoring-base.yaml, service: prometheus}
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["prometheus:/prometheus"]
    profiles: [monitoring]

  alertmanager:
    extends: {file: deploy/monitoring-base.yaml, service: alertmanager}
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["alertmanager:/alertmanager"]
    profiles: [monitoring]

  grafana:
    extends: {file: deploy/monitoring-base.yaml, service: grafana}
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["grafana:/var/lib/grafana"]
    profiles: [monitoring]

volumes:
  ollama:
  staygpu:
  prometheus:
  alertmanager:
  grafana:
