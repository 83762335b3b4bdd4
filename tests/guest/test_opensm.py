"""InfiniBand under Debian's opensm, in the order in which one lab meets it."""

import pytest
from pytest_vrdma import wait_until
from test_infiniband import await_ping, lid_of, place, port_of, texts

import harness
from puppet import Type, check_both_ways, connect

# A standby gives its master up after a second, and not after 40.
OPENSM = (
    "printf 'sminfo_polling_timeout 500\\npolling_retry_number 2\\n' >/tmp/opensm.conf; "
    "exec opensm -F /tmp/opensm.conf -f /tmp/opensm.log -p {priority}"
)


@pytest.fixture(scope="module")
def lab():
    packages = harness.pair_packages()
    with harness.start_lab(link_layer="infiniband", sm="external", packages=packages) as lab:
        assert [port_of(lab, guest)["infiniband"]["state"] for guest in lab.guests] == ["INIT"] * 2
        assert "g0 port 1: is in INIT: no subnet manager runs" in texts(lab)
        yield lab


def await_role(lab, guest, role):
    ask = "sminfo -D 0"
    wait_until(lambda: role in lab.run(guest, ask, check=False).stdout, f"{guest} to be {role}")


@pytest.fixture
def master(lab):
    with lab.start("g0", OPENSM.format(priority=10)) as opensm:
        await_role(lab, "g0", "MASTER")
        await_ping(lab)
        yield opensm


def test_opensm_runs_the_subnet_and_osmtest_passes(lab, master):
    lab.client_server("rping -s -V -C 3", "rping -c -V -C 3 -a g0")
    assert lab.why() == []
    output = lab.run("g1", "cd /tmp && osmtest -f c && osmtest -f a").stdout
    assert 'TEST "All Validations" PASS' in output


def test_ibportstate_takes_any_link_down(lab, master):
    switch = lab.run("g0", "smpquery -D portinfo 0,1 | sed -n 's/^Lid:[.]*//p'").stdout.strip()
    command = f"ibportstate {switch} {port_of(lab, 'g1')['infiniband']['switch_port']}"
    lab.run("g0", f"{command} disable")
    assert port_of(lab, "g1")["infiniband"]["state"] == "DOWN"
    lab.run("g0", f"{command} enable")
    await_ping(lab)


def test_traffic_survives_the_manager_and_a_standby_takes_over(lab, master, g0, g1):
    near, far = connect(g0.qp(Type.RC, place(lab, "g0")), g1.qp(Type.RC, place(lab, "g1")))
    with lab.start("g1", OPENSM.format(priority=5)):
        await_role(lab, "g1", "STANDBY")
        master.kill()
        check_both_ways(near, far)
        await_role(lab, "g1", "MASTER")
        own = lid_of(lab, "g1")
        wait_until(lambda: port_of(lab, "g0")["infiniband"]["sm_lid"] == own, "the new manager")
        check_both_ways(near, far)
        await_ping(lab)
