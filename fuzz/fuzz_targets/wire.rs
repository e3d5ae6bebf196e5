//! Frames, messages, and the frames that open a connection.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kvferry::sim::fuzz::wire(input);
});
