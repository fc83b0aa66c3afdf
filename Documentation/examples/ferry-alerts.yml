# SPDX-License-Identifier: GPL-2.0
# Prometheus's alerting rules for the output of 'ferry stats --prometheus'.

groups:
  - name: ferry
    rules:
      - alert: FerryPeerDead
        expr: ferry_peer_dead == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} hears nothing from {{ $labels.peer }}"

      # A dead peer that no client watches is forgotten, perhaps between two scrapes.
      - alert: FerryPeerDied
        expr: increase(ferry_peers_died_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has taken a peer for dead"

      - alert: FerryRedundancyLost
        expr: >-
          ferry_peer_lanes_peak - ferry_peer_lanes_drained - ferry_peer_lanes_up > 0
          unless ferry_peer_dead == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $value }} of its lanes to {{ $labels.peer }}"

      # A lane that keeps coming back may be up at every scrape.
      - alert: FerryLaneFlapping
        expr: increase(ferry_lane_failures_total[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "The lane from {{ $labels.port }} of {{ $labels.instance }} to {{ $labels.peer }} keeps failing"

      - alert: FerryMtuLowered
        expr: ferry_peer_lanes_mtu_lowered > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Large packets from {{ $labels.instance }} do not reach {{ $labels.peer }}"

      # A client under load stalls its channels often, but also takes messages.
      - alert: FerryServiceStalled
        expr: >-
          ferry_service_channels_stalled > 0
          and increase(ferry_service_messages_received_total[2m]) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The service {{ $labels.service }} on {{ $labels.instance }} takes no messages"

      # A spare port that has never had a cable is no fault.
      - alert: FerryPortDown
        expr: ferry_port_active == 0 and max_over_time(ferry_port_active[1d]) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The port {{ $labels.port }} of {{ $labels.instance }} has gone down"

      - alert: FerrySaSilent
        expr: ferry_port_sa_silent == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The SA does not answer {{ $labels.port }} of {{ $labels.instance }}"

      - alert: FerryCollectorUnprivileged
        expr: ferry_collector_privileged == 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The collector on {{ $labels.instance }} lacks CAP_NET_ADMIN, so no alert of peers or services can fire"
