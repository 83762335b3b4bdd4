"""Verified I/O for the storage tests."""

import json

SIZE = 16 << 20


def fio(path, *options):
    """Writes blocks of many sizes in random order, then reads and verifies them."""
    return (
        f"fio --name=verify --filename={path} --size={SIZE} --rw=randwrite --bsrange=4k-512k"
        " --ioengine=libaio --direct=1 --iodepth=8 --verify=crc32c --verify_fatal=1"
        f" --verify_state_save=0 --output-format=json {' '.join(options)}"
    )


def assert_verified(result, size):
    job = json.loads(result.stdout)["jobs"][0]
    assert job["error"] == 0
    assert job["write"]["io_bytes"] == job["read"]["io_bytes"] == size
