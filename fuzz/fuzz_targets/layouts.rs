//! A peer's layout and offers, through the planner.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kvferry::planning::fuzz(input);
});
