# SPDX-License-Identifier: GPL-2.0
"""shrink_queue.py PID: shrinks the receive buffer of that ferryd's netlink socket.

A few messages from the kernel then overrun the buffer, which lifecycle.sh needs.
"""

import ctypes
import os
import socket
import sys
from pathlib import Path

PIDFD_GETFD = 438
QUESTION_QUEUE_BYTES = 8 << 20

process, shrunk = os.pidfd_open(int(sys.argv[1])), False
for link in Path("/proc", sys.argv[1], "fd").iterdir():
    if os.readlink(link).startswith("socket:"):
        descriptor = ctypes.CDLL(None).syscall(PIDFD_GETFD, process, int(link.name), 0)
        with socket.socket(fileno=descriptor) as shared:
            if shared.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= QUESTION_QUEUE_BYTES:
                shared.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
                shrunk = True
sys.exit(not shrunk)
