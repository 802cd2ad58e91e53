apiVersion: 1
providers:
  - name: staygpu
    type: file
    options: {path: /etc/grafana/dashboards}
