rule_files: [chart/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one host that answers is enough
    interval: 1m
    input_series:
      - series: up{job="davit", instance="a"}
        values: 0x30
      - series: up{job="davit", instance="b"}
        values: 1x10 0x19
    alert_rule_test:
      - {alertname: DavitDown, eval_time: 14m, exp_alerts: []}
      - alertname: DavitDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No host answers Prometheus.
  - name: a failover is no alert, and a vacancy is
    interval: 1m
    input_series:
      - series: leader_election_master_status{job="davit", instance="a", name="davit"}
        values: 1x4 0x25
      - series: leader_election_master_status{job="davit", instance="b", name="davit"}
        values: 0x5 1x9 0x14
    alert_rule_test:
      - {alertname: DavitNoLeader, eval_time: 6m, exp_alerts: []}
      - alertname: DavitNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, name: davit}
            exp_annotations:
              summary: No host holds the Lease davit, so nothing is synced.
  - name: a restart of the API server is no alert, and an outage is
    interval: 1m
    input_series:
      - series: davit_api_server_usable{job="davit", instance="a"}
        values: 1x4 0x1 1x4 0x10
    alert_rule_test:
      - {alertname: DavitAPIServerUnusable, eval_time: 6m, exp_alerts: []}
      - alertname: DavitAPIServerUnusable
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The host cannot use the API server; clusterError in /status says why.
  - name: a lasting failure is an alert, and a lasting warning is not
    interval: 1m
    input_series:
      - series: davit_verdict{job="davit", instance="a", level="failing"}
        values: 1x70
      - series: davit_verdict{job="davit", instance="b", level="failing"}
        values: 0x70
      - series: davit_verdict{job="davit", instance="b", level="warning"}
        values: 1x70
    alert_rule_test:
      - {alertname: DavitFailing, eval_time: 50m, exp_alerts: []}
      - alertname: DavitFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Something has been failing for an hour; the status page says what.
  - name: a component has time to start
    interval: 1m
    input_series:
      - series: davit_revision_changes_total{job="davit", instance="a", component="good", outcome="swapped"}
        values: 0x30
      - series: davit_revision_changes_total{job="davit", instance="a", component="stuck", outcome="swapped"}
        values: 0x30
      - series: davit_component_info{job="davit", instance="a", component="good"}
        values: 1x30
    alert_rule_test:
      - {alertname: DavitComponentNotServing, eval_time: 9m, exp_alerts: []}
      - alertname: DavitComponentNotServing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, component: stuck}
            exp_annotations:
              summary: No revision of stuck serves; /status says why.
  - name: a swap is no alert, and a rollback is
    interval: 1m
    input_series:
      - series: davit_revision_changes_total{job="davit", instance="a", component="web", outcome="swapped"}
        values: 0 1x30
      - series: davit_revision_changes_total{job="davit", instance="a", component="web", outcome="rolledBack"}
        values: 0x10 1x20
    alert_rule_test:
      - {alertname: DavitRevisionNotKept, eval_time: 9m, exp_alerts: []}
      - alertname: DavitRevisionNotKept
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, component: web, outcome: rolledBack}
            exp_annotations:
              summary: A new revision of web was not kept, and a restart would lose the old one.
  - name: a hold is one alert for all replicas, until it ends
    interval: 1m
    input_series:
      - series: davit_component_held{job="davit", instance="a", component="web"}
        values: 0x4 1x14 0x10
      - series: davit_component_held{job="davit", instance="b", component="web"}
        values: 0x4 1x14 0x10
      - series: davit_revision_changes_total{job="davit", instance="a", component="web", outcome="held"}
        values: 0x4 1x25
    alert_rule_test:
      - {alertname: DavitRevisionHeld, eval_time: 8m, exp_alerts: []}
      - alertname: DavitRevisionHeld
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, component: web}
            exp_annotations:
              summary: A new revision of web is held; `host status` shows what it would do.
      - {alertname: DavitRevisionNotKept, eval_time: 12m, exp_alerts: []}
      - {alertname: DavitRevisionHeld, eval_time: 22m, exp_alerts: []}
  - name: only a refused edit counts
    interval: 1m
    input_series:
      - series: davit_config_reloads_total{job="davit", instance="a", result="applied"}
        values: 0 1x30
      - series: davit_config_reloads_total{job="davit", instance="a", result="refused"}
        values: 0x10 1x20
    alert_rule_test:
      - {alertname: DavitConfigRefused, eval_time: 9m, exp_alerts: []}
      - alertname: DavitConfigRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: An edit of the configuration was refused, and a new pod would not start with it.
  - name: some errors are normal
    interval: 1m
    input_series:
      - series: controller_runtime_reconcile_total{job="davit", instance="a", controller="web/good"}
        values: 0+10x40
      - series: controller_runtime_reconcile_errors_total{job="davit", instance="a", controller="web/good"}
        values: 0+2x40
      - series: controller_runtime_reconcile_total{job="davit", instance="a", controller="web/bad"}
        values: 0+10x40
      - series: controller_runtime_reconcile_errors_total{job="davit", instance="a", controller="web/bad"}
        values: 0+8x40
    alert_rule_test:
      - {alertname: DavitSyncsFailing, eval_time: 25m, exp_alerts: []}
      - alertname: DavitSyncsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, controller: web/bad}
            exp_annotations:
              summary: Most syncs of web/bad fail.
  - name: traps and deadlines add up
    interval: 1m
    input_series:
      - series: controller_runtime_reconcile_panics_total{job="davit", instance="a", controller="web/main"}
        values: 0x4 2x25
      - series: controller_runtime_reconcile_timeouts_total{job="davit", instance="a", controller="web/main"}
        values: 0x10 2x19
    alert_rule_test:
      - {alertname: DavitGuestCrashing, eval_time: 9m, exp_alerts: []}
      - alertname: DavitGuestCrashing
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, controller: web/main}
            exp_annotations:
              summary: Syncs of web/main trap or pass their deadline.
  - name: a standby and a busy controller may have a queue
    interval: 1m
    input_series:
      - series: leader_election_master_status{job="davit", instance="a"}
        values: 1x30
      - series: leader_election_master_status{job="davit", instance="b"}
        values: 0x30
      - series: workqueue_depth{job="davit", instance="a", controller="web/stuck"}
        values: 3x30
      - series: controller_runtime_reconcile_total{job="davit", instance="a", controller="web/stuck"}
        values: 7x30
      - series: workqueue_depth{job="davit", instance="a", controller="web/busy"}
        values: 3x30
      - series: controller_runtime_reconcile_total{job="davit", instance="a", controller="web/busy"}
        values: 0+5x30
      - series: workqueue_depth{job="davit", instance="b", controller="web/busy"}
        values: 3x30
      - series: controller_runtime_reconcile_total{job="davit", instance="b", controller="web/busy"}
        values: 0x30
    alert_rule_test:
      - {alertname: DavitQueueStalled, eval_time: 9m, exp_alerts: []}
      - alertname: DavitQueueStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, controller: web/stuck}
            exp_annotations:
              summary: Keys of web/stuck wait, and no sync ends.
  - name: the first hot loop counts
    interval: 1m
    input_series:
      - series: davit_hot_loops_total{job="davit", instance="a", controller="web/main"}
        values: 0x10 1x20
    alert_rule_test:
      - {alertname: DavitHotLoop, eval_time: 9m, exp_alerts: []}
      - alertname: DavitHotLoop
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, controller: web/main}
            exp_annotations:
              summary: The writes of web/main keep queueing their own key.
  - name: a quiet watch is not stale
    interval: 1m
    input_series:
      - series: davit_informer_last_contact_seconds{job="davit", instance="a", informer="secrets"}
        values: 90x30
      - series: davit_informer_last_contact_seconds{job="davit", instance="a", informer="nodes"}
        values: 0+60x30
    alert_rule_test:
      - {alertname: DavitCacheStale, eval_time: 9m, exp_alerts: []}
      - alertname: DavitCacheStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, informer: nodes}
            exp_annotations:
              summary: The API server has long been silent about nodes.
  - name: the first refusal counts
    interval: 1m
    input_series:
      - series: davit_grant_refusals_total{job="davit", instance="a", component="web"}
        values: 0x10 1x20
    alert_rule_test:
      - {alertname: DavitCallsNotGranted, eval_time: 9m, exp_alerts: []}
      - alertname: DavitCallsNotGranted
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, component: web}
            exp_annotations:
              summary: Calls of web are outside its grants; the log has the line to add.
  - name: one forbidden call is no alert
    interval: 1m
    input_series:
      - series: rest_client_requests_total{job="davit", instance="a", code="403"}
        values: 0+1x40
      - series: rest_client_requests_total{job="davit", instance="b", code="403"}
        values: 0 1x39
      - series: rest_client_requests_total{job="davit", instance="b", code="200"}
        values: 0+9x40
    alert_rule_test:
      - {alertname: DavitCallsForbidden, eval_time: 15m, exp_alerts: []}
      - alertname: DavitCallsForbidden
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The API server keeps forbidding calls; `host check` finds missing RBAC.
  - name: a hand-over is no alert, and a shard that nobody takes is
    interval: 1m
    input_series:
      - series: davit_shards{job="davit", instance="a", component="web"}
        values: 4x20
      - series: davit_shards{job="davit", instance="b", component="web"}
        values: 4x20
      - series: davit_shards_held{job="davit", instance="a", component="web"}
        values: 2x4 0 2x4 1x10
      - series: davit_shards_held{job="davit", instance="b", component="web"}
        values: 2x20
    alert_rule_test:
      - {alertname: DavitShardsUnowned, eval_time: 9m, exp_alerts: []}
      - alertname: DavitShardsUnowned
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, component: web}
            exp_annotations:
              summary: No replica syncs 1 of the shards of web.
