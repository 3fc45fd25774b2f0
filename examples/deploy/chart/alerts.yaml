# Prometheus rules for hosts that are scraped as the job `davit`. Test them with `promtool test rules ../alerts.test.yaml`.
groups:
  - name: davit
    rules:
      - alert: DavitDown
        expr: absent(up{job="davit"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No host answers Prometheus.
      - alert: DavitNoLeader
        expr: max by (namespace, name) (leader_election_master_status{job="davit"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No host holds the Lease {{ $labels.name }}, so nothing is synced.
      - alert: DavitShardsUnowned
        expr: |
          max by (namespace, component) (davit_shards{job="davit"})
            - sum by (namespace, component) (davit_shards_held{job="davit"}) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica syncs {{ $value }} of the shards of {{ $labels.component }}.
      - alert: DavitAPIServerUnusable
        expr: min by (instance) (davit_api_server_usable{job="davit"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The host cannot use the API server; clusterError in /status says why.
      # One failing key is enough, so this waits for long.
      - alert: DavitFailing
        expr: max by (instance) (davit_verdict{job="davit", level="failing"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Something has been failing for an hour; the status page says what.
      - alert: DavitComponentNotServing
        expr: |
          group by (instance, component) (davit_revision_changes_total{job="davit"})
            unless on (instance, component) davit_component_info{job="davit"}
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No revision of {{ $labels.component }} serves; /status says why.
      - alert: DavitRevisionNotKept
        expr: sum by (component, outcome) (increase(davit_revision_changes_total{job="davit", outcome=~"refused|rolledBack"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A new revision of {{ $labels.component }} was not kept, and a restart would lose the old one.
      - alert: DavitRevisionHeld
        expr: max by (component) (davit_component_held{job="davit"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A new revision of {{ $labels.component }} is held; `host status` shows what it would do.
      - alert: DavitConfigRefused
        expr: sum by (instance) (increase(davit_config_reloads_total{job="davit", result="refused"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An edit of the configuration was refused, and a new pod would not start with it.
      - alert: DavitSyncsFailing
        expr: |
          sum by (controller) (rate(controller_runtime_reconcile_errors_total{job="davit"}[20m]))
            / sum by (controller) (rate(controller_runtime_reconcile_total{job="davit"}[20m])) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Most syncs of {{ $labels.controller }} fail.
      - alert: DavitGuestCrashing
        expr: |
          sum by (controller) (
            increase(controller_runtime_reconcile_panics_total{job="davit"}[15m])
              + increase(controller_runtime_reconcile_timeouts_total{job="davit"}[15m])
          ) > 3
        labels: {severity: warning}
        annotations:
          summary: Syncs of {{ $labels.controller }} trap or pass their deadline.
      # Without sharding, a standby queues keys and syncs none. A paused component does fire this.
      - alert: DavitQueueStalled
        expr: |
          sum by (instance, controller) (workqueue_depth{job="davit"}) > 0
            and sum by (instance, controller) (rate(controller_runtime_reconcile_total{job="davit"}[5m])) == 0
            unless on (instance) (
              leader_election_master_status{job="davit"} == 0 unless on (instance) davit_replicas{job="davit"}
            )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Keys of {{ $labels.controller }} wait, and no sync ends.
      - alert: DavitHotLoop
        expr: sum by (controller) (increase(davit_hot_loops_total{job="davit"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The writes of {{ $labels.controller }} keep queueing their own key.
      - alert: DavitCacheStale
        expr: max by (instance, informer) (davit_informer_last_contact_seconds{job="davit"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The API server has long been silent about {{ $labels.informer }}.
      - alert: DavitCallsNotGranted
        expr: sum by (component) (increase(davit_grant_refusals_total{job="davit"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls of {{ $labels.component }} are outside its grants; the log has the line to add.
      - alert: DavitCallsForbidden
        expr: sum by (instance) (rate(rest_client_requests_total{job="davit", code="403"}[20m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The API server keeps forbidding calls; `host check` finds missing RBAC.
