//! libFuzzer's entry to the scenario `rings`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vrdma_fuzz::rings(input));
