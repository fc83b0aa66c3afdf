# SPDX-License-Identifier: GPL-2.0
"""Speaks ibacm's protocol in ways that the stock tools do not, for the tests of ferryd.

acm.py provider SOCKET   serves as an external provider on that socket
acm.py idle              opens clients that send nothing, send half a request, or never read
acm.py flood COUNT       asks for COUNT unknown names over 16 connections, and counts the statuses
acm.py crowd USERS NAME  asks for four names NAME-N as each of USERS user IDs, and stays connected
acm.py malformed         proves that each malformed request gets an error or ends its connection
acm.py across NAME FIFO  asks for a name, waits for the FIFO, and asks again on the same connection
"""

import contextlib
import os
import signal
import socket
import struct
import sys

FERRYD = "/run/ibacm-unix.sock"
RESOLVE, REPLY = 1, 0x80
NAME, IPV4, PATH = 1, 2, 0x10
DESTINATION = 2
INVALID, NO_DATA, DESTINATION_TYPE = 2, 3, 10


def message(payload=b"", opcode=RESOLVE, status=0, tid=7, version=1):
    order = "=" if opcode & 0xF == RESOLVE else ">"
    header = struct.pack(order + "BBB3xHQ", version, opcode, status, 16 + len(payload), tid)
    return header + payload


def entry(kind, body, flags=DESTINATION):
    return struct.pack("=IH2x64s", flags, kind, body)


def question(name):
    return message(entry(NAME, name.encode()))


def connect(path=FERRYD):
    client = socket.socket(socket.AF_UNIX)
    client.connect(path)
    return client


def status_of(client):
    """The status of the next reply, or None if the connection has ended."""
    try:
        reply = client.recv(592)
    except ConnectionResetError:
        return None
    return reply[2] if reply else None


def gid(adapter):
    return socket.inet_pton(socket.AF_INET6, f"fe80::200:0:0:{adapter + 1:x}01")


def provide(kind, body):
    """Returns a path record or None. Adapter 3 gets SL 9, and adapter 2 a wrong destination."""
    if (kind, body.rstrip(b"\0")) in [(NAME, b"outside"), (IPV4, bytes([198, 51, 100, 7]))]:
        return struct.pack(">8x16s40x", gid(2))
    if kind == PATH and body[8:24] in (gid(2), gid(3)):
        lids = [
            int(open(f"/sys/class/infiniband/softib{adapter}/ports/1/lid").read(), 16)
            for adapter in (3, 0)
        ]
        fields = (gid(3), body[24:40], *lids, 0x80, 0xFFFF, 9, 0x84, 0x83, 0x92)
        return struct.pack(">8x16s16sHH5xBHHBBB7x", *fields)
    return None


def provider(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    print("ready", flush=True)
    unanswered = []
    while True:
        client, _ = listener.accept()
        request = client.recv(592)
        _, kind, body = struct.unpack_from("=IH2x64s", request, 16)
        record = provide(kind, body)
        if body.startswith(b"silent"):
            unanswered.append(client)
            continue
        if body.startswith(b"garbled"):
            reply = b"\xff" * 40
        elif record:
            reply = message(entry(PATH, record, 0x2B), RESOLVE | REPLY)
        else:
            reply = message(opcode=RESOLVE | REPLY, status=NO_DATA)
        with client:
            try:
                client.send(reply)
            except BrokenPipeError:
                pass


def idle():
    clients = [connect() for _ in range(40)]
    for client in clients[:20]:
        client.send(question("half")[:30])
    deaf = clients[-1]
    deaf.setblocking(False)
    try:
        while True:
            deaf.send(message(opcode=2) * 1000)
    except BlockingIOError:
        print("ready", flush=True)
    signal.pause()


def flood(count):
    clients = [connect() for _ in range(16)]
    statuses = {}
    for first in range(0, int(count), len(clients)):
        for index, client in enumerate(clients):
            client.send(question(f"flood{first + index}"))
        for client in clients:
            status = status_of(client)
            statuses[status] = statuses.get(status, 0) + 1
    for status, times in statuses.items():
        print("status", status, "times", times)


def crowd(users, name):
    clients = []
    for uid in range(100000, 100000 + int(users)):
        os.seteuid(uid)
        clients += [connect() for _ in range(4)]
        os.seteuid(0)
    for index, client in enumerate(clients):
        with contextlib.suppress(BrokenPipeError):
            client.send(question(f"{name}-{index}"))
    print("ready", flush=True)
    signal.pause()


def malformed():
    cases = {
        "an unknown version": (message(version=2), None),
        "a length below the header's": (struct.pack("=BBB3xHQ", 1, RESOLVE, 0, 8, 0), None),
        "nine entries": (message(entry(NAME, b"a") * 9), None),
        "an unknown operation": (message(opcode=9), INVALID),
        "half an entry": (message(bytes(36)), INVALID),
        "no entry": (message(), DESTINATION_TYPE),
        "an unknown type": (message(entry(77, b"")), DESTINATION_TYPE),
        "a name with a control character": (question("a\x1b[2J"), INVALID),
    }
    for title, (request, expected) in cases.items():
        with connect() as client:
            client.send(request)
            status = status_of(client)
            assert status == expected, f"{title}: {status}, not {expected}"
    with connect("/run/ferryd.sock") as client:
        client.send(b"{" * 5000)
        assert b"does not understand" in client.recv(4096)


def across(name, fifo):
    client = connect()
    client.send(question(name))
    print("before", status_of(client), "\nready", flush=True)
    open(fifo).read()
    client.send(question(name))
    print("after", status_of(client), flush=True)


if __name__ == "__main__":
    modes = (provider, idle, flood, crowd, malformed, across)
    {mode.__name__: mode for mode in modes}[sys.argv[1]](*sys.argv[2:])
