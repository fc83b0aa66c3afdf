# SPDX-License-Identifier: GPL-2.0
"""Runs the TCP cases of CPython's test_socket, unchanged, on addresses that are not loopback.

Usage: cpython_cases.py IPV4-ADDRESS IPV6-ADDRESS short|thorough

Nearly all cases connect to "localhost", which the caller has to make a name of IPV4-ADDRESS. The
last line of the output is the number of cases that passed.
"""

import re
import socket
import sys
import unittest

from test import test_socket

# The cases that sleep for a second or more, or that send megabytes. The short form keeps one
# testReadAfterTimeout, and testCount with sendfile() itself.
SLOW = re.compile(
    r"NetworkConnectionBehaviourTest\.|TCPCloserTest\.|testWithTimeoutTriggeredSend"
    r"|testInterruptedTimeout|\w+FileObjectClassTestCase\.testReadAfterTimeout"
    r"|Sendfile\w+\.test(RegularFile|Offset|WithTimeout)$|SendfileUsingSendTest\.testCount$"
)
TCP_BASES = (
    test_socket.SocketTCPTest,
    test_socket.TCPTestBase,
    test_socket.NetworkConnectionNoServer,
    test_socket.CreateServerTest,
    test_socket.CreateServerFunctionalTest,
)


def redirect_echo_clients(addresses: dict[int, str]) -> None:
    """The cases for IPv6 and dual stacks pass a literal loopback address to one helper."""
    cases = test_socket.CreateServerFunctionalTest
    echo_client = cases.echo_client

    def redirected(self: unittest.TestCase, address: tuple[str, int], family: int) -> None:
        echo_client(self, (addresses[family], address[1]), family)

    cases.echo_client = redirected


def tcp_cases(thorough: bool) -> unittest.TestSuite:
    suite = unittest.TestSuite()
    for value in vars(test_socket).values():
        if isinstance(value, type) and issubclass(value, TCP_BASES):
            for name in unittest.defaultTestLoader.getTestCaseNames(value):
                if thorough or not SLOW.search(f"{value.__name__}.{name}"):
                    suite.addTest(value(name))
    return suite


def main() -> None:
    ipv4, ipv6, form = sys.argv[1:]
    if socket.gethostbyname(test_socket.HOST) != ipv4:
        sys.exit(f"{test_socket.HOST} is not a name of {ipv4}")
    redirect_echo_clients({socket.AF_INET: ipv4, socket.AF_INET6: ipv6})
    result = unittest.TextTestRunner().run(tcp_cases(form == "thorough"))
    if not result.wasSuccessful():
        sys.exit(1)
    print(result.testsRun - len(result.skipped))


if __name__ == "__main__":
    main()
