//! libFuzzer's entry to the scenario `mads`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vrdma_fuzz::mads(input));
