# promtool test rules deploy/prometheus/rules.test.yml
# In each test the app "ill" has the fault, and the app "well" comes close to it.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: demand counts the backlog once and the busy slots of every worker
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_backlog{app="a", queue="default", instance="1"}', values: "100"}
      - {series: 'perdure_fleet_backlog{app="a", queue="default", instance="2"}', values: "100"}
      - {series: 'perdure_fleet_backlog{app="a", queue="slow", instance="1"}', values: "5"}
      - {series: 'perdure_slots_busy{app="a", instance="1"}', values: "20"}
      - {series: 'perdure_slots_busy{app="a", instance="2"}', values: "30"}
    promql_expr_test:
      - expr: app:perdure_demand:sum
        eval_time: 1m
        exp_samples: [{labels: 'app:perdure_demand:sum{app="a"}', value: 155}]

  - name: PerdureNoWorkers
    interval: 1m
    input_series:
      - {series: 'perdure_slots{app="ill", instance="1"}', values: "256x2 stale"}
      - {series: 'perdure_slots{app="well", instance="1"}', values: "256x2 stale"}
      - {series: 'perdure_slots{app="well", instance="2"}', values: "256x10"}
    alert_rule_test:
      - {alertname: PerdureNoWorkers, eval_time: 4m, exp_alerts: []}
      - alertname: PerdureNoWorkers
        eval_time: 6m
        exp_alerts:
          - exp_labels: {app: ill, severity: critical}
            exp_annotations:
              summary: "ill has no worker that can be scraped."
              action: Read the last worker's log, run `perdure doctor`, and start a worker.

  - name: PerdureServerUnreachable
    interval: 1m
    input_series:
      - {series: 'perdure_server_up{app="ill", instance="w1"}', values: "1 0x10"}
      - {series: 'perdure_server_up{app="well", instance="w1"}', values: "1 0 1 0 1x5"}
    alert_rule_test:
      - {alertname: PerdureServerUnreachable, eval_time: 2m, exp_alerts: []}
      - alertname: PerdureServerUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {app: ill, instance: w1, severity: critical}
            exp_annotations:
              summary: "w1 of ill gets no answer from Redis."
              action: Check Redis and its replicas; if they are well, find the step that blocks this worker's event loop.

  - name: PerdureMemoryNearlyFull
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_memory_bytes{app="ill", server="r"}', values: "90x10"}
      - {series: 'perdure_fleet_memory_limit_bytes{app="ill", server="r"}', values: "100x10"}
      - {series: 'perdure_fleet_memory_bytes{app="well", server="r"}', values: "80x10"}
      - {series: 'perdure_fleet_memory_limit_bytes{app="well", server="r"}', values: "100x10"}
      - {series: 'perdure_fleet_memory_bytes{app="well", server="unlimited"}', values: "90x10"}
      - {series: 'perdure_fleet_memory_limit_bytes{app="well", server="unlimited"}', values: "0x10"}
    alert_rule_test:
      - {alertname: PerdureMemoryNearlyFull, eval_time: 4m, exp_alerts: []}
      - alertname: PerdureMemoryNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {app: ill, server: r, severity: critical}
            exp_annotations:
              summary: "r has used 90% of its maxmemory."
              action: Raise maxmemory before new work is refused, and have `perdure doctor` check the history store.

  - name: PerdureHistoryUnreachable
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_history_up{app="ill"}', values: "0x20"}
      - {series: 'perdure_fleet_history_up{app="well"}', values: "0 1x20"}
    alert_rule_test:
      - {alertname: PerdureHistoryUnreachable, eval_time: 1m, exp_alerts: []}
      - alertname: PerdureHistoryUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {app: ill, severity: critical}
            exp_annotations:
              summary: "The history store of ill does not answer."
              action: Check the database and its disk. Meanwhile nothing leaves Redis, and what has moved cannot be read.

  - name: PerdureMovingLate
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_move_overdue_seconds{app="ill"}', values: "900x20"}
      - {series: 'perdure_fleet_move_overdue_seconds{app="well"}', values: "599x20"}
    alert_rule_test:
      - {alertname: PerdureMovingLate, eval_time: 9m, exp_alerts: []}
      - alertname: PerdureMovingLate
        eval_time: 11m
        exp_alerts:
          - exp_labels: {app: ill, severity: warning}
            exp_annotations:
              summary: "Moving to the history store of ill is 15m 0s behind."
              action: Look for "Nothing moves" in the workers' logs, then at the database's load, before Redis fills.

  - name: PerdureDeletesPending
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_pending_deletes{app="ill"}', values: "3x40"}
      - {series: 'perdure_fleet_pending_deletes{app="well"}', values: "3x20 0 3x20"}
    alert_rule_test:
      - {alertname: PerdureDeletesPending, eval_time: 29m, exp_alerts: []}
      - alertname: PerdureDeletesPending
        eval_time: 31m
        exp_alerts:
          - exp_labels: {app: ill, severity: warning}
            exp_annotations:
              summary: "ill has had deletes pending for half an hour."
              action: Run `perdure doctor`. What was deleted is still in the history store until a worker reaches that.

  - name: PerdureBacklogOld
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_backlog_age_seconds{app="ill", queue="slow", instance="1"}', values: "120x2 stale"}
      - {series: 'perdure_fleet_backlog_age_seconds{app="ill", queue="slow", instance="2"}', values: "_x3 120x10"}
      - {series: 'perdure_fleet_backlog_age_seconds{app="well", queue="slow"}', values: "50x10"}
    alert_rule_test:
      - {alertname: PerdureBacklogOld, eval_time: 4m, exp_alerts: []}
      - alertname: PerdureBacklogOld
        eval_time: 5m
        exp_alerts:
          - exp_labels: {app: ill, queue: slow, severity: warning}
            exp_annotations:
              summary: "Work in the queue slow of ill has waited 2m 0s."
              action: Check that some worker serves this queue, then add workers or raise --concurrency.

  - name: PerdureRunsParked
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_runs{app="ill", name="plan", phase="parked", instance="1"}', values: "2x10"}
      - {series: 'perdure_fleet_runs{app="ill", name="plan", phase="parked", instance="2"}', values: "2x10"}
      - {series: 'perdure_fleet_runs{app="well", name="plan", phase="waiting"}', values: "9x10"}
      - {series: 'perdure_fleet_runs{app="well", name="plan", phase="parked"}', values: "0x10"}
    alert_rule_test:
      - {alertname: PerdureRunsParked, eval_time: 4m, exp_alerts: []}
      - alertname: PerdureRunsParked
        eval_time: 5m
        exp_alerts:
          - exp_labels: {app: ill, name: plan, severity: warning}
            exp_annotations:
              summary: "ill has parked runs of plan: 2."
              action: Read the reason with `perdure ls --phase parked`, fix or roll back the code, then `perdure resume`.

  - name: PerdureRunsFailing
    interval: 1m
    input_series:
      - {series: 'perdure_runs_total{app="ill", name="plan", outcome="failed"}', values: "0+1x30"}
      - {series: 'perdure_runs_total{app="ill", name="plan", outcome="done"}', values: "0+3x30"}
      - {series: 'perdure_runs_total{app="well", name="plan", outcome="failed"}', values: "0+1x30"}
      - {series: 'perdure_runs_total{app="well", name="plan", outcome="done"}', values: "0+19x30"}
    alert_rule_test:
      - {alertname: PerdureRunsFailing, eval_time: 10m, exp_alerts: []}
      - alertname: PerdureRunsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {app: ill, name: plan, severity: warning}
            exp_annotations:
              summary: "25% of the runs of plan in ill fail."
              action: Read the errors with `perdure ls --phase failed`, fix the cause, then `perdure resume`.

  - name: PerdureRestartsFrequent
    interval: 1m
    input_series:
      - {series: 'perdure_restarts_total{app="ill", name="plan"}', values: "0+5x30"}
      - {series: 'perdure_restarts_total{app="well", name="plan"}', values: "0+1x30"}
    alert_rule_test:
      - {alertname: PerdureRestartsFrequent, eval_time: 15m, exp_alerts: []}
      - alertname: PerdureRestartsFrequent
        eval_time: 25m
        exp_alerts:
          - exp_labels: {app: ill, name: plan, severity: warning}
            exp_annotations:
              summary: "Runs of plan in ill keep being restarted."
              action: Find the child that keeps failing with `perdure show` on its parent, and fix it or cancel it.

  - name: PerdureWorkersDying
    interval: 1m
    input_series:
      - {series: 'perdure_reclaims_total{app="ill"}', values: "0+2x10"}
      - {series: 'perdure_reclaims_total{app="well"}', values: "0 500x10"}
    alert_rule_test:
      - {alertname: PerdureWorkersDying, eval_time: 3m, exp_alerts: []}
      - alertname: PerdureWorkersDying
        eval_time: 4m
        exp_alerts:
          - exp_labels: {app: ill, severity: warning}
            exp_annotations:
              summary: "Workers of ill keep dying while they hold work."
              action: Look for out-of-memory kills, and for a termination grace period shorter than --grace.

  - name: PerdureTimersLate
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_timer_overdue_seconds{app="ill"}', values: "45x10"}
      - {series: 'perdure_fleet_timer_overdue_seconds{app="well"}', values: "45 45 0x8"}
    alert_rule_test:
      - {alertname: PerdureTimersLate, eval_time: 4m, exp_alerts: []}
      - alertname: PerdureTimersLate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {app: ill, severity: warning}
            exp_annotations:
              summary: "Timers of ill are 45s late."
              action: Move blocking code out of async steps, or add workers if their CPUs are full.

  - name: PerdureCommitsSlow
    interval: 1m
    input_series:
      - {series: 'perdure_commit_duration_seconds_bucket{app="ill", le="0.25"}', values: "0+900x20"}
      - {series: 'perdure_commit_duration_seconds_bucket{app="ill", le="1.0"}', values: "0+1000x20"}
      - {series: 'perdure_commit_duration_seconds_bucket{app="ill", le="+Inf"}', values: "0+1000x20"}
      - {series: 'perdure_commit_duration_seconds_bucket{app="well", le="0.25"}', values: "0+995x20"}
      - {series: 'perdure_commit_duration_seconds_bucket{app="well", le="1.0"}', values: "0+1000x20"}
      - {series: 'perdure_commit_duration_seconds_bucket{app="well", le="+Inf"}', values: "0+1000x20"}
    alert_rule_test:
      - {alertname: PerdureCommitsSlow, eval_time: 9m, exp_alerts: []}
      - alertname: PerdureCommitsSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {app: ill, severity: warning}
            exp_annotations:
              summary: "The slowest commits of ill take over 250 ms."
              action: Check Redis's disk, CPU and replica lag, then the workers' CPU.

  - name: PerdureApprovalsWaiting
    interval: 1m
    input_series:
      - {series: 'perdure_fleet_pending_approvals{app="ill"}', values: "1x250"}
      - {series: 'perdure_fleet_pending_approvals{app="well"}', values: "1x100 0 1x150"}
    alert_rule_test:
      - {alertname: PerdureApprovalsWaiting, eval_time: 3h59m, exp_alerts: []}
      - alertname: PerdureApprovalsWaiting
        eval_time: 4h
        exp_alerts:
          - exp_labels: {app: ill, severity: info}
            exp_annotations:
              summary: "ill has had approvals pending for four hours."
              action: Answer them in the console or with `perdure approvals`.
