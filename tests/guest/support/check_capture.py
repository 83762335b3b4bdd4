"""Checks a capture with tshark and scapy, and prints how many ICRCs of each kind agreed.

Run it with the Python that Debian's python3-scapy is installed for.
"""

import collections
import json
import subprocess
import sys
import zlib

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q, Ether
from scapy.utils import PcapNgReader

ROCE_V1 = 0x8915
ROCE_V2_PORT = 4791
# The bits of a GRH or IPv6 header, of UDP and of the BTH that may change on the way.
VARIANT_GRH = bytes.fromhex("0fffffff 000000ff") + bytes(32)
VARIANT_UDP = bytes.fromhex("00000000 0000ffff")
VARIANT_BTH = bytes.fromhex("00000000 ff")


def crc_by_the_annex(packet, variant):
    """For RoCE v1 and IPv6, where scapy computes none."""
    masked = bytes(
        a | b for a, b in zip(packet[:-4], variant.ljust(len(packet), b"\0"), strict=False)
    )
    return zlib.crc32(b"\xff" * 8 + masked).to_bytes(4, "little")


def expected_icrc(frame):
    """The packet's kind and ICRC; nothing if it is not RoCE."""
    link = frame[Dot1Q] if Dot1Q in frame else frame[Ether]
    if link.type == ROCE_V1:
        return "v1", crc_by_the_annex(bytes(link.payload), VARIANT_GRH + VARIANT_BTH)
    if UDP not in frame or frame[UDP].dport != ROCE_V2_PORT:
        return None
    if IP not in frame:
        variant = VARIANT_GRH + VARIANT_UDP + VARIANT_BTH
        return "ipv6", crc_by_the_annex(bytes(link.payload), variant)
    frame[BTH].icrc = None
    return "ipv4", bytes(frame)[-4:]


def main(path):
    suspect = "_ws.malformed || _ws.expert.severity >= error"
    tshark = ["tshark", "-n", "-r", path, "-o", "ip.check_checksum:TRUE", "-Y", suspect]
    # Its guess that a SEND holds an RPC reads past the end of any that is shorter than 16 bytes.
    tshark += ["--disable-protocol", "rpcordma"]
    # RoCE leaves the UDP checksum zero, over IPv6 too.
    tshark += ["-o", "udp.ignore_ipv6_zero_checksum:TRUE"]
    malformed = subprocess.run(tshark, check=True, capture_output=True, text=True).stdout
    assert not malformed, f"tshark finds fault with:\n{malformed}"
    agreed = collections.Counter()
    for number, frame in enumerate(PcapNgReader(path), 1):
        if expected := expected_icrc(frame):
            assert frame.original[-4:] == expected[1], f"the ICRC of packet {number} is wrong"
            agreed[expected[0]] += 1
    print(json.dumps(agreed))


if __name__ == "__main__":
    main(sys.argv[1])
