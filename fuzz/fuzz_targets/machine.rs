//! The state machine, with forged and damaged messages, calls and faults.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kvferry::sim::fuzz::machine(input, &mut kvferry::sim::Journal::default());
});
