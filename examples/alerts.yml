# Prometheus alert rules for worker_killer's metrics. Each alert's labels and text give the cause, so none needs a shell.
groups:
  - name: worker_killer
    rules:
      - alert: WorkersLeak
        expr: sum by (job) (increase(worker_killer_recycles_total{reason=~"max_memory|max_growth|pool_memory"}[1h])) > 6
        annotations:
          summary: '{{ $labels.job }} recycled {{ $value | printf "%.0f" }} workers for memory in an hour.'
          description: The LeakDiagnosed and RouteLeaks alerts of the same job name the cause.
      - alert: LeakDiagnosed
        expr: max by (job, cause, variable, source_line, route) (worker_killer_leak_bytes) > 50 * 2^20
        labels:
          severity: info
        annotations:
          summary: >-
            A worker of {{ $labels.job }} grew by {{ $value | humanize1024 }}B: cause {{ $labels.cause }}
            {{- if $labels.variable }}, in {{ $labels.variable }}{{ end }}
            {{- if $labels.source_line }}, at {{ $labels.source_line }}{{ end }}
            {{- if $labels.route }}, on {{ $labels.route }}{{ end }}.
      - alert: RouteLeaks
        expr: max by (job, route) (worker_killer_route_leak_bytes) > 0
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.route }} of {{ $labels.job }} retains {{ $value | humanize1024 }}B per call.'
      - alert: ServicePaused
        expr: increase(worker_killer_pause_seconds_sum[15m]) > 2
        annotations:
          summary: 'No worker of {{ $labels.instance }} accepted for {{ $value | humanizeDuration }} of the last 15 minutes.'
          description: Run a second worker, or remove the conflict that the worker's start-up log record names.
      - alert: WorkersCrash
        expr: increase(worker_killer_crashes_total[15m]) > 0
        annotations:
          summary: 'A worker of {{ $labels.instance }} ended abnormally: {{ $labels.exit }}.'
      - alert: ReplacementsFail
        expr: increase(worker_killer_failed_replacements_total[10m]) > 2
        annotations:
          summary: 'Replacement workers of {{ $labels.instance }} fail to start, so no worker is recycled.'
          description: The log record with event=replacement_failed has the error.
      - alert: RecycleIsStuck
        expr: worker_killer_workers{state="waiting"} > 0 and on (job, instance) increase(worker_killer_drain_seconds_count[15m]) == 0
        for: 15m
        annotations:
          summary: 'A worker of {{ $labels.instance }} has been queued for recycling for 15 minutes.'
          description: The log record with event=recycle_delayed says what blocks it.
      - alert: ContainerNearlyFull
        expr: worker_killer_container_memory_bytes / worker_killer_container_memory_limit_bytes > 0.95
        for: 2m
        annotations:
          summary: '{{ $labels.instance }} has used over 95% of its memory limit for 2 minutes, despite recycling.'
