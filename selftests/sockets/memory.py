# SPDX-License-Identifier: GPL-2.0
"""Usage: memory.py ROUNDS. Sends that many streams over Ferry, while allocations fail.

A connection may fail to come about. Once it stands, a call may only fail with ENOMEM, and can be
made again. No call may hang.
"""

import contextlib
import errno
import os
import select
import socket
import struct
import sys

IPPROTO_FERRY = SOL_FERRY = 253
SO_INFO, VIA_FERRY = 2, 1
PATIENCE = 60 * int(os.environ.get("FERRY_SLOWDOWN", "1"))
# A message from the stack, an inline one, and bulk data.
PIECES = [os.urandom(size) for size in (100, 3000, 20000) * 2]


def again(call, *arguments):
    while True:
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise


def new(netns):
    with open(f"/run/netns/{netns}") as file:
        os.setns(file, os.CLONE_NEWNET)
    sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM, IPPROTO_FERRY)
    sock.settimeout(PATIENCE)
    return sock


def connect(sockets):
    listener = sockets.enter_context(new("right"))
    listener.listen()
    client = sockets.enter_context(new("left"))
    client.connect(("10.0.0.2", listener.getsockname()[1]))
    # TCP's own shutdown() sends no FIN if it gets no memory, so the server would wait for ever.
    if struct.unpack("II", client.getsockopt(SOL_FERRY, SO_INFO, 8))[0] != VIA_FERRY:
        raise ConnectionRefusedError
    # The client has to hear of a connection that the listener has lost.
    ready = select.select([listener, client], [], [], PATIENCE)[0]
    assert ready, "the client is connected to nothing"
    if client in ready:
        raise ConnectionResetError
    server = sockets.enter_context(listener.accept()[0])
    server.settimeout(PATIENCE)
    return client, server


def transfer(client, server):
    for piece in PIECES:
        while piece:
            piece = piece[again(client.send, piece) :]
    client.shutdown(socket.SHUT_WR)
    assert b"".join(iter(lambda: again(server.recv, 1 << 16), b"")) == b"".join(PIECES)


rounds = int(sys.argv[1])
while rounds:
    with contextlib.ExitStack() as sockets:
        try:
            ends = connect(sockets)
        except TimeoutError:
            raise
        except OSError:
            continue
        transfer(*ends)
        rounds -= 1
