# SPDX-License-Identifier: GPL-2.0
"""oracle.py CONFIG HOSTS [--kernel-only]: waits until nodes get the SA's own answers.

It compares every field of what `ferryd --look-up` gives for each pair of generate.py's hosts, or
for 10,000 pairs of a large fabric, with the answer to a single query that it sends through softib3.
Then it does the same for what the kernel gives softib1. Each pair gets a P_Key and hints that are
random, but the same in each run. It prints the number of paths, and a digest of them.

With --resolve-all, it only has the kernel resolve every host, as rdma_cm would ask.
"""

import contextlib
import errno
import fcntl
import functools
import json
import os
import random
import re
import socket
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

config, host_count = sys.argv[1], int(sys.argv[2])
PATIENCE_S = int(os.environ.get("AWAIT_SECONDS", "60")) * int(os.environ["FERRY_SLOWDOWN"])
PREFIX = bytes.fromhex("fe80000000000000")
SL_AT = 53
HINTS = {
    "pkey": (1 << 13, 50, ">H", 0),
    "service-id": (3, 0, ">Q", 0),
    "qos-class": (1 << 14, 52, ">H", 4),
    "traffic-class": (1 << 10, 48, ">B", 0),
}


@functools.cache
def gid(host):
    guid = 0x0200000000000000 | (host + 1) << 8 if host < 4 else 0x0002C90300000000 | host << 4
    return PREFIX + struct.pack(">Q", guid + 1)


@functools.cache
def text(raw):
    return socket.inet_ntop(socket.AF_INET6, raw)


class Sa:
    def __init__(self):
        files = Path("/sys/class/infiniband_mad").glob("umad*/ibdev")
        name = next(file.parent.name for file in files if file.read_text() == "softib3\n")
        self.umad = os.open(f"/dev/infiniband/{name}", os.O_RDWR)
        registration = bytearray(struct.pack("IIBB26xB3x", 0, 1, 3, 2, 1))
        fcntl.ioctl(self.umad, 0xC0281B04, registration)
        self.agent, self.transaction = bytes(registration[:4]), 0
        self.sm_lid = os.open("/sys/class/infiniband/softib3/ports/1/sm_lid", os.O_RDONLY)

    def records(self, method, attribute, mask, pattern):
        while True:
            lid = int(os.pread(self.sm_lid, 16, 0), 16)
            self.transaction += 1
            header = self.agent + struct.pack("4xI8x", 10_000)
            header += struct.pack(">IIH34x", 1, 0x80010000, lid)
            fields = (1, 3, 2, method, self.transaction, attribute, 1, mask)
            mad = struct.pack(">4B4xQH18xQ4xQ", *fields) + pattern.ljust(200, b"\0")
            os.write(self.umad, header + mad)
            reply = os.read(self.umad, 320 if method == 1 else 4 << 20)
            if not any(reply[4:8]):
                break
        status, stride = struct.unpack_from(">H38xH", reply, 64 + 4)
        data = reply[64 + 56 :] if status == 0 else b""
        stride = stride * 8 or len(data) or 1
        return [data[at : at + stride] for at in range(0, len(data) - stride + 1, stride)]

    def path(self, source, dest, hints):
        pattern, mask = bytearray(64), 0b1100
        pattern[8:40] = gid(dest) + gid(source)
        for name, value in hints.items():
            bits, offset, layout, shift = HINTS[name]
            struct.pack_into(layout, pattern, offset, value << shift)
            mask |= bits
        return next(iter(self.records(1, 0x35, mask, bytes(pattern))), None)

    def pkeys(self):
        """The P_Keys of each port, by its GID."""
        by_lid = {}
        for block in self.records(0x12, 0x33, 0, b""):
            by_lid.setdefault(block[:2], set()).update(struct.unpack_from(">32H", block, 8))
        nodes = self.records(0x12, 0x11, 0, b"")
        return {PREFIX + node[24:32]: sorted(by_lid.get(node[:2], {0}) - {0}) for node in nodes}

    def confirms(self, query, path):
        """DFSSSP picks among several SLs at random, so the SA may have to be asked again."""
        for _ in range(300):
            own = self.path(*query)
            if own == path or not (own and path) or without_sl(own) != without_sl(path):
                break
        return own == path, own


def without_sl(path):
    return path and path[:SL_AT] + path[SL_AT + 1 :]


def choose(source, dest, pkeys):
    """A port with one P_Key always names it."""
    rng, own = random.Random(source << 16 | dest), pkeys.get(gid(source)) or [0xFFFF]
    hints = {
        "pkey": rng.choice(own + [None] * (len(own) > 1)),
        "service-id": rng.choice([None, 0x1060015, 0x1060016, 0x1060020, 0x1060021]),
        "qos-class": rng.choice([None, None, 0, 5, 8]),
        "traffic-class": rng.choice([None, None, 0, 32]),
    }
    return source, dest, {name: value for name, value in hints.items() if value is not None}


def pack(path):
    return path and struct.pack(
        ">Q16s16sHHIBBHH4B6x",
        path["service_id"],
        *(socket.inet_pton(socket.AF_INET6, path[end]) for end in ("dgid", "sgid")),
        path["dlid"],
        path["slid"],
        path["flow_label"] << 8 | path["hop_limit"],
        path["traffic_class"],
        path["reversible"] << 7,
        path["pkey"],
        path["qos_class"] << 4 | path["sl"],
        *(0x80 | path[code] for code in ("mtu", "rate", "packet_life")),
        path["preference"],
    )


def from_snapshots(queries):
    lines = "".join(
        f"{text(gid(source))} {text(gid(dest))} {' '.join(f'{k}={v}' for k, v in hints.items())}\n"
        for source, dest, hints in queries
    )
    command = ["ferryd", "--config", config, "--look-up", "/dev/stdin"]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ValueError(done.stderr)
    return (pack(json.loads(line)) for line in done.stdout.splitlines())


class Kernel:
    """Asks through netlink, since starting `ferry` for each path would take long."""

    def __init__(self):
        header = Path(__file__).parents[2] / "include/uapi/rdma/ferry_netlink.h"
        self.numbers, number = {}, 0
        for name, value in re.findall(r"^\tFERRY_(\w+)(?: = (\d+))?,", header.read_text(), re.M):
            number = self.numbers[name] = int(value) if value else number + 1
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 16)
        (self.family,) = struct.unpack("H", self.call(16, 3, {2: b"ferry\0"})[1])

    def call(self, family, command, attributes):
        body = struct.pack("BB2x", command, 1)
        for kind, value in attributes.items():
            body += struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
        self.socket.send(struct.pack("IHH8x", 16 + len(body), family, 1) + body)
        reply, found = self.socket.recv(8192), {}
        if reply[4] == 2 and not reply[5]:
            raise OSError(-struct.unpack_from("i", reply, 16)[0], "netlink")
        reply = reply[20:]
        while reply:
            length, kind = struct.unpack_from("HH", reply)
            found[kind], reply = reply[4:length], reply[(length + 3) & ~3 :]
        return found

    def path(self, source, dest, hints):
        values = {"DEVICE": f"softib{source}\0".encode(), "DGID": gid(dest)}
        for name, value in hints.items():
            values[name.upper().replace("-", "_")] = struct.pack(HINTS[name][2][1], value)
        values["TIMEOUT_MS"] = struct.pack("I", 20_000)
        attributes = {self.numbers[f"A_PATH_{name}"]: value for name, value in values.items()}
        try:
            reply = self.call(self.family, self.numbers["CMD_PATH_RESOLVE"], attributes)
        except OSError as error:
            if error.errno != errno.EHOSTUNREACH:
                raise
            return None
        return reply[self.numbers["A_PATH_RECORD"]]


def compare(who, queries, paths):
    answers = []
    for query, path in zip(queries, paths, strict=True):
        is_right, own = sa.confirms(query, path)
        if not is_right:
            raise ValueError(f"{query}:\n{who} {path and path.hex()}\nthe SA {own and own.hex()}")
        answers.append(without_sl(own))
    return answers


def compare_all():
    pkeys, answers = sa.pkeys(), []
    if "--kernel-only" not in sys.argv:
        queries = [choose(source, dest, pkeys) for source in hosts for dest in hosts]
        answers += compare("ferryd", queries, from_snapshots(queries))
    # The SA is asked about a host that is absent, which a count of its requests would show.
    queries = [choose(1, dest, pkeys) for dest in hosts if gid(dest) in pkeys]
    queries = [query for query in queries if sa.path(*query)]
    return answers + compare("kernel", queries, (kernel.path(*query) for query in queries))


sa, kernel, hosts = Sa(), Kernel(), range(host_count + 1)
if "--resolve-all" in sys.argv:
    for host in range(host_count):
        assert kernel.path(1, host, {"pkey": 0xFFFF, "service-id": 0x1060000 + host}), host
    sys.exit()
if len(hosts) > 100:
    # The tests change the first few hosts and the last.
    hosts = [*range(16), *random.Random(1).sample(range(16, host_count), 83), host_count]
deadline = time.monotonic() + PATIENCE_S
while True:
    began = time.monotonic()
    with contextlib.suppress(*([ValueError, OSError] if time.monotonic() < deadline else [])):
        found = [path for path in compare_all() if path]
        break
    # The collector needs the CPU meanwhile.
    time.sleep(min(max(0.3, 2 * (time.monotonic() - began)), 0.03 * host_count))
print(len(found), zlib.crc32(b"".join(found)))
