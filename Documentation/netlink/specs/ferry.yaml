# SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR BSD-3-Clause)
---
name: ferry

protocol: genetlink

uapi-header: rdma/ferry_netlink.h

doc: |
  Ferry's paths, ports, counters, settings and events, and the channel to its
  resolver. A request acts on the network namespace of its socket, and sees the
  RDMA devices that are visible there. Whatever shows paths or changes state
  needs CAP_NET_ADMIN over that namespace; InfiniBand ports and the module's
  settings belong to the initial one. Errors are those of the C API, with a
  message.

definitions:
  -
    type: const
    name: name-max
    doc: |
      Bytes in the name of a destination, without its NUL. ADDRESS%INTERFACE in
      place of a name is a link-local IPv6 address.
    value: 255
  -
    type: const
    name: device-name-max
    doc: Bytes in the name of a device, setting or counter, without its NUL.
    value: 63
  -
    type: enum
    name: wire
    value-start: 1
    entries: [infiniband, roce, iwarp]
  -
    type: enum
    name: source
    value-start: 1
    entries: [cache, resolver, sa, neighbour, route]
  -
    type: enum
    name: subscription
    doc: Whether a port receives the SA's notices.
    entries:
      -
        name: none
        doc: The port is down or has no SA.
      -
        name: pending
        doc: The SA has not accepted the subscription yet.
      -
        name: active
        doc: It does.
      -
        name: taken
        doc: Another MAD agent owns Reports, so paths only expire.
      -
        name: unwanted
        doc: The setting sa_notices does without them, so paths only expire.
  -
    type: enum
    name: topic
    doc: |
      What a resolver is asked about. Used as bit numbers. With paths, it is
      asked for those that no event has affected. With dated-paths, it is asked
      for every path, and an answer counts if its age-ms shows that the answer
      is newer than the events.
    entries: [names, addresses, paths, dated-paths]
  -
    type: enum
    name: event
    value-start: 1
    entries:
      - port-added
      - port-removed
      - port-active
      - port-down
      - lid-changed
      - gid-changed
      - pkey-changed
      - sm-changed
      - reregister
      - notice
      - sa-silent
      - sa-answering
      - resolver-attached
      - resolver-detached
      - path-changed
      - path-failed
      - flushed
      - peer-joined
      - peer-left
      - peer-died
      - peer-restarted
      - peer-returned
      - lane-up
      - lane-down
      - port-renamed
  -
    type: enum
    name: phase
    doc: How far a channel has got.
    entries: [opening, offered, open, closing, gone]
  -
    type: enum
    name: presence
    doc: What a session knows of its peer.
    entries:
      -
        name: unknown
        doc: It has not answered yet.
      -
        name: alive
        doc: It has been heard lately.
      -
        name: dead
        doc: It has been silent for too long.
      -
        name: left
        doc: It has said goodbye.
  -
    type: enum
    name: lane-state
    entries:
      -
        name: unreached
        doc: The two ports have never been connected, and may have no path.
      -
        name: down
        doc: It is being connected again.
      -
        name: probation
        doc: It is connected, but has failed lately, and is used only if no other is up.
      -
        name: up
        doc: It is in use.
      -
        name: disabled
        doc: The admin of this end has drained it.
  -
    type: const
    name: key-size
    doc: Bytes in a cluster key.
    value: 32
  -
    type: const
    name: rules-max
    doc: Prefixes, and partitions, that the rules of admission may list.
    value: 64
  -
    type: enum
    name: bench-test
    entries:
      -
        name: round-trip
        doc: One small message at a time, which is sent back.
      -
        name: rate
        doc: A stream of small messages.
      -
        name: throughput
        doc: A stream of messages with bulk data.
  -
    type: const
    name: addresses-max
    doc: Addresses and GIDs that one name may stand for.
    value: 8
  -
    type: const
    name: port-rules-max
    doc: Bytes in the rules for ports, without their NUL.
    value: 1023
  -
    type: enum
    name: role
    doc: What the rules for ports let lanes do with an address of a port.
    entries:
      -
        name: use
        doc: Its lanes carry traffic.
      -
        name: standby
        doc: Its lanes carry traffic only while no other works.
      -
        name: never
        doc: It has no lanes.

attribute-sets:
  -
    name: port
    attributes:
      -
        name: device
        type: string
      -
        name: port
        type: u32
      -
        name: wire
        type: u32
        enum: wire
      -
        name: active
        type: flag
      -
        name: gid
        doc: The port's GIDs, in the order of its table, without repeats.
        type: binary
        display-hint: ipv6
        multi-attr: true
      -
        name: pkey
        doc: The port's P_Keys, in the order of its table.
        type: u16
        multi-attr: true
      -
        name: lid
        type: u32
      -
        name: lmc
        type: u8
      -
        name: sm-lid
        type: u32
      -
        name: subnet-timeout
        type: u8
      -
        name: ifindex
        doc: The interface of a RoCE or iWARP port, if it is in this namespace.
        type: u32
      -
        name: subscription
        type: u32
        enum: subscription
      -
        name: qos
        doc: Whether the SA has a QoS policy. Missing until it has said.
        type: u8
      -
        name: sa-silent
        doc: The SA has stopped answering.
        type: flag
      -
        name: node-guid
        type: u64
      -
        name: port-count
        doc: How many ports the device has.
        type: u32
      -
        name: pad
        type: pad
  -
    name: path
    doc: |
      A question, an answer or an entry of the cache. Numbers are in host order
      and in InfiniBand's codes.
    attributes:
      -
        name: name
        type: string
        checks:
          max-len: name-max
      -
        name: address
        doc: An IPv4 or IPv6 address, of 4 or 16 bytes.
        type: binary
        display-hint: ipv4-or-v6
        checks:
          max-len: 16
      -
        name: dgid
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: dlid
        type: u32
      -
        name: device
        type: string
        checks:
          max-len: device-name-max
      -
        name: port
        type: u32
      -
        name: sgid
        doc: On RoCE and iWARP an IP address, with IPv4 mapped into IPv6.
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: pkey
        type: u16
      -
        name: service-id
        type: u64
      -
        name: qos-class
        type: u16
      -
        name: traffic-class
        type: u8
      -
        name: reversible
        type: flag
      -
        name: cache-only
        doc: Fail with EAGAIN rather than ask anyone.
        type: flag
      -
        name: fresh
        doc: Ask the fabric for the path, whatever is cached or preloaded.
        type: flag
      -
        name: timeout-ms
        type: u32
      -
        name: wire
        type: u32
        enum: wire
      -
        name: source
        doc: In a dump, who gave the entry; never the cache.
        type: u32
        enum: source
      -
        name: stale
        type: flag
      -
        name: slid
        type: u32
      -
        name: sl
        type: u8
      -
        name: mtu
        type: u8
      -
        name: rate
        type: u8
      -
        name: packet-life-time
        type: u8
      -
        name: hop-limit
        type: u8
      -
        name: flow-label
        type: u32
      -
        name: dmac
        type: binary
        display-hint: mac
      -
        name: ifindex
        type: u32
      -
        name: record
        doc: The 64 bytes of the PathRecord as the SA sends it.
        type: binary
        checks:
          exact-len: 64
      -
        name: expires-ms
        doc: Time until the entry expires; 0 if it has.
        type: u32
      -
        name: error
        doc: A positive errno.
        type: u32
      -
        name: count
        type: u32
      -
        name: id
        doc: Ties a resolver's answer to its question.
        type: u64
      -
        name: topics
        type: u32
        enum: topic
        enum-as-flags: true
      -
        name: records
        doc: PathRecords of 64 bytes each.
        type: binary
        multi-attr: true
      -
        name: age-ms
        doc: How long ago the data was produced.
        type: u64
      -
        name: pad
        type: pad
      -
        name: confirmed
        doc: |
          Give a cached path on InfiniBand only once the destination has
          confirmed it, and a stale one only while the SA is away.
        type: flag
      -
        name: other-dgid
        doc: A further GID that a name stands for.
        type: binary
        multi-attr: true
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: other-address
        doc: A further IP address that a name stands for, of 4 or 16 bytes.
        type: binary
        multi-attr: true
        display-hint: ipv4-or-v6
        checks:
          max-len: 16
      -
        name: changed-dgid
        doc: A GID to which the path has changed.
        type: binary
        multi-attr: true
        display-hint: ipv6
        checks:
          exact-len: 16
  -
    name: value
    doc: A counter or a setting.
    attributes:
      -
        name: name
        type: string
        checks:
          max-len: device-name-max
      -
        name: value
        type: uint
      -
        name: help
        type: string
      -
        name: gauge
        doc: The counter is a level, which can fall.
        type: flag
      -
        name: minimum
        type: uint
      -
        name: maximum
        doc: A setting from 0 to 1 is a switch.
        type: uint
      -
        name: initial
        type: uint
      -
        name: bound-ns
        doc: The upper bound of each of a histogram's buckets but the last.
        type: u64
        multi-attr: true
      -
        name: bucket
        doc: How many times fell into each bucket, and into no lower one.
        type: u64
        multi-attr: true
      -
        name: pad
        type: pad
  -
    name: event
    attributes:
      -
        name: event
        type: u32
        enum: event
      -
        name: device
        type: string
      -
        name: port
        type: u32
      -
        name: gid
        doc: |
          The subject of a notice, the destination of a path, or the address of
          a peer, with IPv4 mapped into IPv6.
        type: binary
        display-hint: ipv6
      -
        name: trap
        type: u32
      -
        name: node-id
        type: u64
      -
        name: incarnation
        type: u64
      -
        name: node
        doc: The local node, unless it is the default one.
        type: string
      -
        name: error
        doc: Why a lane went down, as a positive errno. Missing if it was meant to.
        type: u32
      -
        name: pad
        type: pad
  -
    name: peer
    doc: A session, or a ping over one.
    attributes:
      -
        name: name
        type: string
        checks:
          max-len: name-max
      -
        name: address
        doc: An IPv4 or IPv6 address, of 4 or 16 bytes.
        type: binary
        display-hint: ipv4-or-v6
        checks:
          max-len: 16
      -
        name: gid
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: port-number
        doc: The one on which the peer listens.
        type: u16
      -
        name: pkey
        type: u16
      -
        name: traffic-class
        type: u8
      -
        name: size
        doc: Bytes in a ping.
        type: u32
      -
        name: timeout-ms
        type: u32
      -
        name: round-trip-ns
        type: uint
      -
        name: session
        type: uint
      -
        name: node
        doc: The local node, unless it is the default one.
        type: string
      -
        name: node-id
        doc: Missing, like what depends on a lane, until the peer has answered.
        type: u64
      -
        name: incarnation
        type: u64
      -
        name: version
        type: u8
      -
        name: device
        type: string
      -
        name: port
        type: u32
      -
        name: wire
        type: u32
        enum: wire
      -
        name: connected
        type: flag
      -
        name: channels
        type: u32
      -
        name: lanes
        doc: How many lanes the session has had.
        type: uint
      -
        name: pad
        type: pad
      -
        name: presence
        type: u32
        enum: presence
      -
        name: lanes-up
        doc: How many it has now.
        type: u32
      -
        name: watches
        type: u32
      -
        name: test
        type: u32
        enum: bench-test
      -
        name: duration-ms
        doc: How long a round sends for. 1 to 1000, which is the default.
        type: u32
      -
        name: messages
        doc: Those that a round has delivered.
        type: uint
      -
        name: elapsed-ns
        doc: From a round's first message until its last was confirmed.
        type: uint
      -
        name: round-trip-p99-ns
        doc: The 99th percentile of a round, whose round-trip-ns is the median.
        type: uint
      -
        name: host-name
        doc: As the peer states it. Missing if it has stated none.
        type: string
      -
        name: dialled
        doc: |
          The destination that a client of this node has given, as text. Missing
          if only the peer has dialled.
        type: string
      -
        name: source
        doc: |
          The local GID, or IP address with IPv4 mapped into IPv6, to dial from.
        type: binary
        display-hint: ipv6
        checks:
          exact-len: 16
      -
        name: lanes-peak
        doc: The most pairs of ports that have had a lane at once.
        type: u32
      -
        name: error
        doc: |
          Why the latest dial failed, as a positive errno. Missing while a lane
          is up.
        type: u32
      -
        name: features
        doc: The peer's feature bits of the protocol.
        type: uint
      -
        name: probe
        doc: |
          A node that has no echo service is an answer too, with no round-trip-
          ns.
        type: flag
  -
    name: lane
    doc: A pair of ports of a session, and the connection between them.
    attributes:
      -
        name: id
        doc: It lasts as long as the session, across reconnections.
        type: uint
      -
        name: session
        type: uint
      -
        name: node
        doc: The local node, unless it is the default one.
        type: string
      -
        name: node-id
        doc: The peer's.
        type: u64
      -
        name: state
        type: u32
        enum: lane-state
      -
        name: wire
        type: u32
        enum: wire
      -
        name: device
        doc: Missing, with the port, if the local port is gone.
        type: string
      -
        name: port
        type: u32
      -
        name: local
        doc: A GID, or an IP address with IPv4 mapped into IPv6.
        type: binary
        display-hint: ipv6
      -
        name: remote
        type: binary
        display-hint: ipv6
      -
        name: channels
        doc: Those whose messages this end sends on it.
        type: u32
      -
        name: frames-sent
        doc: Like the next two, since it was last connected.
        type: uint
      -
        name: frames-received
        type: uint
      -
        name: bulk-bytes
        doc: Bytes that this end has read or written by RDMA.
        type: uint
      -
        name: failures
        type: u32
      -
        name: probation-ms
        doc: Time until it is trusted.
        type: u32
      -
        name: error
        doc: Why it last went down or failed to connect, as a positive errno.
        type: u32
      -
        name: disabled
        type: flag
      -
        name: force
        type: flag
      -
        name: pad
        type: pad
      -
        name: queues
        doc: Its queue pairs that carry traffic.
        type: u32
      -
        name: speed
        doc: |
          Bytes a second, in the slower direction. Missing until the lane has
          been measured under load.
        type: uint
      -
        name: pkey
        doc: Its partition, while it is connected on InfiniBand.
        type: u16
      -
        name: mtu
        doc: |
          Bytes of payload in a packet, while it is connected on InfiniBand or
          RoCE.
        type: u32
      -
        name: mtu-lowered
        doc: |
          The MTU is below that of this end's interface, as larger packets do
          not get through.
        type: flag
      -
        name: standby
        doc: The rules for ports at one of its ends keep it in reserve.
        type: flag
      -
        name: ifindex
        doc: Its interface, if it has one.
        type: u32
  -
    name: admission
    doc: Who may have a lane with the nodes of this machine.
    attributes:
      -
        name: prefix
        doc: |
          The 16 bytes of a GID or IP address, with IPv4 mapped into IPv6, and
          then the number of leading bits that count, up to 128.
        type: binary
        multi-attr: true
        checks:
          exact-len: 17
      -
        name: pkey
        doc: A partition. The membership bit is ignored.
        type: u16
        multi-attr: true
      -
        name: key
        type: binary
        multi-attr: true
        checks:
          exact-len: key-size
      -
        name: keys
        doc: How many are loaded.
        type: u32
      -
        name: key-required
        doc: The module was loaded with require_key, and admits nobody without one.
        type: flag
  -
    name: channel
    attributes:
      -
        name: id
        type: uint
      -
        name: session
        type: uint
      -
        name: node
        doc: The local node, unless it is the default one.
        type: string
      -
        name: client
        type: string
      -
        name: service
        type: string
      -
        name: phase
        type: u32
        enum: phase
      -
        name: opener
        doc: This end opened it.
        type: flag
      -
        name: stalled
        type: flag
      -
        name: window
        type: u32
      -
        name: unacknowledged
        doc: Bytes that the peer's client has not taken.
        type: u32
      -
        name: waiting
        doc: Bytes that this end's client has not taken.
        type: u32
      -
        name: operations
        type: u32
      -
        name: regions
        type: u32
      -
        name: sent
        type: uint
      -
        name: received
        type: uint
      -
        name: lane
        doc: The ID of the lane on which it sends, if it has one.
        type: uint
  -
    name: node
    doc: A node, or one of its addresses, clients or services.
    attributes:
      -
        name: node
        doc: The local node, unless it is the default one.
        type: string
      -
        name: node-id
        type: u64
      -
        name: incarnation
        doc: Missing for a default node that has no client, and so does not run.
        type: u64
      -
        name: host-name
        type: string
      -
        name: port-number
        doc: The one on which it listens, or would.
        type: u16
      -
        name: listening
        type: flag
      -
        name: sessions
        type: u32
      -
        name: device
        type: string
      -
        name: port
        type: u32
      -
        name: wire
        type: u32
        enum: wire
      -
        name: address
        doc: A GID, or an IP address with IPv4 mapped into IPv6.
        type: binary
        display-hint: ipv6
      -
        name: ifindex
        type: u32
      -
        name: active
        type: flag
      -
        name: role
        type: u32
        enum: role
      -
        name: client
        type: string
      -
        name: service
        type: string
      -
        name: channels
        type: u32
      -
        name: watches
        type: u32
      -
        name: stalled
        doc: Channels whose client has refused a message for now.
        type: u32
      -
        name: sent
        doc: Messages, of closed channels too.
        type: uint
      -
        name: received
        doc: Likewise.
        type: uint
      -
        name: rules
        doc: The rules for ports, as in the module parameter ports.
        type: string
        checks:
          max-len: port-rules-max
      -
        name: pad
        type: pad

operations:
  list:
    -
      name: port-get
      doc: List the ports.
      attribute-set: port
      dump:
        reply:
          attributes:
            - device
            - port
            - wire
            - active
            - gid
            - pkey
            - lid
            - lmc
            - sm-lid
            - subnet-timeout
            - ifindex
            - subscription
            - qos
            - sa-silent
            - node-guid
            - port-count
    -
      name: path-resolve
      doc: |
        Find the path to one of name, address, dgid and dlid. Unless it is
        cache-only, the answer comes later. A dlid is asked of the SA each time.
        If a name has an address that no RDMA port reaches, the reply holds only
        address and error.
      attribute-set: path
      flags: [uns-admin-perm]
      do:
        request:
          attributes:
            - name
            - address
            - dgid
            - dlid
            - device
            - port
            - sgid
            - pkey
            - service-id
            - qos-class
            - traffic-class
            - reversible
            - cache-only
            - fresh
            - confirmed
            - timeout-ms
        reply: &path-reply
          attributes:
            - address
            - error
            - device
            - port
            - wire
            - source
            - stale
            - sgid
            - dgid
            - slid
            - dlid
            - pkey
            - service-id
            - qos-class
            - traffic-class
            - reversible
            - sl
            - mtu
            - rate
            - packet-life-time
            - hop-limit
            - flow-label
            - dmac
            - ifindex
            - record
            - expires-ms
    -
      name: path-get
      doc: List the paths that the cache would serve.
      attribute-set: path
      flags: [uns-admin-perm]
      dump:
        request:
          attributes: [device, port]
        reply: *path-reply
    -
      name: path-flush
      doc: Drop everything that is cached, or what matches.
      attribute-set: path
      flags: [uns-admin-perm]
      do:
        request:
          attributes: [device, port, dgid]
    -
      name: path-warm
      doc: |
        Fetch every path from the InfiniBand ports, with one SA request for each
        port and partition. The answer comes when they are there.
      attribute-set: path
      flags: [admin-perm]
      do:
        request:
          attributes: [device, port, pkey, timeout-ms]
        reply:
          attributes: [count]
    -
      name: stats-get
      doc: |
        List the counters. The initial namespace sees the whole machine's, and
        any other its own.
      attribute-set: value
      dump:
        reply:
          attributes: [name, value, help, gauge]
    -
      name: setting-get
      doc: List the settings.
      attribute-set: value
      dump:
        reply:
          attributes: [name, value, help, minimum, maximum, initial]
    -
      name: setting-set
      doc: |
        Change a setting. ENOENT if there is none, ERANGE beyond its limits.
        Only echo is the namespace's own.
      attribute-set: value
      flags: [admin-perm]
      do:
        request:
          attributes: [name, value]
    -
      name: event-ntf
      doc: Something has happened. A listener that overruns gets ENOBUFS.
      attribute-set: event
      mcgrp: monitor
      event:
        attributes:
          - event
          - device
          - port
          - gid
          - trap
          - node-id
          - incarnation
          - node
          - error
    -
      name: resolver-attach
      doc: |
        Make this socket the namespace's resolver until it is closed; EBUSY if
        another is. Everything that an earlier attach supplied is dropped, so
        attaching again resynchronises, as a resolver must after ENOBUFS.
        Without topics, it is asked about everything.
      attribute-set: path
      flags: [uns-admin-perm]
      do:
        request:
          attributes: [topics]
    -
      name: resolver-question
      doc: |
        Sent to the resolver: what is the name, the address, or the path to the
        dgid? The rest is present as far as the asker gave it; a question about
        a path always has device, port and sgid. After timeout-ms the kernel
        stops waiting.
      attribute-set: path
      event:
        attributes:
          - id
          - name
          - address
          - dgid
          - device
          - port
          - sgid
          - pkey
          - service-id
          - qos-class
          - traffic-class
          - timeout-ms
    -
      name: resolver-answer
      doc: |
        Answer a question. A name is a dgid or an address, an address is a dgid,
        and a path is a record, which must fit the question. With a dgid, the
        device, port and pkey say where it is to be reached, unless the asker
        has chosen. An error declines; for a name, ENOENT means that there is
        none and ENOTUNIQ that several machines claim it, and either is cached
        briefly. A name's further destinations follow the first in the order of
        their attributes, up to addresses-max in all. A late answer gets ENOENT.
        With age-ms, a resolver says that it follows the fabric, and knew of every
        change until that long ago. The SA is not asked to recheck such a path.
      attribute-set: path
      flags: [uns-admin-perm]
      do:
        request:
          attributes:
            - id
            - dgid
            - address
            - record
            - device
            - port
            - pkey
            - expires-ms
            - error
            - other-dgid
            - other-address
            - age-ms
    -
      name: resolver-push
      doc: |
        Preload paths from an InfiniBand port, replacing those that the resolver
        gave before but none from the SA. Each must have a GID, LID and P_Key of
        the port, or all are refused with EINVAL. Data that is older than the
        port's last invalidation is refused with ESTALE. The count leaves out
        paths that were outranked, or for which there was no room.
      attribute-set: path
      flags: [admin-perm]
      do:
        request:
          attributes: [device, port, records, age-ms, expires-ms]
        reply:
          attributes: [count]
    -
      name: resolver-withdraw
      doc: |
        Drop what the resolver has said about a name, an address or the paths to
        a dgid; with none of them, everything that it has said. With changed-dgid
        instead, drop the InfiniBand paths to those GIDs, whatever their source.
        That needs the machine's admin.
      attribute-set: path
      flags: [uns-admin-perm]
      do:
        request:
          attributes: [name, address, dgid, changed-dgid]
    -
      name: resolver-get
      doc: |
        Tell whether a resolver is attached. The id is the port ID of its
        socket, and is missing without one.
      attribute-set: path
      do:
        reply:
          attributes: [id, topics]
    -
      name: peer-get
      doc: List the sessions of the namespace's nodes.
      attribute-set: peer
      flags: [uns-admin-perm]
      dump:
        reply: &peer-reply
          attributes:
            - session
            - node
            - node-id
            - incarnation
            - version
            - address
            - gid
            - pkey
            - traffic-class
            - device
            - port
            - wire
            - connected
            - channels
            - lanes
            - round-trip-ns
            - presence
            - lanes-up
            - watches
            - host-name
            - dialled
            - port-number
            - lanes-peak
            - error
            - features
    -
      name: channel-get
      doc: List the channels of the namespace's nodes.
      attribute-set: channel
      flags: [uns-admin-perm]
      dump:
        reply:
          attributes:
            - id
            - session
            - node
            - client
            - service
            - phase
            - opener
            - stalled
            - window
            - unacknowledged
            - waiting
            - operations
            - regions
            - sent
            - received
            - lane
    -
      name: peer-ping
      doc: |
        Send a message to the echo service at one of name, address and gid. The
        answer comes when it is back. The channel stays open for the socket's
        next ping to that destination.
      attribute-set: peer
      flags: [admin-perm]
      do:
        request:
          attributes:
            - name
            - address
            - gid
            - port-number
            - pkey
            - traffic-class
            - size
            - timeout-ms
            - source
            - probe
        reply: *peer-reply
    -
      name: lane-get
      doc: List the lanes of the namespace's sessions, with those that are down.
      attribute-set: lane
      flags: [uns-admin-perm]
      dump:
        reply:
          attributes:
            - id
            - session
            - node
            - node-id
            - state
            - wire
            - device
            - port
            - local
            - remote
            - channels
            - frames-sent
            - frames-received
            - bulk-bytes
            - failures
            - probation-ms
            - error
            - queues
            - speed
            - pkey
            - mtu
            - mtu-lowered
            - standby
            - ifindex
    -
      name: lane-set
      doc: |
        Drain a lane and keep it down, or without disabled let it connect again.
        ENOENT if there is none. EBUSY for a session's last lane, unless forced.
      attribute-set: lane
      flags: [uns-admin-perm]
      do:
        request:
          attributes: [id, disabled, force]
    -
      name: admission-get
      doc: Show the rules of admission. Nothing shows a key.
      attribute-set: admission
      flags: [admin-perm]
      do:
        reply:
          attributes: [prefix, pkey, keys, key-required]
    -
      name: admission-set
      doc: |
        Replace the rules. With prefixes, a peer's address must be in one. With
        partitions, a lane on InfiniBand must be in one. Lanes that the new
        rules refuse are ended. E2BIG beyond rules-max of either.
      attribute-set: admission
      flags: [admin-perm]
      do:
        request:
          attributes: [prefix, pkey]
    -
      name: key-set
      doc: |
        Replace the cluster keys with none, one or two; E2BIG for more. Lanes
        whose peers have proved none of the new keys are connected again.
      attribute-set: admission
      flags: [admin-perm]
      do:
        request:
          attributes: [key]
    -
      name: peer-bench
      doc: |
        Ping as peer-ping does, and then run one round of a test against that
        node. Only the round-trip test gives round trips.
      attribute-set: peer
      flags: [admin-perm]
      do:
        request:
          attributes:
            - name
            - address
            - gid
            - port-number
            - pkey
            - traffic-class
            - timeout-ms
            - test
            - duration-ms
            - source
        reply:
          attributes:
            - session
            - node
            - node-id
            - incarnation
            - version
            - address
            - gid
            - pkey
            - traffic-class
            - device
            - port
            - wire
            - connected
            - channels
            - lanes
            - round-trip-ns
            - presence
            - lanes-up
            - watches
            - host-name
            - dialled
            - port-number
            - lanes-peak
            - error
            - features
            - size
            - messages
            - elapsed-ns
            - round-trip-p99-ns
    -
      name: node-get
      doc: |
        List the namespace's nodes, the default one first, even if it does not
        run.
      attribute-set: node
      flags: [uns-admin-perm]
      dump:
        reply:
          attributes:
            - node
            - node-id
            - incarnation
            - host-name
            - port-number
            - listening
            - sessions
    -
      name: address-get
      doc: List the addresses of the ports of those nodes.
      attribute-set: node
      flags: [uns-admin-perm]
      dump:
        reply:
          attributes:
            - node
            - device
            - port
            - wire
            - address
            - ifindex
            - active
            - role
    -
      name: client-get
      doc: List the clients of those nodes.
      attribute-set: node
      flags: [uns-admin-perm]
      dump:
        reply:
          attributes:
            - node
            - client
            - channels
            - watches
    -
      name: service-get
      doc: |
        List the services that each of those clients offers, which are
        listening, or has had a channel for.
      attribute-set: node
      flags: [uns-admin-perm]
      dump:
        reply:
          attributes:
            - node
            - client
            - service
            - listening
            - channels
            - stalled
            - sent
            - received
    -
      name: peer-end
      doc: |
        End a session and its channels. ENOENT if there is none. A watch dials
        the peer again.
      attribute-set: peer
      flags: [uns-admin-perm]
      do:
        request:
          attributes:
            - session
    -
      name: port-rules-get
      doc: Show the rules for ports.
      attribute-set: node
      do:
        reply:
          attributes:
            - rules
    -
      name: port-rules-set
      doc: |
        Replace the rules for ports, on the whole machine. Lanes follow at once.
        EINVAL if a rule is malformed.
      attribute-set: node
      flags: [admin-perm]
      do:
        request:
          attributes:
            - rules
    -
      name: histogram-get
      doc: |
        List the histograms of latency, which are counted like the counters. The
        value is the sum of all times, in nanoseconds.
      attribute-set: value
      dump:
        reply:
          attributes:
            - name
            - value
            - help
            - bound-ns
            - bucket

mcast-groups:
  list:
    -
      name: monitor
