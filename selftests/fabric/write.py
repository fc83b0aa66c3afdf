# SPDX-License-Identifier: GPL-2.0
"""Sends the SA a Set and a Delete through libibumad, and prints the status of each reply."""

import ctypes
import struct

ctypes.CDLL("libibumad.so.3", ctypes.RTLD_GLOBAL)
umad = ctypes.CDLL(None)
umad.umad_size.restype = ctypes.c_size_t
port = umad.umad_open_port(b"softib1", 1)
agent = umad.umad_register(port, 3, 2, 1, None)
statuses = []
for method in 0x02, 0x15:
    mad = struct.pack(">4B12xH238x", 1, 3, 2, method, 0x38)
    packet = ctypes.create_string_buffer(bytes(umad.umad_size()) + mad)
    assert umad.umad_send(port, agent, packet, len(mad), 1000, 0) == 0
    assert umad.umad_recv(port, packet, ctypes.byref(ctypes.c_int(len(mad))), 1000) == agent
    statuses.append(umad.umad_status(packet))
print(*statuses)
