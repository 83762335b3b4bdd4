//! The fuzzers' scenarios, on inputs from a fixed seed.

use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn try_many(scenario: fn(&[u8])) {
    let mut runner = TestRunner::new(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(42),
        failure_persistence: None,
        ..Config::default()
    });
    let run = |input: Vec<u8>| {
        scenario(&input);
        Ok(())
    };
    runner.run(&vec(any::<u8>(), 0..2000), run).unwrap();
}

#[test]
fn damaged_commands_do_no_harm() {
    try_many(crate::commands);
}

#[test]
fn damaged_rings_do_no_harm() {
    try_many(crate::rings);
}

#[test]
fn damaged_management_datagrams_do_no_harm() {
    try_many(crate::mads);
}

#[test]
fn damaged_frames_from_an_uplink_do_no_harm() {
    try_many(crate::frames);
}
