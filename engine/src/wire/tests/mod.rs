mod golden;
mod handshake;
mod properties;
mod tolerance;

use super::frame::{HEADER_BYTES, put_frame};

/// Decodes hexadecimal digits, which spaces may group.
fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn frame(kind: u16, body: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    put_frame(&mut out, kind, |out| out.extend(body));
    out
}

/// The frame with another body, and the length to match.
fn edited(whole: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let (kind, body) = whole[HEADER_BYTES..].split_first_chunk().unwrap();
    let mut body = body.to_vec();
    edit(&mut body);
    frame(u16::from_le_bytes(*kind), &body)
}

fn encoded(encode: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    encode(&mut out);
    out
}
