use fastrand::Rng;

use super::{geometry, hybrid};
use crate::error::ErrorKind;
use crate::layout::{Component, Geometry, LayerGroup, Layout};

fn encoded(layout: &Layout) -> Vec<u8> {
    let mut bytes = Vec::new();
    geometry(layout).encode(&mut bytes);
    bytes
}

fn small() -> Layout {
    let keys = |region| Component::new(region, 64).shard(2, 3, 4).offset(7);
    let group = LayerGroup::new(300, 16).layer(4, [keys(0)]).layer(6, [keys(1)]);
    Layout::new([group]).fingerprint("m").rank(3, 4)
}

#[rustfmt::skip]
const GOLDEN: [u8; 33] = [
    0, 3, 4,                // no features; rank 3 of 4
    1, b'm',                // fingerprint
    1, 26,                  // one group, in 26 bytes
    0, 0xac, 2, 16,         // its own ids; 300 blocks of 16 tokens
    1, 1, 2,                // one series: one component, two layers
    12, 0, 64,              // a form in 12 bytes: no flags; 64-byte cells
    1, 2, 2, 1, 2,          // heads 1..2 of 2; copy 1 of 2
    0x80, 8, 64, 64, 0,     // strides of 1,024, 64 and 64; a field of a later release
    4, 0, 7, 6, 1, 7,       // layers 4 and 6, at byte 7 of regions 0 and 1
];

#[test]
fn the_encoding_is_stable_and_skips_later_fields() {
    let mut ours = GOLDEN.to_vec();
    ours.remove(26);
    (ours[6], ours[14]) = (25, 11);
    assert_eq!(encoded(&small()), ours);
    assert_eq!(Geometry::decode(&GOLDEN).unwrap(), geometry(&small()));
    assert_eq!(Geometry::decode(&[&ours[..], b"later"].concat()).unwrap(), geometry(&small()));
    ours[0] = 2;
    assert_eq!(Geometry::decode(&ours).unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn the_largest_layout_fits_a_frame() {
    let layers = (0..8192).fold(LayerGroup::new(2, 1), |group, n| {
        let component = Component::new(n / 2, 1 << 20)
            .held_heads(u32::MAX - 2..u32::MAX - 1, u32::MAX)
            .offset((1 << 55) + (n % 2) * (1 << 54))
            .block_stride((1 << 50) + n)
            .strides(1 << 56, 1 << 56);
        group.layer(u32::MAX - 9000 + n as u32, [component])
    });
    let layout = Layout::new([layers]).fingerprint([0; 1024]);
    let bytes = encoded(&layout);
    assert!(bytes.len() <= 1 << 20, "{}", bytes.len());
    assert_eq!(Geometry::decode(&bytes).unwrap(), geometry(&layout));
}

#[test]
fn garbage_is_refused_or_decodes_to_something_sound() {
    let valid = encoded(&hybrid());
    for len in 0..valid.len() {
        assert_eq!(Geometry::decode(&valid[..len]).unwrap_err().kind(), ErrorKind::Protocol);
    }
    let rng = &mut Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut bytes = valid.clone();
        for _ in 0..1 << rng.u8(..7) {
            bytes[rng.usize(..valid.len())] = rng.u8(..) >> rng.u8(..8);
        }
        if let Ok(decoded) = Geometry::decode(&bytes) {
            let mut again = Vec::new();
            decoded.encode(&mut again);
            assert_eq!(Geometry::decode(&again).unwrap(), decoded);
            assert!(!decoded.layers().is_empty());
            accepted += 1;
        }
    }
    assert!(accepted > 200, "{accepted}");
}
