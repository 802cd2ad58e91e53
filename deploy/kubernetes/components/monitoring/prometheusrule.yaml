# Made from deploy/prometheus/staygpu.rules.yml by `make generate`. Edit that file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: staygpu
  labels: {release: kube-prometheus-stack}
spec:
  # Each `for` outlasts a recovery, so a loss that was cured notifies nobody. Where one incident fires several alerts,
  # the more telling one fires first, and Alertmanager holds back the rest. No rule drops a target's labels, so pods
  # whose containers share a name stay apart. staygpu serves the runbook; docs/alerts.md explains its address.
  groups:
    - name: staygpu
      rules:
        - alert: StaygpuRecoveryFailed
          expr: |
            max without (state) (staygpu_container_state{state!~"ok|at_risk"}) == 1
            and ignoring (outcome) (
              changes(staygpu_recoveries_total{outcome="failure"}[2h]) > 0
              or ignoring (outcome)
              changes(staygpu_restarts_total[2h]) > ignoring (outcome) changes(staygpu_recoveries_total{outcome="success"}[2h])
            )
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: "staygpu restarted {{ $labels.container_name }}, and it has not come back well."
            description: "Check `nvidia-smi` on the host, and that the container runs. `staygpu status` has the error."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpurecoveryfailed'

        - alert: StaygpuFallback
          expr: staygpu_container_state{state="fallback"} == 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: '{{ $labels.container_name }} has lost its GPU, and runs models on the CPU.{{ range printf "staygpu_model_fault_active{instance=%q,container_name=%q}" $labels.instance $labels.container_name | query }} Slow: {{ .Labels.model }}.{{ end }}'
            description: "`staygpu status` says why staygpu has not cured it, and whether a restart is safe."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpufallback'

        - alert: StaygpuWatchdogHeld
          expr: staygpu_watchdog_held{reason!~"busy|queued|backoff"} == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.container_name }} needs a remedy, and staygpu is not applying it ({{ $labels.reason }})."
            description: "`staygpu status` says why, and what would change that."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpuwatchdogheld'

        - alert: StaygpuGpuAtRisk
          expr: staygpu_container_state{state="at_risk"} == 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.container_name }} has lost its GPU, so its next model or job will not get it."
            description: "Work that already has the GPU goes on. `staygpu status` says what staygpu waits for, and whether a restart is safe."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpugpuatrisk'

        - alert: StaygpuRepeatedRestarts
          expr: changes(staygpu_restarts_total[24h]) >= 3
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.container_name }} has been restarted by staygpu {{ $value }} times in a day."
            description: "It is time for the permanent fix. `staygpu doctor` prints it for this host."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpurepeatedrestarts'

        - alert: StaygpuContextErrors
          expr: increase(staygpu_cuda_context_errors_total[10m]) > 0
          labels: {severity: info} # any client of the server can forge these lines
          annotations:
            summary: "{{ $labels.container_name }} logged CUDA context error {{ $labels.code }}."
            description: "If `staygpu status` says ok, the loss is cured or a client forged the line."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpucontexterrors'

        - alert: StaygpuVramExhausted
          expr: staygpu_fault_active{cause="vram_exhausted"} == 1
          for: 10m # a model is moved back once there has been room for five
          labels: {severity: warning}
          annotations:
            summary: 'A model of {{ $labels.container_name }} does not fit in VRAM.{{ range printf "staygpu_model_fault_active{instance=%q,container_name=%q}" $labels.instance $labels.container_name | query }} Slow: {{ .Labels.model }}.{{ end }}'
            description: "A restart will not help. `staygpu status` has the sizes, and who holds the card."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpuvramexhausted'

        - alert: StaygpuContextTooLarge
          expr: staygpu_model_fault_active{cause="context_too_large"} == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.model }} in {{ $labels.container_name }} is slow, as its context does not fit on the GPU."
            description: "`staygpu status` says which context would fit."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpucontexttoolarge'

        - alert: StaygpuStartedBeforeDriver
          expr: staygpu_fault_active{cause="started_before_driver"} == 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: '{{ $labels.container_name }} started before its GPU was ready, and runs on the CPU.{{ range printf "staygpu_model_fault_active{instance=%q,container_name=%q}" $labels.instance $labels.container_name | query }} Slow: {{ .Labels.model }}.{{ end }}'
            description: "`staygpu status` says why staygpu has not restarted it, and whether a restart is safe."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpustartedbeforedriver'

        - alert: StaygpuServerStuck
          expr: staygpu_fault_active{cause="server_stuck"} == 1
          for: 3m # a kill or a restart ends it sooner
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.container_name }} is stuck, and its requests hang."
            description: "`staygpu status` names the process, and says why staygpu has not cured it."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpuserverstuck'

        - alert: StaygpuServerExited
          expr: staygpu_fault_active{cause="server_exited"} == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.container_name }} has ended and stays down, or keeps crashing."
            description: "`staygpu status` has the exit code, and what its last lines show."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpuserverexited'

        - alert: StaygpuStartFailed
          expr: staygpu_fault_active{cause="start_failed"} == 1
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.container_name }} could not start, because its GPU was not ready."
            description: "Check `nvidia-smi` on the host. `staygpu status` says why staygpu has not started it."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpustartfailed'

        - alert: StaygpuDegraded
          expr: staygpu_fault_active{cause!~"gpu_access_lost|vram_exhausted|context_too_large|started_before_driver|server_stuck|server_exited|start_failed"} == 1
          for: 20m # one failed load clears by itself before that
          labels: {severity: warning}
          annotations:
            summary: '{{ $labels.container_name }} has a fault that staygpu has not cured: {{ $labels.cause }}.{{ range printf "staygpu_model_fault_active{instance=%q,container_name=%q}" $labels.instance $labels.container_name | query }} Slow: {{ .Labels.model }}.{{ end }}'
            description: "`staygpu status` has the cure."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpudegraded'

        - alert: StaygpuCardGone
          expr: staygpu_host_fault_active{cause="driver_fault"} == 1
          for: 5m # a driver may be late after a boot
          labels: {severity: critical}
          annotations:
            summary: "A card of {{ $labels.instance }} is gone, or its driver is not loaded."
            description: "No container restart cures this. Save `dmesg`, and reboot the host."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpucardgone'

        - alert: StaygpuDriverUpgraded
          expr: staygpu_host_fault_active{cause="driver_mismatch"} == 1
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "The NVIDIA driver of {{ $labels.instance }} was upgraded."
            description: "Reboot the host, and restart no GPU container until then."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpudriverupgraded'

        - alert: StaygpuSeriousXid
          # Not increase(): the series is born at 1, and lasts for as long as the fault does.
          expr: staygpu_gpu_xid_errors_total{xid=~"48|62|64|74|79|95|119|120|140"} > 0
          labels: {severity: critical}
          annotations:
            summary: "The driver reported a serious fault (Xid {{ $labels.xid }}) on {{ $labels.uuid }}."
            description: "No container restart cures this. Save `dmesg`, and reboot the host."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpuseriousxid'

    - name: staygpu-sidecar
      rules:
        - alert: StaygpuDown
          expr: up{job=~".*staygpu.*"} == 0 or (up == 0 and ignoring (version) last_over_time(staygpu_build_info[6h]))
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "staygpu at {{ $labels.instance }} does not answer, so a lost GPU would go unseen."
            description: "Read its log (`docker compose logs staygpu`), and start it."

        - alert: StaygpuStale
          expr: time() - staygpu_snapshot_timestamp_seconds > 120
          for: 3m
          labels: {severity: warning}
          annotations:
            summary: "staygpu at {{ $labels.instance }} answers with old readings."
            description: "Check its host's clock and disk, and restart it."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpustale'

        - alert: StaygpuBlind
          # A container that cannot be probed is unknown while it is idle, which needs nobody.
          expr: |
            staygpu_source_up == 0
            or staygpu_container_source_up{source="api"} == 0
            or (staygpu_container_state{state="unknown"} == 1 and ignoring (state, model, placement) staygpu_model_placement)
          for: 25m
          labels: {severity: warning}
          annotations:
            summary: "staygpu at {{ $labels.instance }} cannot {{ with $labels.source }}read its source '{{ . }}'{{ else }}tell where the models run{{ end }}{{ with $labels.container_name }} for {{ . }}{{ end }}, so it could miss a fault."
            description: "`staygpu doctor` says what is missing."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpublind'

        - alert: StaygpuWatchingNothing
          expr: staygpu_watched_containers == 0 unless ignoring (source) staygpu_source_up{source="runtime"} == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "staygpu at {{ $labels.instance }} has no container to watch."
            description: "Check --container, or label the server staygpu.watch=true."
            runbook: '{{ or $externalLabels.staygpu_url (print "http://" $labels.instance) }}/runbook#staygpuwatchingnothing'
