//! Encoding and decoding all the control messages of one transfer. An element is a block.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use kvferry::codec::Conversation;

use crate::fixtures::shuffled;

pub fn messages(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codec");
    let ids = shuffled(1 << 17, 1);
    for blocks in [1, 1000, 100_000] {
        let conversation = Conversation::of_transfer(&ids[..blocks]);
        let mut frames = Vec::new();
        conversation.encode(&mut frames);
        assert_eq!(Conversation::decode(&frames).unwrap(), conversation);

        group.throughput(Throughput::Elements(blocks as u64));
        group.bench_function(format!("encode/{blocks}"), |bencher| {
            bencher.iter(|| {
                frames.clear();
                conversation.encode(black_box(&mut frames));
            });
        });
        group.bench_function(format!("decode/{blocks}"), |bencher| {
            bencher.iter(|| Conversation::decode(black_box(&frames)).unwrap());
        });
    }
    group.finish();
}
