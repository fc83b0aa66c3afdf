#!/usr/bin/python3
# SPDX-License-Identifier: GPL-2.0
"""A server on Ferry's sockets, which shares memory with each client in turn.

It exports a segment and sends the key. When the client signals, the first half of the segment
holds a string. The server puts that string in capitals into the second half, and signals back.
"""

import argparse
import fcntl
import mmap
import os
import select
import socket
import struct
import sys

# From <rdma/ferry_socket.h>. The ioctl numbers are those of x86, Arm and RISC-V.
IPPROTO_FERRY = 253
FERRY_SEGMENT_READ = 0x1
FERRY_SEGMENT_WRITE = 0x2
FERRY_IOC_EXPORT = 0xC0201BF0
FERRY_IOC_SIGNAL = 0x00001BF4
FERRY_IOC_EVENTFD = 0x40041BF5
FERRY_SEGMENT = struct.Struct("=QIIQQ")  # size, access, reserved, key, map_offset

HALF = 2048
TIMEOUT_SECONDS = 60


def wait_for_signal(sock: socket.socket, signals: int) -> bool:
    """Return False if the client leaves, or stays silent while others may be waiting."""
    ready, _, _ = select.select([signals, sock.fileno()], [], [], TIMEOUT_SECONDS)
    return signals in ready and os.eventfd_read(signals) > 0


def serve(sock: socket.socket, signals: int) -> None:
    # The eventfd comes first, because the client may signal as soon as it has the key.
    fcntl.ioctl(sock, FERRY_IOC_EVENTFD, struct.pack("=i", signals))
    request = FERRY_SEGMENT.pack(2 * HALF, FERRY_SEGMENT_READ | FERRY_SEGMENT_WRITE, 0, 0, 0)
    size, _, _, key, offset = FERRY_SEGMENT.unpack(fcntl.ioctl(sock, FERRY_IOC_EXPORT, request))

    with mmap.mmap(sock.fileno(), size, mmap.MAP_SHARED, offset=offset) as memory:
        sock.send(key.to_bytes(8, "big"))
        # The loop also keeps the segment until the client has read the answer and left.
        while wait_for_signal(sock, signals):
            # The slice is a copy, which the client can no longer change.
            text = memory[: HALF - 1].partition(b"\0")[0]
            memory[HALF:] = text.upper().ljust(HALF, b"\0")
            print(f"answered {len(text)} bytes", flush=True)
            fcntl.ioctl(sock, FERRY_IOC_SIGNAL)


def listen(port: int) -> None:
    listener = socket.socket(socket.AF_INET, socket.SOCK_SEQPACKET, IPPROTO_FERRY)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # A client that connects by GID or name reaches only the wildcard address.
    listener.bind(("0.0.0.0", port))
    listener.listen()
    print("listening", flush=True)

    while True:
        sock, _ = listener.accept()
        signals = os.eventfd(0)
        try:
            serve(sock, signals)
        except OSError as error:
            print(f"cannot serve a client: {error}", file=sys.stderr)
        finally:
            os.close(signals)
            sock.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int, metavar="PORT")
    port = parser.parse_args().port
    if not 1 <= port <= 65535:
        parser.error("PORT is a number from 1 to 65535")
    try:
        listen(port)
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
