# Prometheus rules. `namespace` is the scraped pod's, and tells installations apart.
groups:
  - name: moorage
    rules:
      - alert: MoorageAbsent
        expr: absent(moorage_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Moorage replica is being scraped.
          description: Either nothing is scheduled, or none of the other alerts can fire. Check the pods and the scrape.

      - alert: MoorageNoLeader
        # It looks back, so that it also fires for a shard whose replicas have all gone.
        expr: |
          max by (namespace, shard) (max_over_time(moorage_leader[1h]))
            unless max by (namespace, shard) (moorage_leader) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Moorage replica leads.
          description: 'Nothing is scheduled{{ with $labels.shard }} in shard {{ . }}{{ end }}. Check the pods and their Lease.'

      - alert: MoorageSeveralLeaders
        expr: sum by (namespace, shard) (moorage_leader) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: More than one Moorage replica leads.
          description: They can oversell nodes. Check that all have --leader-elect and the same Lease.

      - alert: MoorageOutOfSync
        expr: moorage_kinds_out_of_sync > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A Moorage replica cannot list or watch all that it needs.
          description: It decides nothing meanwhile. Its /readyz names the kinds. Check its RBAC and the API server.

      - alert: MoorageLogFailing
        expr: max_over_time(moorage_log_failing[1m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Moorage cannot write its event log.
          description: Scheduling goes on, but history is being lost. Check the disk or the database.

      - alert: MoorageLogSetAside
        # It is set aside at start-up, before any scrape has seen a zero, so `increase` would miss it.
        expr: moorage_logs_set_aside_total > 0 unless moorage_logs_set_aside_total == moorage_logs_set_aside_total offset 1h
        labels: {severity: warning}
        annotations:
          summary: Moorage set aside an event log that it could not read, or history that the leader lacks.
          description: Scheduling goes on without that history. The replica's output says why, and where it is kept.

      - alert: MoorageLogLagging
        expr: moorage_log_lag_seconds > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Moorage's event log is slow.
          description: Binds wait for it. Check the disk or the database.

      - alert: MoorageAPIErrors
        # A 404, 409 or 410 is part of normal work.
        expr: sum without (method, code) (rate(moorage_api_errors_total{code!~"404|409|410"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Moorage's requests to the API server keep failing.
          description: The dashboard shows them by method and status.

      - alert: MooragePluginFailing
        expr: |
          increase(moorage_plugin_failures_total[15m]) > 0
            or (moorage_plugin_failures_total > 0 unless moorage_plugin_failures_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: The Moorage plugin {{ $labels.plugin }} fails.
          description: The workloads that it fails for wait with the reason SchedulerError, which has the error.

      - alert: MoorageSlowCycles
        expr: histogram_quantile(0.9, rate(moorage_cycle_duration_seconds_bucket[10m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Moorage's planner is slow.
          description: A tenth of its cycles take over a second. The dashboard shows each plugin's time.

      - alert: MoorageQueueStarved
        # A guarantee is the whole cluster's, and a share is no more than this shard has.
        expr: |
          max by (namespace, shard, queue, pool, resource) (
            moorage_queue_pending > 0
              and moorage_queue_usage + moorage_queue_pending <= moorage_queue_guarantee
              and moorage_queue_usage < moorage_queue_share
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The queue {{ $labels.queue }} waits for {{ $labels.resource }} that it is guaranteed.
          description: Its pods say why. Look for borrowers that cannot be evicted, and for fragmentation.

      - alert: MoorageWorkloadStarved
        expr: max by (namespace, shard, queue) (moorage_queue_oldest_wait_seconds) > 12 * 3600
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A workload in the queue {{ $labels.queue }} has waited for over 12 hours.
          description: Waiting could start it, but has not. Its pods say why.
