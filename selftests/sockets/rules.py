# SPDX-License-Identifier: GPL-2.0
"""The cases of rules.sh. Prints a line for each: its title, a tab, and "ok" or what went wrong."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import select
import socket
import struct
import subprocess
import sys
import time
import traceback
from pathlib import Path

IPPROTO_FERRY = SOL_FERRY = 253
SO_PEER, SO_INFO = 1, 2
SO_ZEROCOPY, MSG_ZEROCOPY, IP_MINTTL, TCP_ULP = 60, 0x4000000, 21, 31
VIAS = ["none", "ferry", "tcp", "both"]
REASONS = """none loopback no-path no-answer no-ferry not-admitted no-listener option limit source
    peer error""".split()
EXPORT, REVOKE, READ, WRITE = 0xC0201BF0, 0x40081BF1, 0x40201BF2, 0x40201BF3
SIGNAL, EVENTFD = 0x1BF4, 0x40041BF5
STREAM, PACKET = socket.SOCK_STREAM, socket.SOCK_SEQPACKET
NOBODY = 65534
KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 60 * int(os.environ.get("FERRY_SLOWDOWN", "1"))
RIGHT = "10.0.0.2"

cases = []
cleanup = contextlib.ExitStack()


def case(function):
    cases.append(function)


def same(got, expected):
    assert got == expected, f"{got!r:.200} is not {expected!r:.200}"


def fails(code, function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        same(errno.errorcode[error.errno], errno.errorcode[code])
    else:
        raise AssertionError(f"{function.__name__} did not fail")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def run(*command):
    subprocess.run(command, check=True)


def parameter(name, value):
    path = Path("/sys/module/rdma_ferry_sock/parameters", name)
    cleanup.callback(path.write_text, path.read_text())
    path.write_text(str(value))


@contextlib.contextmanager
def user(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def new(netns, kind=STREAM, protocol=IPPROTO_FERRY):
    with open(f"/run/netns/{netns}") as file:
        os.setns(file, os.CLONE_NEWNET)
    sock = cleanup.enter_context(socket.socket(socket.AF_INET, kind, protocol))
    sock.settimeout(PATIENCE)
    return sock


def listening(address="", kind=STREAM, protocol=IPPROTO_FERRY, netns="right"):
    sock = new(netns, kind, protocol)
    sock.bind((address, 0))
    sock.listen()
    return sock


def port(sock):
    return sock.getsockname()[1]


def join(client, listener, address=RIGHT):
    client.connect((address, port(listener)))
    server = cleanup.enter_context(listener.accept()[0])
    server.settimeout(PATIENCE)
    client.send(b"ping")
    same(server.recv(9), b"ping")
    return client, server


def pair(kind):
    return join(new("left", kind), listening(kind=kind))


def via(sock):
    carrier, reason = struct.unpack("II", sock.getsockopt(SOL_FERRY, SO_INFO, 8))
    return VIAS[carrier] if reason == 0 else f"{VIAS[carrier]} {REASONS[reason]}"


def via_to(listener, address=RIGHT, client=None):
    return via(join(client or new("left"), listener, address)[0])


def named(peer, kind=STREAM):
    sock = new("left", kind)
    sock.setsockopt(SOL_FERRY, SO_PEER, peer.encode())
    return sock


#
# The choice between Ferry and TCP
#


@case
def a_peer_with_no_ferry_listener_gets_tcp_and_then_ferry_once_it_has_one():
    same(via_to(listening(protocol=0)), "tcp no-ferry")
    listener = listening()
    until(lambda: via_to(listener) == "ferry")
    same(via_to(listening(protocol=0)), "tcp no-listener")
    same(via_to(listener), "ferry")


@case
def loopback_and_a_network_without_rdma_get_tcp():
    parameter("wait_ms", 10 * PATIENCE * 1000)
    same(via_to(listening(netns="left"), "127.0.0.1"), "tcp loopback")
    same(via_to(listening(), "10.0.8.2"), "tcp no-path")
    fails(errno.ENETUNREACH, new("left", PACKET).connect, ("10.0.8.2", 1))
    fails(errno.ENETUNREACH, new("left", PACKET).connect, ("127.0.0.1", 1))


@case
def a_connection_that_falls_back_shares_its_port_as_tcp_does():
    ports = Path("/proc/sys/net/ipv4/ip_local_port_range")
    pair(STREAM)
    listeners = [listening(protocol=0) for _ in range(3)]
    # The file is that of the namespace of the latest socket.
    new("left")
    usual = ports.read_text()
    ports.write_text("20000 20001")
    try:
        same([via_to(listener) for listener in listeners], ["tcp no-listener"] * 3)
    finally:
        ports.write_text(usual)


@case
def a_listener_takes_plain_tcp_clients():
    listener = listening()
    same(via(listener), "both")
    same(via(join(new("left", protocol=0), listener)[1]), "tcp peer")


@case
def a_silent_host_is_waited_for_once_and_gets_ferry_when_it_has_rdma():
    listener = listening(netns="plain")
    parameter("wait_ms", 100)
    same(via_to(listener, "10.0.9.2"), "tcp no-answer")
    parameter("wait_ms", 10 * PATIENCE * 1000)
    same(via_to(listener, "10.0.9.2"), "tcp no-answer")
    in_plain = ("nsenter", "--net=/run/netns/plain", "rdma", "link")
    run(*in_plain, "add", "rxe_p9", "type", "rxe", "netdev", "veth_p9")
    cleanup.callback(run, *in_plain, "delete", "rxe_p9")

    def uses_ferry():
        time.sleep(0.2)
        return via_to(listener, "10.0.9.2") == "ferry"

    until(uses_ferry)


@case
def options_that_ferry_would_bypass_get_tcp():
    client = new("left")
    client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"veth_l0")
    same(via_to(listening(), client=client), "tcp option")
    listener = listening()
    listener.setsockopt(socket.IPPROTO_IP, IP_MINTTL, 1)
    same(via_to(listener), "tcp option")


@case
def a_full_queue_delays_a_connection_and_keeps_it_on_ferry():
    listener = listening()
    listener.listen(0)
    new("left").connect((RIGHT, port(listener)))
    late = new("left")
    late.setblocking(False)
    same(late.connect_ex((RIGHT, port(listener))), errno.EINPROGRESS)
    # This channel is opened after the late one, and so is answered after it.
    same(via_to(listening()), "ferry")
    same(select.select([], [late], [], 0)[1], [])
    listener.accept()[0].close()
    same(select.select([], [late], [], PATIENCE)[1], [late])
    same(via(late), "ferry")


#
# Doors
#


@case
def ports_are_owned_as_in_tcp():
    for kind in STREAM, PACKET:
        for owner, rival in (
            (listening(protocol=0), new("right", kind)),
            (listening(kind=kind), new("right", protocol=0)),
            (listening(kind=kind), new("right", kind)),
        ):
            rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            fails(errno.EADDRINUSE, rival.bind, (RIGHT, port(owner)))
        sock = new("right", kind)
        with user(NOBODY):
            fails(errno.EACCES, sock.bind, ("", 22))
    fails(errno.EADDRINUSE, new("left", protocol=0).bind, ("", port(pair(STREAM)[0])))


@case
def a_server_is_reached_only_at_its_address():
    pair(STREAM)
    for kind in STREAM, PACKET:
        for address in "127.0.0.1", "10.0.1.2":
            private = port(listening(address, kind))
            fails(errno.ECONNREFUSED, new("left", kind).connect, (RIGHT, private))
            fails(errno.ECONNREFUSED, named(RIGHT, kind).connect, (address, private))
        same(via_to(listening("10.0.1.2", kind), "10.0.1.2", new("left", kind)), "ferry")


@case
def a_named_peer_is_reached_at_a_wildcard_listener():
    client, server = join(named(RIGHT), listening(), "0.0.0.0")
    same(via(client), "ferry")
    same(server.getpeername()[1], port(client))
    assert re.fullmatch(rb"10\.0\.[01]\.1\0", server.getsockopt(SOL_FERRY, SO_PEER, 64))
    fails(errno.EISCONN, client.setsockopt, SOL_FERRY, SO_PEER, b"other")
    for text in b"two words", b"line\n", b"nul\0inside", b"x" * 256:
        fails(errno.EINVAL, new("left").setsockopt, SOL_FERRY, SO_PEER, text)


@case
def the_two_types_do_not_mix():
    packets, streams = listening(kind=PACKET), listening()
    fails(errno.ECONNREFUSED, new("left").connect, (RIGHT, port(packets)))
    fails(errno.ECONNREFUSED, new("left", protocol=0).connect, (RIGHT, port(packets)))
    fails(errno.ECONNREFUSED, new("left", PACKET).connect, (RIGHT, port(streams)))


@case
def the_server_sees_the_address_that_the_client_has_bound():
    listener = listening()
    for source in "10.0.1.1", "10.0.0.1":
        client = new("left")
        client.bind((source, 0))
        server = join(client, listener, source[:-1] + "2")[1]
        same(via(server), "ferry")
        same(server.getpeername(), (source, port(client)))


@case
def a_port_that_ipsec_protects_at_either_end_is_not_reached_in_the_clear():
    for netns, selector, code in (
        ("left", "dport", errno.EOPNOTSUPP),
        ("right", "sport", errno.ECONNREFUSED),
    ):
        protected, other = listening(kind=PACKET), listening(kind=PACKET)
        policy = ("ip", "-n", netns, "xfrm", "policy")
        cleanup.callback(run, *policy, "flush")
        rule = f"add src 10.0.0.0/24 dst 10.0.0.0/24 proto tcp {selector} {port(protected)} dir out"
        run(*policy, *rule.split(), "tmpl", "proto", "esp")
        fails(code, new("left", PACKET).connect, (RIGHT, port(protected)))
        same(via_to(other, client=new("left", PACKET)), "ferry")


@case
def landlocks_rules_for_tcp_apply():
    client, listener = new("left"), listening()
    libc = ctypes.CDLL(None)
    create_ruleset, restrict_self, bind_and_connect = 444, 446, 3
    if (child := os.fork()) == 0:
        status = 1
        try:
            ruleset = libc.syscall(create_ruleset, struct.pack("QQ", 0, bind_and_connect), 16, 0)
            same(libc.syscall(restrict_self, ruleset, 0), 0)
            fails(errno.EACCES, client.bind, ("", 5000))
            fails(errno.EACCES, client.connect, (RIGHT, port(listener)))
            status = 0
        finally:
            os._exit(status)
    same(os.waitpid(child, 0)[1], 0)


@case
def nothing_can_take_the_socket_from_ferry():
    client = join(new("left"), listening(netns="left"), "127.0.0.1")[0]
    fails(errno.EEXIST, client.setsockopt, socket.IPPROTO_TCP, TCP_ULP, b"tls")


#
# Limits
#


def pair_of(uid, kind=STREAM):
    """A connection whose left end belongs to the user."""
    client, listener = new("left", kind), listening(kind=kind)
    with user(uid):
        return join(client, listener)


@case
def a_user_at_the_limit_of_sockets_gets_tcp_and_others_do_not():
    parameter("user_max_sockets", 2)
    clients = [pair_of(NOBODY - 1)[0] for _ in range(3)]
    same([via(client) for client in clients], ["ferry", "ferry", "tcp limit"])
    fails(errno.ENOBUFS, pair_of, NOBODY - 1, PACKET)
    same(via(pair_of(NOBODY - 2)[0]), "ferry")
    same([via(pair_of(0)[0]) for _ in range(3)], ["ferry"] * 3)
    clients[0].close()
    until(lambda: via(pair_of(NOBODY - 1)[0]) == "ferry")


def unread(sock):
    return struct.unpack("i", fcntl.ioctl(sock, 0x541B, bytes(4)))[0]


def receive(sock, count):
    data = bytearray()
    while len(data) < count:
        data += (piece := sock.recv(count - len(data)))
        assert piece, "the stream ended early"
    return data


@case
def a_user_at_the_limit_of_memory_is_held_back_and_loses_nothing():
    parameter("user_max_mib", 0)
    data = os.urandom(768 * KIB)
    limited, limited_peer = pair_of(NOBODY)
    free, free_peer = pair_of(0)
    limited_peer.sendall(data)
    until(lambda: unread(limited) > 0)
    free_peer.sendall(data)
    until(lambda: unread(free) == len(data))
    assert unread(limited) <= 128 * KIB, unread(limited)
    same(receive(limited, len(data)), data)


@case
def data_that_arrives_is_charged_to_the_cgroup_and_stops_at_its_limit():
    group = Path(sys.argv[1], "sockets")
    group.mkdir()
    cleanup.callback(group.rmdir)
    client, listener = new("left"), listening()
    # The cgroup is the one that connects. It then has no process, and only the socket's memory.
    (group / "cgroup.procs").write_text("0")
    try:
        client.connect((RIGHT, port(listener)))
    finally:
        (group.parent / "cgroup.procs").write_text("0")
    server = cleanup.enter_context(listener.accept()[0])
    current = group / "memory.current"
    idle = int(current.read_text())
    data = os.urandom(768 * KIB)
    server.sendall(data)
    until(lambda: unread(client) == len(data))
    assert int(current.read_text()) >= max(len(data), idle), current.read_text()
    same(receive(client, len(data)), data)

    (group / "memory.max").write_text(str(idle + 128 * KIB))
    server.sendall(data)
    until(lambda: "max 0" not in (group / "memory.events").read_text() or unread(client) > 0)
    free, free_peer = pair(STREAM)
    free_peer.sendall(data)
    until(lambda: unread(free) == len(data))
    assert unread(client) < len(data), unread(client)
    same(receive(client, len(data)), data)


@case
def a_reader_can_wait_for_more_than_half_a_full_buffer():
    def nearly_full():
        client, server = pair(STREAM)
        server.sendall(bytes(1536 * KIB))
        until(lambda: unread(client) > 900 * KIB)
        receive(client, 300 * KIB)
        return client

    peeker, poller = nearly_full(), nearly_full()
    until(lambda: len(peeker.recv(900 * KIB, socket.MSG_PEEK)) == 900 * KIB)
    poller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 900 * KIB)
    same(select.select([poller], [], [], PATIENCE)[0], [poller])
    assert unread(poller) >= 900 * KIB, unread(poller)


@case
def a_zero_copy_send_is_reported_as_copied():
    client, server = pair(STREAM)
    client.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    client.send(b"data", MSG_ZEROCOPY)
    same(server.recv(9), b"data")
    [(_, _, notice)] = client.recvmsg(0, 99, socket.MSG_ERRQUEUE)[1]
    same(struct.unpack_from("IBBB", notice), (0, 5, 0, 1))


#
# Packets and segments
#


@case
def packets_keep_their_boundaries():
    client, server = pair(PACKET)
    same(client.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE), PACKET)
    packets = [os.urandom(size) for size in (1, 2, 4096, 4097, 3, 70000, 256 * KIB, 5)]
    for packet in packets:
        same(client.send(packet), len(packet))
    for packet in packets:
        same(server.recv(MIB), packet)
    fails(errno.EMSGSIZE, client.send, bytes(256 * KIB + 1))
    client.send(b"too long")
    client.send(b"next")
    same(server.recv(3, socket.MSG_PEEK), b"too")
    same(server.recvmsg(3)[::2], (b"too", socket.MSG_TRUNC))
    client.close()
    same([server.recv(9), server.recv(9)], [b"next", b""])


def export(sock, size, access=3, reserved=0):
    """The segment's key, and its offset for mmap()."""
    request = struct.pack("QIIQQ", size, access, reserved, 0, 0)
    return struct.unpack("QIIQQ", fcntl.ioctl(sock, EXPORT, request))[3:]


def transfer(sock, command, key, offset, data):
    buffer = ctypes.create_string_buffer(data, len(data))
    address = ctypes.addressof(buffer)
    fcntl.ioctl(sock, command, struct.pack("QQQQ", key, offset, address, len(data)))
    return buffer.raw


def mapped(sock, size, offset):
    return cleanup.enter_context(mmap.mmap(sock.fileno(), size, offset=offset))


@case
def a_segment_is_read_written_and_signalled():
    client, server = pair(PACKET)
    export(server, 1)
    key, offset = export(server, MIB + 3)
    memory = mapped(server, MIB + 3, offset)
    same(memory[:], bytes(MIB + 3))
    data = os.urandom(MIB)
    transfer(client, WRITE, key, 3, data)
    # The signal comes before there is an eventfd, and the packet after the signal.
    fcntl.ioctl(client, SIGNAL)
    client.send(b"after")
    same(server.recv(9), b"after")
    eventfd = os.eventfd(0)
    cleanup.callback(os.close, eventfd)
    fcntl.ioctl(server, EVENTFD, struct.pack("i", eventfd))
    for _ in range(2):
        same(select.select([eventfd], [], [], PATIENCE)[0], [eventfd])
        same(os.eventfd_read(eventfd), 1)
        fcntl.ioctl(client, SIGNAL)
    same(memory[3:], data)
    memory[5000:5004] = b"mine"
    same(transfer(client, READ, key, 5000, bytes(4)), b"mine")


@case
def a_segment_is_open_only_as_far_as_it_was_exported():
    client, server = pair(PACKET)
    readable, writable = export(server, 100, 1)[0], export(server, 100, 2)[0]
    fails(errno.EACCES, transfer, client, WRITE, readable, 0, b"x")
    fails(errno.EACCES, transfer, client, READ, writable, 0, b"x")
    fails(errno.ERANGE, transfer, client, READ, readable, 100, b"x")
    fails(errno.ERANGE, transfer, client, WRITE, writable, 2**64 - 1, b"xx")
    fails(errno.ENOKEY, transfer, pair(PACKET)[0], READ, readable, 0, b"x")
    same(transfer(client, READ, readable, 99, b"x"), b"\0")
    fcntl.ioctl(server, REVOKE, struct.pack("Q", readable))
    fails(errno.ENOKEY, transfer, client, READ, readable, 0, b"x")
    fails(errno.ENOKEY, fcntl.ioctl, server, REVOKE, struct.pack("Q", readable))


@case
def bad_requests_for_segments_are_refused():
    sock = pair(PACKET)[0]
    for arguments in (0,), (1, 0), (1, 4), (1, 3, 1):
        fails(errno.EINVAL, export, sock, *arguments)
    fails(errno.EMSGSIZE, export, sock, 16 * MIB + 1)
    fails(errno.EOPNOTSUPP, export, pair(STREAM)[0], 1)
    fails(errno.ENOTCONN, export, new("left", PACKET), 1)
    fails(errno.EFAULT, fcntl.ioctl, sock, WRITE, struct.pack("QQQQ", 1, 0, 8, 1))
    fails(errno.EINVAL, fcntl.ioctl, sock, EVENTFD, struct.pack("i", sock.fileno()))
    offset = export(sock, 1)[1]
    fails(errno.EINVAL, mapped, sock, mmap.PAGESIZE + 1, offset)
    fails(errno.EINVAL, mapped, sock, 1, offset + 16 * MIB)
    fails(errno.EINVAL, mmap.mmap, sock.fileno(), 1, mmap.MAP_PRIVATE)


@case
def a_segment_counts_against_its_user_until_it_is_revoked_and_unmapped():
    parameter("user_max_mib", 1)
    sock = pair_of(NOBODY - 3, PACKET)[0]
    key, offset = export(sock, MIB)
    memory = mapped(sock, 1, offset)
    fcntl.ioctl(sock, REVOKE, struct.pack("Q", key))
    fails(errno.ENOBUFS, export, sock, 1)
    memory.close()
    export(sock, MIB)


# The rule ends every lane, so this case is the last.
@case
def admission_applies():
    streams, packets = listening(), listening(kind=PACKET)
    run("ferry", "set", "peer_timeout_ms", "1000")
    run("ferry", "admit", "set", "--subnet", "192.0.2.0/24")
    until(lambda: via_to(streams) == "tcp not-admitted")
    fails(errno.EPERM, new("left", PACKET).connect, (RIGHT, port(packets)))


for function in cases:
    if not re.search(os.environ.get("FERRY_SCENARIOS", ""), function.__name__):
        continue
    try:
        with cleanup:
            function()
        verdict = "ok"
    except Exception:
        verdict = " ".join(traceback.format_exc().split())
    print(function.__name__.replace("_", " "), verdict, sep="\t", flush=True)
