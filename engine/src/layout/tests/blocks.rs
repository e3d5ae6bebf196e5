use std::sync::Arc;

use super::{assert_invalid, geometry, hybrid};
use crate::layout::{Blocks, Extent, KvShape, Layout, Piece};

fn paged() -> Layout {
    Layout::nhd(&KvShape::new(10, 4).layers(0..2).heads(1, 8))
}

#[test]
fn a_plain_list_is_whole_blocks_and_is_not_copied() {
    let geometry = geometry(&paged());
    let blocks = Blocks::from([7, 3]);
    let extents = geometry.resolve_all(&blocks).unwrap();
    assert_eq!(extents, [Extent { group: 0, tokens: 0..8, ids: [7, 3].into() }]);
    assert!(Arc::ptr_eq(&geometry.slots_of(&extents), &blocks.parts[0].ids));
}

#[test]
fn no_ids_need_nothing_in_any_layout() {
    for blocks in [Blocks::default(), Blocks::from([]), Blocks::new([], 9..9)] {
        assert_eq!(geometry(&hybrid()).resolve_all(&blocks).unwrap(), []);
    }
}

#[test]
fn ids_must_fit_the_tokens_and_the_layout() {
    let geometry = geometry(&paged());
    let resolve = |blocks| geometry.resolve(&blocks);
    assert_invalid(resolve([10].into()), "block 10 is out of range");
    assert_invalid(resolve(Blocks::new([1], 3..5)), "lie in 2 blocks of 4 tokens, but 1");
    assert_invalid(resolve(Blocks::new([], 0..4)), "but 0 ids");
    assert_invalid(resolve(Blocks::new([1], 4..4)), "lie in 0 blocks");
    assert_invalid(resolve(Blocks::new([], std::ops::Range { start: 5, end: 4 })), "end before");
    assert_invalid(resolve(Blocks::default().group(1 << 16, [1], 0..1)), "group 65536");
    assert_invalid(resolve(vec![0; (1 << 20) + 1].into()), "at most 1048576");
}

#[test]
fn a_receiver_states_every_group() {
    let geometry = geometry(&hybrid());
    assert_invalid(geometry.resolve(&[1].into()), "ambiguous");
    let two = Blocks::default().group(2, [5, 0], 5..8).group(0, [4, 9], 0..8);
    assert_eq!(geometry.resolve(&two).unwrap().len(), 2);
    assert_invalid(geometry.resolve_all(&two), "leave out group 1");
    let all = two.group(1, [2], 7..8);
    let extents = geometry.resolve_all(&all).unwrap();
    assert_eq!(*geometry.slots_of(&extents), [4, 9, 2, 15, 10]);
    assert_eq!((geometry.slots(), geometry.layers()), (16, 2..6));
    assert_invalid(geometry.resolve_all(&all.group(0, [4, 9], 1..8)), "per-block components");
}

#[test]
fn split_pieces_join_again() {
    let geometry = geometry(&paged());
    let blocks = Blocks::new([9, 8, 7, 6, 5], 6..21);
    let extent = geometry.resolve(&blocks).unwrap().remove(0);
    let pieces = geometry.split(Piece { extent, layers: 0..2 }, 2);
    let extents: Vec<_> = pieces.into_iter().map(|piece| piece.extent).collect();
    assert_eq!(
        extents.iter().map(|e| e.tokens.clone()).collect::<Vec<_>>(),
        [6..12, 12..20, 20..21]
    );
    assert_eq!(*geometry.slots_of(&extents), *blocks.ids(0));
}

#[test]
fn a_page_outside_the_cache_is_refused() {
    let geometry = geometry(&hybrid());
    assert_invalid(geometry.page(4, 0, 0, None), "lacks layer 4");
    assert_invalid(geometry.page(2, 3, 0, None), "layer 2 has 3");
    assert_invalid(geometry.page(5, 0, 6, None), "block 6 is out of range");
    assert_invalid(geometry.page(5, 0, 0, Some(1..3)), "a block of 2 tokens");
    assert_eq!(geometry.page(5, 0, 0, Some(1..1)).unwrap().runs, []);
}
