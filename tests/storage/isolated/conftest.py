"""These tests open sockets, so test_processes.py runs them in a network of their own.

By hand: `unshare -rn pytest tests/storage/isolated/hosts.py`.
"""

import fcntl
import socket
import struct
from pathlib import Path

import pytest

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@pytest.fixture(scope="session", autouse=True)
def loopback():
    if len(Path("/proc/self/net/route").read_text().splitlines()) > 1:
        pytest.fail("This process can reach a network. Run it under `unshare -rn`.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
