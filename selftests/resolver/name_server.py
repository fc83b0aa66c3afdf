# SPDX-License-Identifier: GPL-2.0
"""name_server.py ADDRESS NAME=IPV4[,IPV4]...: a DNS server for the tests of ferryd.

It knows only the given names, and never answers a query for a name that starts with "slow-".
"""

import socket
import struct
import sys

records = dict(argument.split("=") for argument in sys.argv[2:])
server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
server.bind((sys.argv[1], 53))
print("ready", flush=True)
while True:
    query, client = server.recvfrom(512)
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode())
        at += 1 + query[at]
    if labels[0].startswith("slow-"):
        continue
    known = records.get(".".join(labels))
    addresses = known.split(",") if known and query[at + 1 : at + 3] == b"\0\1" else []
    reply = query[:2] + struct.pack(">5H", 0x8180 if known else 0x8183, 1, len(addresses), 0, 0)
    reply += query[12 : at + 5]
    for address in addresses:
        reply += struct.pack(">3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)
    server.sendto(reply, client)
