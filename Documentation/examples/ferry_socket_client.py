#!/usr/bin/python3
# SPDX-License-Identifier: GPL-2.0
"""A client of ferry_socket_server, which needs no IP address on the fabric.

It writes TEXT into the first half of the server's segment, and signals. When the server signals
back, it reads the answer from the second half. PEER is a GID or a fabric name.
"""

import argparse
import array
import fcntl
import os
import select
import socket
import struct
import sys

# From <rdma/ferry_socket.h>. The ioctl numbers are those of x86, Arm and RISC-V.
IPPROTO_FERRY = SOL_FERRY = 253
FERRY_SO_PEER = 1
FERRY_IOC_READ = 0x40201BF2
FERRY_IOC_WRITE = 0x40201BF3
FERRY_IOC_SIGNAL = 0x00001BF4
FERRY_IOC_EVENTFD = 0x40041BF5
FERRY_TRANSFER = struct.Struct("=QQQQ")  # key, offset, address, length

HALF = 2048
TIMEOUT_SECONDS = 60


def transfer(sock: socket.socket, request: int, key: int, offset: int, data: bytes) -> bytes:
    """Read or write the segment through a buffer that starts as data, and return the buffer."""
    buffer = array.array("B", data)
    address, length = buffer.buffer_info()
    fcntl.ioctl(sock, request, FERRY_TRANSFER.pack(key, offset, address, length))
    return buffer.tobytes()


def signal_and_wait(sock: socket.socket) -> None:
    signals = os.eventfd(0)
    try:
        fcntl.ioctl(sock, FERRY_IOC_EVENTFD, struct.pack("=i", signals))
        fcntl.ioctl(sock, FERRY_IOC_SIGNAL)
        # The socket becomes readable if the server goes away.
        ready, _, _ = select.select([signals, sock.fileno()], [], [], TIMEOUT_SECONDS)
        if signals not in ready:
            raise ConnectionError("the server did not answer")
    finally:
        os.close(signals)


def ask(peer: bytes, port: int, text: bytes) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_SEQPACKET, IPPROTO_FERRY) as sock:
        sock.setsockopt(SOL_FERRY, FERRY_SO_PEER, peer)
        # With FERRY_SO_PEER, connect() uses only the port of this address.
        sock.connect(("0.0.0.0", port))
        message = sock.recv(8)
        if len(message) != 8:
            raise ConnectionError("the server sent no key")
        key = int.from_bytes(message, "big")

        transfer(sock, FERRY_IOC_WRITE, key, 0, text + b"\0")
        print(f"wrote {len(text)} bytes")
        signal_and_wait(sock)
        return transfer(sock, FERRY_IOC_READ, key, HALF, bytes(HALF)).partition(b"\0")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=os.fsencode, metavar="PEER")
    parser.add_argument("port", type=int, metavar="PORT")
    parser.add_argument("text", type=os.fsencode, metavar="TEXT")
    arguments = parser.parse_args()
    if not 1 <= arguments.port <= 65535:
        parser.error("PORT is a number from 1 to 65535")
    if len(arguments.text) >= HALF:
        parser.error(f"TEXT has at most {HALF - 1} bytes")
    try:
        answer = ask(arguments.peer, arguments.port, arguments.text)
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")
    print("answer:", answer.decode(errors="backslashreplace"))


if __name__ == "__main__":
    main()
