# SPDX-License-Identifier: GPL-2.0
"""generate.py SHAPE HOSTS DIRECTORY: writes a fabric, and OpenSM's files for that fabric.

SHAPE is fat-tree, ring, torus-2d or torus-3d. The topology has the format of ibnetdiscover, and one
host more than HOSTS, for a test to plug in later. Hosts 0 to 3 are softib's adapters, each on its
own switch. Some hosts are also in the partition 0x0002, and some in the QoS policy's port group.
"""

import itertools
import math
import sys
from pathlib import Path

shape, host_count, directory = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
is_large = host_count > 64
SWITCH = 0x0002C90200000000
# By the GUID of a node, what each of its ports is cabled to.
cables = {}


def node_guid(host):
    return 0x0200000000000000 | (host + 1) << 8 if host < 4 else 0x0002C90300000000 | host << 4


def connect(one, other):
    ends = [cables.setdefault(guid, []) for guid in (one, other)]
    ends[0].append((other, len(ends[1]) + 1))
    ends[1].append((one, len(ends[0])))


def write(name, lines):
    (directory / name).write_text("".join(f"{line}\n" for line in lines))


def fat_tree():
    leaves = range(math.ceil(host_count / 32) if is_large else 4)
    spines = range(0x1000, 0x1000 + (8 if is_large else 2))
    for leaf, spine in itertools.product(leaves, spines):
        connect(SWITCH + leaf, SWITCH + spine)
    write("roots", (hex(SWITCH + spine) for spine in spines))
    return len(leaves)


def torus(*radices):
    """Port 1 of each switch leads to the next switch, in the first dimension."""
    count, config = math.prod(radices), [f"torus {' '.join(map(str, (*radices, 1, 1)[:3]))}"]
    for axis, radix in enumerate(radices):
        step = math.prod(radices[:axis])
        for switch in range(count):
            is_last = switch // step % radix == radix - 1
            connect(SWITCH + switch, SWITCH + switch + (step * (1 - radix) if is_last else step))
        config.append(f"{'xyz'[axis]}p_link {SWITCH:#x} {SWITCH + step:#x}")
        config.append(f"{'xyz'[axis]}m_link {SWITCH:#x} {SWITCH + step * (radix - 1):#x}")
    write("torus-2QoS.conf", [*config, "portgroup_max_ports 64"])
    return count


switch_count = {
    "fat-tree": fat_tree,
    "ring": lambda: torus(math.ceil(host_count / 32) if is_large else 6),
    "torus-2d": lambda: torus(8, 8) if is_large else torus(5, 3),
    "torus-3d": lambda: torus(5, 5, 5) if is_large else torus(3, 3, 3),
}[shape]()

# A small fabric has its hosts on few switches, so that some hosts are alike.
leaf_count = min(switch_count, max(4, host_count // 4))
stride = 1 if host_count <= 4 else (switch_count - 1) // (leaf_count - 1)
hosts = range(host_count + 1)
for host in hosts:
    connect(SWITCH + host % leaf_count * stride, node_guid(host))

names = {node_guid(host): f"node{host} mlx5_0" for host in hosts}
lines = []
for guid, peers in cables.items():
    kind = f'Ca\t1 "H-{guid:016x}"' if guid in names else f'Switch\t{len(peers)} "S-{guid:016x}"'
    lines += ["", f'{kind}\t\t# "{names.get(guid, "switch")}"']
    for port, (peer, peer_port) in enumerate(peers, 1):
        own = f"({guid + 1:x})" if guid in names else ""
        lines.append(f'[{port}]{own}\t"{"H" if peer in names else "S"}-{peer:016x}"[{peer_port}]')
write("topology", lines)

membership = {0: "full", 2: "limited"}
tenants = [host for host in hosts[:32] if host // 4 % 4 in membership and host % 8 != 3]
rows = (f"Tenant=0x2 : {node_guid(host) + 1:#x}={membership[host // 4 % 4]};" for host in tenants)
write("partitions", ["Default=0x7fff, ipoib : ALL=full;", *rows])

group = [f"{node_guid(host) + 1:#x}" for host in hosts if host % 100 == 5]
declaration = ["[collector.qos]", f"port-groups = [{group}]"]
levels = {
    "DEFAULT": "sl: 0",
    "storage": "sl: 8\npacket-life: 12",
    "bulk": "sl: 0\nmtu-limit: 2",
    "group": "sl: 0\nmtu-limit: 3",
    "tenant": "sl: 8\npacket-life: 15",
}
rules = {
    "storage": "service-id: 0x1060016-0x1060020",
    "bulk": "qos-class: 5-7",
    "group": "source: group",
    "tenant": "pkey: 0x2",
}
if is_large and shape == "ring":
    # DFSSSP needs a table for each port, and each QoS profile would cost a million paths more.
    rules = {"storage": rules["tenant"], "group": rules["group"]}
else:
    declaration += ['service-ids = ["0x1060016-0x1060020"]', 'qos-classes = ["5-7"]']
write("declaration", declaration)
write(
    "qos-policy",
    [
        f"port-groups\nport-group\nname: group\nport-guid: {', '.join(group) or '0x1'}",
        "end-port-group\nend-port-groups\nqos-levels",
        *(f"qos-level\nname: {name}\n{level}\nend-qos-level" for name, level in levels.items()),
        "end-qos-levels\nqos-match-rules",
        *(
            f"qos-match-rule\n{rule}\nqos-level-name: {name}\nend-qos-match-rule"
            for name, rule in rules.items()
        ),
        "end-qos-match-rules",
    ],
)
