# SPDX-License-Identifier: GPL-2.0
"""getaddrinfo.py ADDRESS...: prints the path that librdmacm's rdma_getaddrinfo() gives."""

import ctypes
import socket
import sys


class AddrInfo(ctypes.Structure):
    _fields_ = [
        ("flags_family_types_and_lengths", ctypes.c_int * 6),
        ("addresses_and_names", ctypes.c_void_p * 4),
        ("route_length", ctypes.c_size_t),
        ("route", ctypes.c_void_p),
    ]


librdmacm = ctypes.CDLL("librdmacm.so.1", use_errno=True)
for address in sys.argv[1:]:
    found = ctypes.POINTER(AddrInfo)()
    if librdmacm.rdma_getaddrinfo(address.encode(), b"7471", None, ctypes.byref(found)):
        sys.exit(f"{address}: errno {ctypes.get_errno()}")
    if found.contents.route_length:
        record = ctypes.string_at(found.contents.route + 8, 64)
        dgid = socket.inet_ntop(socket.AF_INET6, record[8:24])
        print(address, "dgid", dgid, "dlid", int.from_bytes(record[40:42]))
    else:
        print(address, "has no path")
