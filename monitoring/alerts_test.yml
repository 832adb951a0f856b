# promtool test rules monitoring/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: each verdict has its alert, after its wait and until the data is stale
    interval: 1m
    input_series:
      - series: lowmark_exporter_stale
        values: 0x19 1x10
      - series: lowmark_group_verdict{consumergroup="a", verdict="lost_data"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="b", verdict="about_to_lose_data"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="c", verdict="stopped"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="d", verdict="stalled"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="e", verdict="falling_behind"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="f", verdict="rewound"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="g", verdict="ok"}
        values: 1x30
      - series: lowmark_group_verdict{consumergroup="h", verdict="held"}
        values: 1x30
    alert_rule_test:
      - eval_time: 14m
        alertname: KafkaGroupHeld
        exp_alerts: []
      - eval_time: 15m
        alertname: KafkaGroupHeld
        exp_alerts:
          - exp_labels: { consumergroup: h, severity: warning }
            exp_annotations:
              summary: "Stuck records hold the commit of h, while its other records finish."
      - eval_time: 0m
        alertname: KafkaGroupLostData
        exp_alerts:
          - exp_labels: { consumergroup: a, verdict: lost_data, severity: critical }
            exp_annotations:
              summary: "Retention deleted records that a had not read."
      - eval_time: 0m
        alertname: KafkaGroupAboutToLoseData
        exp_alerts: []
      - eval_time: 1m
        alertname: KafkaGroupAboutToLoseData
        exp_alerts:
          - exp_labels: { consumergroup: b, verdict: about_to_lose_data, severity: critical }
            exp_annotations:
              summary: "Retention is about to reach b."
      - eval_time: 4m
        alertname: KafkaGroupStalled
        exp_alerts: []
      - eval_time: 5m
        alertname: KafkaGroupStalled
        exp_alerts:
          - exp_labels: { consumergroup: c, severity: warning }
            exp_annotations:
              summary: "c has records to read, and its commit stands still."
          - exp_labels: { consumergroup: d, severity: warning }
            exp_annotations:
              summary: "d has records to read, and its commit stands still."
      - eval_time: 14m
        alertname: KafkaGroupFallingBehind
        exp_alerts: []
      - eval_time: 15m
        alertname: KafkaGroupFallingBehind
        exp_alerts:
          - exp_labels: { consumergroup: e, verdict: falling_behind, severity: warning }
            exp_annotations:
              summary: "The lag of e keeps growing."
      - eval_time: 0m
        alertname: KafkaGroupRewound
        exp_alerts:
          - exp_labels: { consumergroup: f, verdict: rewound, severity: info }
            exp_annotations:
              summary: "The commit of f went back."
      - eval_time: 21m
        alertname: KafkaGroupStalled
        exp_alerts: []
      - eval_time: 21m
        alertname: LowmarkExporterStale
        exp_alerts: []
      - eval_time: 22m
        alertname: LowmarkExporterStale
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "The exporter cannot reach Kafka, so no group is watched."
      - eval_time: 22m
        alertname: LowmarkExporterAbsent
        exp_alerts: []

  - name: an exporter that is missing or half blind is noticed
    interval: 1m
    input_series:
      - series: lowmark_exporter_problems
        values: 0x4 2x20
    alert_rule_test:
      - eval_time: 14m
        alertname: LowmarkExporterIncomplete
        exp_alerts: []
      - eval_time: 15m
        alertname: LowmarkExporterIncomplete
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "The exporter cannot look up some groups or partitions."
      - eval_time: 5m
        alertname: LowmarkExporterAbsent
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "No exporter is being scraped."
  - name: a consumer that keeps crashing, and one that never commits
    interval: 1m
    input_series:
      - series: lowmark_exporter_stale
        values: 0x30
      - series: lowmark_group_verdict{consumergroup="a", verdict="stalled"}
        values: 1 1 1 stale _ _ 1
      - series: lowmark_group_verdict{consumergroup="a", verdict="stopped"}
        values: _ _ _ 1 1 1 stale
      - series: lowmark_group_verdict{consumergroup="b", verdict="unknown"}
        values: 1x30
    alert_rule_test:
      - eval_time: 6m
        alertname: KafkaGroupStalled
        exp_alerts:
          - exp_labels: { consumergroup: a, severity: warning }
            exp_annotations:
              summary: "a has records to read, and its commit stands still."
      - eval_time: 30m
        alertname: KafkaGroupUnknown
        exp_alerts:
          - exp_labels: { consumergroup: b, verdict: unknown, severity: info }
            exp_annotations:
              summary: "b has no commit, or cannot be looked up."
  # A group whose healthy records are rare is held after each, and stalled in between.
  - interval: 1m
    input_series:
      - series: lowmark_exporter_stale
        values: 0x30
      - series: lowmark_group_verdict{consumergroup="a", verdict="held"}
        values: 1 stale _ _ 1 stale _ _ 1 stale _ _ 1 stale _ _
      - series: lowmark_group_verdict{consumergroup="a", verdict="stalled"}
        values: _ 1 1 1 stale 1 1 1 stale 1 1 1 stale 1 1 1
    alert_rule_test:
      - eval_time: 15m
        alertname: KafkaGroupHeld
        exp_alerts:
          - exp_labels: { consumergroup: a, severity: warning }
            exp_annotations:
              summary: "Stuck records hold the commit of a, while its other records finish."
  - name: an outage that lasts and a handler that hangs have alerts, and an overload has none
    interval: 1m
    input_series:
      - series: lowmark_consumer_throttled{group="a", instance="1", reason="outage"}
        values: 0 1x4 0x5
      - series: lowmark_consumer_throttled{group="a", instance="2", reason="outage"}
        values: 0x10
      - series: lowmark_consumer_throttled{group="b", instance="1", reason="overload"}
        values: 1x10
      - series: lowmark_consumer_partition_longest_attempt_seconds{group="c", topic="t", partition="3"}
        values: 0+60x10
    alert_rule_test:
      - eval_time: 2m
        alertname: LowmarkDownstreamDown
        exp_alerts: []
      - eval_time: 3m
        alertname: LowmarkDownstreamDown
        exp_alerts:
          - exp_labels: { group: a, severity: warning }
            exp_annotations:
              summary: "Every call of a fails: its downstream is down, or all the records that it can run are bad."
      - eval_time: 7m
        alertname: LowmarkDownstreamDown
        exp_alerts: []
      - eval_time: 5m
        alertname: LowmarkHandlerHangs
        exp_alerts: []
      - eval_time: 6m
        alertname: LowmarkHandlerHangs
        exp_alerts:
          - exp_labels: { group: c, topic: t, partition: "3", severity: warning }
            exp_annotations:
              summary: "A handler of c has been running in t[3] for over 5 minutes."
