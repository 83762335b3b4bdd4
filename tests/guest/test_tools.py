"""Every program of perftest with every option that applies, and every example of rdma-core."""

import re

import pytest

from frames import PORT, port_mac

# Each line is one run, of those of its options that the program's help lists. A run costs seconds,
# so options that don't affect each other share one.
RUNS = """
--report-cycles --report-unsorted --report_gbits --noPeak --out_json \
  --out_json_file=/tmp/perftest.json --limit_bw=0.000001 --no_ddp --no_lock --use_old_post_send \
  --disable_pcie_relaxed --wait_destroy=1 --latency_gap=1
--ib-dev=vrdma0 --ib-port=2 --port=18600 --gid-index=1 --sl=3 --tclass=32 --mtu=512 \
  --pkey_index=0 --qp-timeout=5 --flow_label=7 --force-link=Ethernet --dlid=0 --ipv6 --outs=3
--qp=3 --mr_per_qp --tx-depth=20 --rx-depth=40 --cq-mod=5 --use_hugepages \
  --payload_file_path=/tmp/payload --atomic_type=CMP_AND_SWAP
--post_list=5 --recv_post_list=5 --reversed --mmap=/tmp/buffer --mmap-offset=4096
--events --vector=1
--perform_warm_up --cq-mod=1
--rdma_cm --tos=32 --retry_count=3 --bind_source_ip=$OWN_ADDRESS
--comm_rdma_cm --inline_size=500 --size=500
--ipv6-addr --ipv6 --use-srq --output=$OUTPUT
--bidirectional --report-both --limit_msgrate=0.0000001
--dualport --report-per-port --duration=2 --margin=0 --cpu_util
--burst_size=2 --rate_limit=100000 --rate_units=p --rate_limit_type=SW
--connection=UC
--connection=UD
--connection=XRC
--connection=UD --mcg --MGID=255:14:0:0:0:0:0:0:0:0:255:255:239:1:2:3
--write_with_imm
--all
"""

OTHER_HARDWARE = """aes_block_size aes_xts congest_type credentials_path data_enc_key_app_path
    data_enc_keys_number encrypt_on_tx kek_path log_active_dci_streams log_dci_streams sig_before
    unsolicited_write use-null-mr typical_pkt_size"""
# perftest takes the first only for raw packets, with the second refuses its own version, and
# misspells the third, which --report-unsorted implies.
UNUSABLE = "hop_limit dont_xchg_versions report-histogram"
# These make no run that ends by itself.
ENDLESS = "help version run_infinitely connectionless"
IN_EVERY_RUN = "CPU-freq iters size"
ELSEWHERE = "report-counters odp"

# Help lists these for more programs than take them.
ONLY_IN = {
    "post_list|recv_post_list|qp|dualport|report-per-port": "_bw",
    "burst_size|rate_limit.*|rate_units": "(send|write|read)_bw",
    "use-srq|mcg|MGID": "send",
}

PROGRAMS = [
    f"ib_{verb}_{measure}"
    for verb in ("send", "write", "read", "atomic")
    for measure in ("bw", "lat")
]


def name_of(option):
    return option.removeprefix("--").partition("=")[0]


def applies(option, program, help_text):
    for names, programs in ONLY_IN.items():
        if re.fullmatch(names, name_of(option)) and not re.search(programs, program):
            return False
    if name_of(option) == "connection":
        return option.partition("=")[2] in re.search(r"--connection=<(\S+)>", help_text)[1]
    return name_of(option) in options_in(help_text)


def options_in(help_text):
    return set(re.findall(r"^\s+(?:-\w, )?--([\w-]+)", help_text, re.MULTILINE))


@pytest.fixture(scope="module")
def prepared(pair):
    for host, guest in enumerate(pair.guests, 1):
        pair.run(
            guest,
            f"""set -e
            echo 8 >/proc/sys/vm/nr_hugepages
            echo 0xaaaaaaaa,0xbbbbbbbb >/tmp/payload
            truncate -s 4M /tmp/buffer
            ip address add fd00:19::{host}/64 dev vrdma0p1 nodad""",
        )
    yield pair
    for guest in pair.guests:
        pair.run(guest, "echo 0 >/proc/sys/vm/nr_hugepages; ip address flush to fd00:19::/64")


def perftest(lab, program, options):
    names = {name_of(option) for option in options}
    words = [program, "--CPU-freq", *options]
    if "duration" not in names:
        words.append("--iters=5" if "all" in names else "--iters=20")
    if "atomic" not in program and not names & {"all", "size"}:
        words.append("--size=256")
    command = " ".join(words).replace("$OUTPUT", "latency" if "lat" in program else "bandwidth")
    server = "fd00:19::1" if "ipv6-addr" in names else "198.18.1.1"
    if "rdma_cm" in names:
        # Its server listens for the second connection only after it has told the client to make it.
        # So that REQ, the client's third MAD, is held back. Not the RTU after it: a server that
        # disconnects before its RTU has come waits for ever.
        lab.vrdma("fault", "add", "guest=g1,op=mad,nth=3,delay=500ms")
    try:
        lab.client_server(
            command.replace("$OWN_ADDRESS", "198.18.1.1"),
            f"{command.replace('$OWN_ADDRESS', '198.18.1.2')} {server}",
        )
    finally:
        lab.vrdma("fault", "clear")


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_perftest_with_every_option(prepared, subtests, program):
    help_text = prepared.run("g0", f"{program} --help", check=False).stdout
    known = f"{RUNS} {OTHER_HARDWARE} {UNUSABLE} {ENDLESS} {IN_EVERY_RUN} {ELSEWHERE}".split()
    assert not options_in(help_text) - {name_of(option) for option in known}
    runs = (
        tuple(option for option in line.split() if applies(option, program, help_text))
        for line in RUNS.splitlines()
    )
    for options in dict.fromkeys(runs):
        with subtests.test(options=" ".join(options)):
            perftest(prepared, program, options)


# On both sides, the source is the client.
UDP = "--source_ip=198.19.0.2 --dest_ip=198.19.0.1 --source_port=5002 --dest_port=5001"
RAW_RUNS = {
    "raw_ethernet_bw": [
        "--ethertype=0x88b5 --promiscuous --post_list=5 --tx-depth=20 --mtu=1500",
        f"{UDP} --hop_limit=5 --tos=32 --flows=2 --flows_burst=5",
        f"{UDP} --tcp --vlan_en --vlan_pcp=3",
        "--raw_ipv6 --source_ip=fd00::2 --dest_ip=fd00::1 --flow_label=7",
        "--sniffer --inline_size=256",
        "--raw_mcast --source_ip=198.19.0.2 --dest_ip=239.1.2.3",
    ],
    "raw_ethernet_lat": ["", f"{UDP} --flows=2"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "program, options", [(name, each) for name, runs in RAW_RUNS.items() for each in runs]
)
def test_perftest_with_raw_packets(pair, program, options):
    """Frames may be lost, so the server needn't end."""
    macs = [port_mac(pair, guest) for guest in pair.guests]

    def command(role, own, peer):
        return (
            f"stdbuf -oL {program} --{role} -F -i {PORT} --size=256"
            f" --iters=20 --source_mac={macs[own]} --dest_mac={macs[peer]} {options}"
        )

    with pair.counting("g0", PORT) as counted:
        pair.start("g0", command("server", 0, 1)).wait_for("#bytes")
        pair.run("g1", command("client", 1, 0))
    assert counted["rx_frame_bytes"] >= 20 * 252


@pytest.mark.slow
def test_perftest_measures_steering_rules(pair):
    mac = port_mac(pair, "g0")
    command = f"raw_ethernet_fs_rate --server -F -i {PORT} --iters=20 -B {mac} -E {mac} {UDP}"
    assert "#flows" in pair.run("g0", command).stdout


@pytest.mark.parametrize("program, size", [("ib_send_lat", 236), ("ib_write_lat", 220)])
def test_perftest_has_the_defaults_that_the_manual_shows(pair, program, size):
    command = f"{program} --CPU-freq --iters=5"
    _, client = pair.client_server(command, f"{command} g0")
    assert f"Max inline data : {size}[B]" in client.stdout and "4096[B]" in client.stdout
    assert not client.stderr


@pytest.mark.parametrize("program", ["ib_send_lat", "ib_read_lat", "ib_atomic_lat"])
def test_perftest_stays_in_step_with_its_events(pair, program):
    command = f"{program} --CPU-freq --events --iters=200"
    pair.client_server(command, f"{command} g0")


def test_perftest_reports_the_counters_of_the_port(pair):
    counters = "counters/port_xmit_data,counters/port_xmit_packets"
    command = f"ib_write_bw --CPU-freq --iters=10 --size=8192 --mtu=1024 -W {counters}"
    _, client = pair.client_server(command, f"{command} g0")
    assert re.findall(r"(port_xmit_\w+)=(\d+)", client.stdout) == [
        ("port_xmit_data", str(10 * 8192 // 4)),
        ("port_xmit_packets", str(10 * 8)),
    ]


def test_a_program_that_never_asked_for_inline_data_sends_some(pair):
    pair.client_server("rdma_xserver -c r", "rdma_xclient -c r -s g0")


PINGPONG = "--gid-idx=1 --iters=20"
TUNED = "--events --chk --sl=2 --size=999 --rx-depth=9 --ib-dev=vrdma0 --ib-port=2 --port=18600"
# The options of both sides, and then what only the client has.
EXAMPLES = [
    *((f"ibv_{kind}_pingpong {PINGPONG}", "g0") for kind in ("rc", "uc", "ud", "srq")),
    *((f"ibv_{kind}_pingpong {PINGPONG} {TUNED}", "g0") for kind in ("rc", "uc", "ud")),
    (f"ibv_rc_pingpong {PINGPONG} --ts --new_send --mtu=256", "g0"),
    (f"ibv_rc_pingpong {PINGPONG} --dm --chk", "g0"),
    (f"ibv_srq_pingpong {PINGPONG} {TUNED} --num-qp=3", "g0"),
    ("ibv_xsrq_pingpong --gid-idx=1", "g0"),
    ("ibv_xsrq_pingpong --gid-idx=1 --events --size=999", "g0"),
    ("ucmatose -c 2 -C 5 -S 999 -t 32 -a 5 -m", "-s g0"),
    ("udaddy -c 2 -C 5 -S 999 -t 32", "-s g0"),
    ("rstream -C 5 -S 999 -I 2 -T v", "-s g0"),
    ("riostream -C 5 -S 999 -I 2 -T v", "-s g0"),
]
PAIRS = [
    *((command, f"{command} {more}") for command, more in EXAMPLES),
    ("rping -s -C 3 -V", "rping -c -a 198.18.1.1 -C 3 -V"),
    ("rping -s -C 3 -V -q", "rping -c -a 198.18.1.1 -C 3 -V -q"),
    ("rdma_server", "rdma_client -s g0"),
    ("rdma_xserver -c x", "rdma_xclient -c x -s g0"),
    ("cmtime -c 5", "cmtime -c 5 -s g0"),
]


@pytest.mark.slow
@pytest.mark.parametrize("server, client", PAIRS, ids=[client for _, client in PAIRS])
def test_example(pair, server, client):
    """test_stacks.py has mckey and rcopy. udpong gives no GRH, so it works on no RoCE device."""
    pair.client_server(server, client)


@pytest.mark.slow
def test_examples_that_need_no_peer_or_never_end(pair):
    assert "vrdma0" in pair.run("g0", "ibv_devices").stdout
    assert re.search(r"board_id:\s+vrdma-virtio", pair.run("g0", "ibv_devinfo -v").stdout)

    watcher = pair.start("g0", "stdbuf -oL ibv_asyncwatch").wait_for("async event FD")
    pair.run("g0", "for verb in add del; do ip address $verb 198.19.0.1 dev vrdma0p1; done")
    watcher.wait_for("IBV_EVENT_GID_CHANGE")
