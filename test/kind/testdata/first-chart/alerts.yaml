groups:
  - name: fusewatch
    rules:
      - alert: FusewatchBlind
        expr: fusewatch_ready == 0 or up{job="fusewatch"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "fusewatch on {{ $labels.instance }} would miss a dead FUSE mount"
          runbook: docs/monitoring.md#fusewatchblind
      - alert: FusewatchNeedsPerson
        expr: fusewatch_pods_needing_person > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.instance }} have a dead FUSE mount that fusewatch will not heal"
          runbook: docs/monitoring.md#fusewatchneedsperson
      - alert: FusewatchLongHang
        expr: sum by (instance, driver) (fusewatch_connections{state=~"hung|failing|unknown"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A daemon of {{ $labels.driver }} on {{ $labels.instance }} has not answered properly for 5 minutes"
          runbook: docs/monitoring.md#fusewatchlonghang
      - alert: FusewatchDaemonDyingRepeatedly
        # Minutes with a death, so that one plugin taking many daemons along counts once.
        expr: >-
          count_over_time((sum by (instance, driver) (fusewatch_deaths_total)
          > sum by (instance, driver) (fusewatch_deaths_total offset 1m))[30m:1m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Daemons of {{ $labels.driver }} on {{ $labels.instance }} keep dying"
          runbook: docs/monitoring.md#fusewatchdaemondyingrepeatedly
      - alert: FusewatchLongHold
        expr: time() - (fusewatch_hold_start_timestamp_seconds > 0) > 180
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been closed to new pods for over 3 minutes"
          runbook: docs/monitoring.md#fusewatchlonghold
      - alert: FusewatchConfigRefused
        expr: fusewatch_config_valid == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "fusewatch on {{ $labels.instance }} has refused its new configuration"
          runbook: docs/monitoring.md#fusewatchconfigrefused
