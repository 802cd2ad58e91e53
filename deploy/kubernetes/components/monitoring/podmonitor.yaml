apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: staygpu
spec:
  selector:
    matchLabels: {staygpu.watch: "true"}
  podMetricsEndpoints: [{port: staygpu, interval: 30s}]
