global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [staygpu.rules.yml]

alerting:
  alertmanagers:
    - static_configs: [{targets: ["alertmanager:9093"]}]

scrape_configs:
  - job_name: staygpu
    static_configs: [{targets: ["staygpu:11487"]}]
