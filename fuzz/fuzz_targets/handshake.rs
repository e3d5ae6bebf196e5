//! Both sides of the handshake, against a stranger.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kvferry::sim::fuzz::handshake(input);
});
