groups:
  - name: fusewatch
    rules:
      - alert: FusewatchBlind
        expr: fusewatch_ready == 0 or up{job="fusewatch"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "fusewatch on {{ $labels.instance }} would miss a dead FUSE mount"
          runbook: docs/runbook.md#fusewatchblind
      - alert: FusewatchAgentMissing
        # The first part needs kube-state-metrics. The second fires if there is no agent on any node.
        expr: >-
          group by (instance) (label_replace(kube_node_info{os_image!~"Windows.*", node!~"fargate-.*"}, "instance", "$1", "node", "(.*)"))
          unless on (instance) up{job="fusewatch"}
          or absent(up{job="fusewatch"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.instance "The cluster" }} has no fusewatch agent'
          runbook: docs/runbook.md#fusewatchagentmissing
      - alert: FusewatchNeedsPerson
        expr: fusewatch_pods_needing_person > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.instance }} have a dead FUSE mount that fusewatch will not heal"
          runbook: docs/runbook.md#fusewatchneedsperson
      - alert: FusewatchStaleProcess
        expr: fusewatch_pods_affected{reason="StaleProcess"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A process on {{ $labels.instance }} keeps a dead FUSE mount, though the rest of its pod works"
          runbook: docs/runbook.md#fusewatchstaleprocess
      - alert: FusewatchLongHang
        expr: sum by (instance, driver) (fusewatch_connections_unsteady) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A daemon of {{ $labels.driver }} on {{ $labels.instance }} has been hanging or failing for minutes"
          runbook: docs/runbook.md#fusewatchlonghang
      - alert: FusewatchDaemonDyingRepeatedly
        # Minutes with a death, so that one plugin taking many daemons along counts once. A drill is none.
        expr: >-
          count_over_time((sum by (instance, driver) (fusewatch_deaths_total{cause!="drill"})
          > sum by (instance, driver) (fusewatch_deaths_total{cause!="drill"} offset 1m))[30m:1m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Daemons of {{ $labels.driver }} on {{ $labels.instance }} keep dying"
          runbook: docs/runbook.md#fusewatchdaemondyingrepeatedly
      - alert: FusewatchLongHold
        expr: time() - (fusewatch_hold_start_timestamp_seconds > 0) > 180
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been closed to new pods for over 3 minutes"
          runbook: docs/runbook.md#fusewatchlonghold
      - alert: FusewatchRestageFailed
        expr: increase(fusewatch_restage_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A staged volume on {{ $labels.instance }} was still broken when its hold ended"
          runbook: docs/runbook.md#fusewatchrestagefailed
      - alert: FusewatchFilesSetAside
        expr: fusewatch_stranded_directories > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has files that were written to its disk in place of a FUSE volume"
          runbook: docs/runbook.md#fusewatchfilessetaside
      - alert: FusewatchLongLockWait
        expr: time() - (fusewatch_lock_wait_start_timestamp_seconds > 0) > 60
        labels: {severity: warning}
        annotations:
          summary: "An agent on {{ $labels.instance }} has waited over a minute for another to stop"
          runbook: docs/runbook.md#fusewatchlonglockwait
      - alert: FusewatchConfigRefused
        expr: fusewatch_config_valid == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "fusewatch on {{ $labels.instance }} has refused its new configuration"
          runbook: docs/runbook.md#fusewatchconfigrefused
