# Prometheus rules for the consumers' own metrics, and for `lowmark exporter`. While the exporter's data is stale, no
# alert about a group's verdict fires.
groups:
  - name: lowmark-consumers
    rules:
      - alert: LowmarkDownstreamDown
        expr: max by (group) (lowmark_consumer_throttled{reason="outage"}) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Every call of {{ $labels.group }} fails: its downstream is down, or all the records that it can run are bad."
      - alert: LowmarkHandlerHangs
        expr: max by (group, topic, partition) (lowmark_consumer_partition_longest_attempt_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "A handler of {{ $labels.group }} has been running in {{ $labels.topic }}[{{ $labels.partition }}] for over 5 minutes."
  - name: lowmark
    rules:
      - alert: KafkaGroupLostData
        expr: lowmark_group_verdict{verdict="lost_data"} and on (job, instance) lowmark_exporter_stale == 0
        labels: { severity: critical }
        annotations:
          summary: "Retention deleted records that {{ $labels.consumergroup }} had not read."
      - alert: KafkaGroupAboutToLoseData
        expr: lowmark_group_verdict{verdict="about_to_lose_data"} and on (job, instance) lowmark_exporter_stale == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Retention is about to reach {{ $labels.consumergroup }}."
      # One rule, because a consumer that keeps crashing goes back and forth between the two.
      - alert: KafkaGroupStalled
        expr: max without (verdict) (lowmark_group_verdict{verdict=~"stalled|stopped"}) and on (job, instance) lowmark_exporter_stale == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumergroup }} has records to read, and its commit stands still."
      # The group works, so this waits longer. Retention has its own alerts. If its other records
      # are rare, a group is stalled between them.
      - alert: KafkaGroupHeld
        expr: >-
          max without (verdict) (lowmark_group_verdict{verdict=~"held|stalled"})
          and ignoring (verdict) max_over_time(lowmark_group_verdict{verdict="held"}[10m])
          and on (job, instance) lowmark_exporter_stale == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Stuck records hold the commit of {{ $labels.consumergroup }}, while its other records finish."
      - alert: KafkaGroupUnknown
        expr: lowmark_group_verdict{verdict="unknown"} and on (job, instance) lowmark_exporter_stale == 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.consumergroup }} has no commit, or cannot be looked up."
      - alert: KafkaGroupFallingBehind
        expr: lowmark_group_verdict{verdict="falling_behind"} and on (job, instance) lowmark_exporter_stale == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The lag of {{ $labels.consumergroup }} keeps growing."
      - alert: KafkaGroupRewound
        expr: lowmark_group_verdict{verdict="rewound"} and on (job, instance) lowmark_exporter_stale == 0
        labels: { severity: info }
        annotations:
          summary: "The commit of {{ $labels.consumergroup }} went back."
      - alert: LowmarkExporterStale
        expr: lowmark_exporter_stale == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The exporter cannot reach Kafka, so no group is watched."
      - alert: LowmarkExporterIncomplete
        expr: lowmark_exporter_problems > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The exporter cannot look up some groups or partitions."
      - alert: LowmarkExporterAbsent
        expr: absent(lowmark_exporter_stale)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No exporter is being scraped."
