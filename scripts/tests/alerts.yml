# SPDX-License-Identifier: GPL-2.0
# For 'promtool test rules'. Beside each series that fires its alert is one that must not.

rule_files: [../../Documentation/examples/ferry-alerts.yml]

tests:
  - name: peers
    input_series:
      - {series: 'ferry_peer_dead{instance="n", peer="lost"}', values: 0x10}
      - {series: 'ferry_peer_lanes_peak{instance="n", peer="lost"}', values: 2x10}
      - {series: 'ferry_peer_lanes_drained{instance="n", peer="lost"}', values: 0x10}
      - {series: 'ferry_peer_lanes_up{instance="n", peer="lost"}', values: 2 1x4 2x4}
      - {series: 'ferry_peer_dead{instance="n", peer="drained"}', values: 0x10}
      - {series: 'ferry_peer_lanes_peak{instance="n", peer="drained"}', values: 2x10}
      - {series: 'ferry_peer_lanes_drained{instance="n", peer="drained"}', values: 1x10}
      - {series: 'ferry_peer_lanes_up{instance="n", peer="drained"}', values: 1x10}
      - {series: 'ferry_peer_dead{instance="n", peer="dead"}', values: 1x10}
      - {series: 'ferry_peer_lanes_peak{instance="n", peer="dead"}', values: 2x10}
      - {series: 'ferry_peer_lanes_drained{instance="n", peer="dead"}', values: 0x10}
      - {series: 'ferry_peer_lanes_up{instance="n", peer="dead"}', values: 0x10}
      - {series: 'ferry_peer_lanes_mtu_lowered{instance="n", peer="narrow"}', values: 1x10}
      - {series: 'ferry_peer_lanes_mtu_lowered{instance="n", peer="lost"}', values: 0x10}
      - {series: 'ferry_lane_failures_total{instance="n", peer="p", port="a/1"}', values: 0+1x10}
      - {series: 'ferry_lane_failures_total{instance="n", peer="p", port="b/1"}', values: 8 9x9}
      - {series: 'ferry_peers_died_total{instance="n"}', values: 3 4x9}
      - {series: 'ferry_peers_died_total{instance="m"}', values: 3x10}
    alert_rule_test:
      - alertname: FerryPeerDied
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n}
            exp_annotations: {summary: n has taken a peer for dead}
      - {alertname: FerryRedundancyLost, eval_time: 1m}
      - alertname: FerryRedundancyLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n, peer: lost}
            exp_annotations: {summary: n has lost 1 of its lanes to lost}
      - {alertname: FerryRedundancyLost, eval_time: 6m}
      - alertname: FerryPeerDead
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n, peer: dead}
            exp_annotations: {summary: n hears nothing from dead}
      - alertname: FerryMtuLowered
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n, peer: narrow}
            exp_annotations: {summary: Large packets from n do not reach narrow}
      - alertname: FerryLaneFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n, peer: p, port: a/1}
            exp_annotations: {summary: The lane from a/1 of n to p keeps failing}

  - name: this node
    input_series:
      - {series: 'ferry_service_channels_stalled{instance="n", service="stuck"}', values: 1x20}
      - {series: 'ferry_service_messages_received_total{instance="n", service="stuck"}', values: 7x20}
      - {series: 'ferry_service_channels_stalled{instance="n", service="busy"}', values: 1x20}
      - {series: 'ferry_service_messages_received_total{instance="n", service="busy"}', values: 0+9x20}
      - {series: 'ferry_port_active{instance="n", port="pulled/1"}', values: 1 0x19}
      - {series: 'ferry_port_active{instance="n", port="spare/1"}', values: 0x20}
      - {series: 'ferry_port_sa_silent{instance="n", port="a/1"}', values: 1x20}
      - {series: 'ferry_port_sa_silent{instance="n", port="b/1"}', values: 0x20}
      - {series: 'ferry_collector_privileged{instance="n"}', values: 0x20}
      - {series: 'ferry_collector_privileged{instance="m"}', values: 1x20}
    alert_rule_test:
      - alertname: FerryServiceStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n, service: stuck}
            exp_annotations: {summary: The service stuck on n takes no messages}
      - alertname: FerryPortDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n, port: pulled/1}
            exp_annotations: {summary: The port pulled/1 of n has gone down}
      - alertname: FerrySaSilent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n, port: a/1}
            exp_annotations: {summary: The SA does not answer a/1 of n}
      - alertname: FerryCollectorUnprivileged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, instance: n}
            exp_annotations:
              summary: The collector on n lacks CAP_NET_ADMIN, so no alert of peers or services can fire
