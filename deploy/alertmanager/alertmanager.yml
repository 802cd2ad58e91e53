receivers:
  - name: you
    # To be notified, remove the mark from the next line and put in your address.
    # webhook_configs: [{url: "http://example.invalid/hook", send_resolved: true}]
  - name: nobody

route:
  receiver: you
  group_by: [instance, namespace, pod] # one reload cuts off every container of a host
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity = info]
      receiver: nobody

# One incident, one notification: each alert holds back those that only repeat it.
inhibit_rules:
  # An Xid may be about a card that this container or pod does not use, so it holds back only reports of the driver.
  - source_matchers: [alertname = StaygpuSeriousXid]
    target_matchers: [alertname = StaygpuDegraded, cause = driver_fault]
    equal: [instance, namespace, pod]
  - source_matchers: [alertname =~ "Staygpu(CardGone|DriverUpgraded)"]
    target_matchers: [alertname = StaygpuDegraded, cause =~ "driver_(fault|mismatch)"]
    equal: [instance, namespace, pod]
  - source_matchers: [alertname = StaygpuRecoveryFailed]
    target_matchers: [alertname =~ "Staygpu(ServerStuck|StartFailed|Fallback|WatchdogHeld|GpuAtRisk|Degraded|RepeatedRestarts)"]
    equal: [instance, namespace, pod, container_name]
  - source_matchers: [alertname =~ "Staygpu(Fallback|StartedBeforeDriver|ServerStuck|ServerExited|StartFailed)"]
    target_matchers: [alertname =~ "Staygpu(WatchdogHeld|GpuAtRisk|Degraded|RepeatedRestarts)"]
    equal: [instance, namespace, pod, container_name]
  - source_matchers: [alertname = StaygpuWatchdogHeld]
    target_matchers: [alertname =~ "Staygpu(GpuAtRisk|Degraded|RepeatedRestarts)"]
    equal: [instance, namespace, pod, container_name]
  # A broken driver also blinds NVML.
  - source_matchers: [alertname =~ "Staygpu(SeriousXid|CardGone|DriverUpgraded|RecoveryFailed|Fallback|WatchdogHeld|Degraded)"]
    target_matchers: [alertname = StaygpuBlind, source = nvml]
    equal: [instance, namespace, pod]
  - source_matchers: [alertname =~ "Staygpu(ServerStuck|ServerExited)"]
    target_matchers: [alertname = StaygpuBlind, source = api]
    equal: [instance, namespace, pod, container_name]
  # Without its runtime, every container reads unknown.
  - source_matchers: [alertname = StaygpuBlind, source = runtime]
    target_matchers: [alertname = StaygpuBlind, container_name != ""]
    equal: [instance, namespace, pod]
