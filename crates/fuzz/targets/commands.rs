//! libFuzzer's entry to the scenario `commands`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vrdma_fuzz::commands(input));
