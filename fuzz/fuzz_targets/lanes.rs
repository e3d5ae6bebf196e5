//! Cards, the set-up of a lane, and what a lane's socket carries.
#![no_main]

use kvferry_transport::{decode_lane_requests, internals};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = internals::decode_card(input);
    let _ = internals::decode_proposal(input);
    let _ = internals::decode_answer(input);
    let _ = internals::decode_side_channel(input);
    let _ = decode_lane_requests(input);
});
