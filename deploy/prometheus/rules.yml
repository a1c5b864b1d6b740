groups:
  - name: perdure
    rules:
      # What the autoscaler follows. On the backlog alone it would remove the workers that had just
      # emptied it.
      - record: app:perdure_demand:sum
        expr: |
          sum by (app) (max by (app, queue) (perdure_fleet_backlog))
            + sum by (app) (perdure_slots_busy)

      - alert: PerdureNoWorkers
        expr: |
          max by (app) (max_over_time(perdure_slots[1d]))
            unless sum by (app) (perdure_slots) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.app }} has no worker that can be scraped."
          action: Read the last worker's log, run `perdure doctor`, and start a worker.

      - alert: PerdureServerUnreachable
        expr: min by (app, instance) (perdure_server_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.app }} gets no answer from Redis."
          action: Check Redis and its replicas; if they are well, find the step that blocks this worker's event loop.

      - alert: PerdureMemoryNearlyFull
        expr: |
          max by (app, server) (perdure_fleet_memory_bytes)
            / (max by (app, server) (perdure_fleet_memory_limit_bytes) > 0) > 0.85
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.server }} has used {{ $value | humanizePercentage }} of its maxmemory."
          action: Raise maxmemory before new work is refused, and have `perdure doctor` check the history store.

      - alert: PerdureHistoryUnreachable
        expr: max by (app) (perdure_fleet_history_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The history store of {{ $labels.app }} does not answer."
          action: Check the database and its disk. Meanwhile nothing leaves Redis, and what has moved cannot be read.

      - alert: PerdureMovingLate
        expr: max by (app) (perdure_fleet_move_overdue_seconds) > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Moving to the history store of {{ $labels.app }} is {{ $value | humanizeDuration }} behind."
          action: Look for "Nothing moves" in the workers' logs, then at the database's load, before Redis fills.

      - alert: PerdureDeletesPending
        expr: max by (app) (perdure_fleet_pending_deletes) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} has had deletes pending for half an hour."
          action: Run `perdure doctor`. What was deleted is still in the history store until a worker reaches that.

      - alert: PerdureBacklogOld
        expr: max by (app, queue) (perdure_fleet_backlog_age_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work in the queue {{ $labels.queue }} of {{ $labels.app }} has waited {{ $value | humanizeDuration }}."
          action: Check that some worker serves this queue, then add workers or raise --concurrency.

      - alert: PerdureRunsParked
        expr: max by (app, name) (perdure_fleet_runs{phase="parked"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} has parked runs of {{ $labels.name }}: {{ $value }}."
          action: Read the reason with `perdure ls --phase parked`, fix or roll back the code, then `perdure resume`.

      - alert: PerdureRunsFailing
        expr: |
          sum by (app, name) (rate(perdure_runs_total{outcome="failed"}[10m]))
            / sum by (app, name) (rate(perdure_runs_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the runs of {{ $labels.name }} in {{ $labels.app }} fail."
          action: Read the errors with `perdure ls --phase failed`, fix the cause, then `perdure resume`.

      - alert: PerdureRestartsFrequent
        expr: sum by (app, name) (increase(perdure_restarts_total[10m])) > 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.name }} in {{ $labels.app }} keep being restarted."
          action: Find the child that keeps failing with `perdure show` on its parent, and fix it or cancel it.

      - alert: PerdureWorkersDying
        expr: sum by (app) (changes(perdure_reclaims_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.app }} keep dying while they hold work."
          action: Look for out-of-memory kills, and for a termination grace period shorter than --grace.

      - alert: PerdureTimersLate
        expr: max by (app) (perdure_fleet_timer_overdue_seconds) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Timers of {{ $labels.app }} are {{ $value | humanizeDuration }} late."
          action: Move blocking code out of async steps, or add workers if their CPUs are full.

      - alert: PerdureCommitsSlow
        expr: |
          histogram_quantile(0.99, sum by (app, le) (rate(perdure_commit_duration_seconds_bucket[5m])))
            > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The slowest commits of {{ $labels.app }} take over 250 ms."
          action: Check Redis's disk, CPU and replica lag, then the workers' CPU.

      - alert: PerdureApprovalsWaiting
        expr: max by (app) (perdure_fleet_pending_approvals) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.app }} has had approvals pending for four hours."
          action: Answer them in the console or with `perdure approvals`.
