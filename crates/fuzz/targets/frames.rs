//! libFuzzer's entry to the scenario `frames`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vrdma_fuzz::frames(input));
