//! Compares the planner with a byte-by-byte reference, over random deployments.
//!
//! Each byte of simulated memory holds its own meaning. A sender writes a byte only when it hands
//! it over, so reading too early shows, as does writing twice or in the wrong place.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use kvferry_transport::{Place, Run};

use super::geometry;
use super::workers::{Array, Model, WIDE, Worker, pick};
use crate::layout::{Blocks, Geometry, Piece};
use crate::plan::hooks::check_chunk;
use crate::plan::{Coverage, assign};

/// Which byte of the request this is; 0 for a byte that was never written.
type Meaning = u64;

/// Sparse, so that strides may exceed 4 GiB.
#[derive(Default, PartialEq)]
struct Memory(BTreeMap<(usize, usize), Vec<Meaning>>);

impl Memory {
    fn at(&mut self, region: usize, offset: usize) -> &mut Meaning {
        let bytes = self.0.entry((region, offset / WIDE)).or_default();
        bytes.resize(bytes.len().max(offset % WIDE + 1), 0);
        &mut bytes[offset % WIDE]
    }

    /// Computes `tokens` of one array. A per-block cell changes with each token of its block.
    fn compute(&mut self, worker: &Worker, array: &Array, tokens: Range<u32>) {
        let size = worker.block_tokens[array.group];
        for token in tokens {
            let block = worker.ids[array.group][(token / size) as usize];
            let row = if array.kind.per_block { 0 } else { token % size };
            for head in array.heads.clone() {
                for byte in 0..array.kind.cell {
                    let (group, component) = (array.group as u8, array.component as u8);
                    let (layer, token, head) = (array.layer as u8, token as u8, head as u8);
                    *self.at(array.region, array.address(block, row, head.into()) + byte) =
                        u64::from_be_bytes([
                            1, 0, group, layer, component, token, head, byte as u8,
                        ]);
                }
            }
        }
    }

    /// Copies a run, and returns its bytes.
    fn copy(&mut self, source: &mut Memory, run: &Run) -> u64 {
        for piece in 0..run.count as usize {
            let start = |place: &Place| place.offset as usize + piece * place.stride as usize;
            for byte in 0..run.len as usize {
                let meaning = *source.at(run.source.region as usize, start(&run.source) + byte);
                assert_ne!(meaning, 0, "{run:?} reads a byte that was not handed over");
                let ours = self.at(run.destination.region as usize, start(&run.destination) + byte);
                assert_eq!(std::mem::replace(ours, meaning), 0, "{run:?} writes a byte again");
            }
        }
        u64::from(run.len) * u64::from(run.count)
    }
}

fn with_group(blocks: Blocks, worker: &Worker, group: usize, tokens: Range<u32>) -> Blocks {
    let size = worker.block_tokens[group];
    let positions = (tokens.start / size) as usize..tokens.end.div_ceil(size) as usize;
    let ids = if tokens.is_empty() { &[] } else { &worker.ids[group][positions] };
    blocks.group(group, ids, tokens)
}

/// Cuts a range at random places.
fn cut(rng: &mut Rng, range: Range<u32>) -> Vec<Range<u32>> {
    let mut cuts: Vec<_> = (0..pick(rng, &[0, 0, 1, 3])).map(|_| rng.u32(range.clone())).collect();
    cuts.extend([range.start, range.end]);
    cuts.sort();
    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// The pieces in which a sender streams each group's tokens from `starts`, in a random legal order.
fn stream(rng: &mut Rng, model: &Model, sender: &Worker, starts: &[u32]) -> Vec<Piece> {
    let geometry = geometry(&sender.layout);
    let mut queues = Vec::new();
    for (group, &start) in starts.iter().enumerate() {
        for band in cut(rng, 0..model.layers) {
            let mut queue = Vec::new();
            for tokens in cut(rng, start..model.tokens) {
                let blocks = with_group(Blocks::default(), sender, group, tokens);
                for extent in geometry.resolve(&blocks).unwrap() {
                    for layers in cut(rng, 0..model.layers) {
                        let layers = layers.start.max(band.start)..layers.end.min(band.end);
                        let piece = Piece { extent: extent.clone(), layers };
                        queue.extend(geometry.split(piece, pick(rng, &[2, 5, 99, 99])));
                    }
                }
            }
            queues.push(queue.into_iter());
        }
    }
    let mut pieces = Vec::new();
    while !queues.is_empty() {
        let index = rng.usize(..queues.len());
        match queues[index].next() {
            Some(piece) => pieces.push(piece),
            None => drop(queues.swap_remove(index)),
        }
    }
    pieces
}

fn over_the_wire(worker: &Worker) -> Arc<Geometry> {
    let (original, mut bytes) = (geometry(&worker.layout), Vec::new());
    original.encode(&mut bytes);
    let decoded = Geometry::decode(&bytes).unwrap();
    assert_eq!(decoded, *original);
    Arc::new(decoded)
}

/// The first token that a receiver wants of each group; the end for a full prefix hit.
fn wanted_starts(rng: &mut Rng, model: &Model, receiver: &Worker) -> Vec<u32> {
    let groups = model.groups.iter().enumerate();
    let starts = groups.map(|(index, group)| {
        let start = if rng.bool() { 0 } else { rng.u32(..=model.tokens) };
        let mut arrays = receiver.arrays.iter().filter(|array| array.group == index);
        if group.is_state {
            model.tokens - 1
        } else if arrays.any(|array| array.kind.per_block) {
            start - start % receiver.block_tokens[index]
        } else {
            start
        }
    });
    starts.collect()
}

fn transfer(rng: &mut Rng, model: &Model, senders: &[Worker], receiver: &Worker) {
    let destination = geometry(&receiver.layout);
    let sources: Vec<_> = senders.iter().map(over_the_wire).collect();
    let starts = wanted_starts(rng, model, receiver);
    let blocks = starts.iter().enumerate().fold(Blocks::default(), |blocks, (group, &start)| {
        with_group(blocks, receiver, group, start..model.tokens)
    });
    let wanted = destination.resolve_all(&blocks).unwrap();
    let (lens, chunk_bytes) =
        (destination.region_ends(), pick(rng, &[1, 2, 7, 24, 100, 500, 1 << 20]));

    let mut received = Memory::default();
    let intakes = assign(&destination, &sources).unwrap();
    for ((mut intake, sender), source) in intakes.into_iter().zip(senders).zip(&sources) {
        if !intake.is_needed() {
            continue;
        }
        let (mut computed, mut pushed) = (Memory::default(), Coverage::default());
        let offered = starts.iter().map(|&start| rng.u32(..=start.min(model.tokens - 1)));
        let offered: Vec<_> = offered.collect();
        let mut is_complete = intake.check_complete(&wanted).is_ok();
        for piece in stream(rng, model, sender, &offered) {
            pushed.add(source, &piece).unwrap();
            for array in &sender.arrays {
                if array.group == piece.extent.group.into() && piece.layers.contains(&array.layer) {
                    computed.compute(sender, array, piece.extent.tokens.clone());
                }
            }
            if let Some(plan) = intake.accept(&piece, &wanted, chunk_bytes).unwrap() {
                assert!(!is_complete, "the offer counted as complete while bytes were missing");
                let runs = (0..plan.chunks())
                    .rev()
                    .flat_map(|index| check_chunk(&plan, index, chunk_bytes, &lens));
                let bytes: u64 = runs.map(|run| received.copy(&mut computed, &run)).sum();
                assert_eq!(bytes, plan.bytes());
            }
            is_complete = intake.check_complete(&wanted).is_ok();
        }
        intake.check_complete(&wanted).unwrap();
    }

    let mut expected = Memory::default();
    for array in &receiver.arrays {
        expected.compute(receiver, array, starts[array.group]..model.tokens);
    }
    assert!(received == expected, "the receiver's memory differs from the reference");
}

/// Names the seed of a failing case.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed with seed {}", self.0);
        }
    }
}

#[test]
fn each_wanted_byte_crosses_once_and_no_other_is_touched() {
    let cases = std::env::var("KVFERRY_PLAN_CASES").map_or(1000, |cases| cases.parse().unwrap());
    for seed in (0..cases).map(Seed) {
        let rng = &mut Rng::with_seed(seed.0);
        let model = Model::random(rng);
        let (mut senders, receivers) = (model.deploy(rng), model.deploy(rng));
        rng.shuffle(&mut senders);
        let receiver = &receivers[rng.usize(..receivers.len())];
        transfer(rng, &model, &senders, receiver);
    }
}

#[test]
fn a_page_gathers_its_cells_by_token_and_head() {
    for seed in (0..300).map(Seed) {
        let rng = &mut Rng::with_seed(seed.0);
        let model = Model::random(rng);
        let worker = &model.deploy(rng)[0];
        let geometry = geometry(&worker.layout);
        let index = rng.usize(..worker.arrays.len());
        let array = &worker.arrays[index];
        let component = worker.arrays[..index].iter().filter(|a| a.layer == array.layer).count();
        let (block, size) = (worker.ids[array.group][0], worker.block_tokens[array.group]);
        let start = rng.u32(..size);
        let tokens = start..rng.u32(start + 1..=size);
        let page = geometry.page(array.layer, component, block, Some(tokens.clone())).unwrap();

        let (mut cache, mut buffer) = (Memory::default(), Memory::default());
        cache.compute(worker, array, tokens.clone());
        let bytes: u64 = page.runs.iter().map(|run| buffer.copy(&mut cache, run)).sum();
        let mut expected = Vec::new();
        for row in if array.kind.per_block { 0..1 } else { tokens.clone() } {
            for cell in array.heads.clone().map(|head| array.address(block, row, head)) {
                expected.extend((0..array.kind.cell).map(|n| *cache.at(array.region, cell + n)));
            }
        }
        assert_eq!(buffer.0[&(0, 0)], expected);
        assert_eq!((page.bytes, bytes as usize), (expected.len(), expected.len()));
        assert_eq!(page.tokens, if array.kind.per_block { 0..size } else { tokens });
        let blocks = with_group(Blocks::default(), worker, array.group, 0..1);
        assert_eq!(*geometry.slots_of(&geometry.resolve(&blocks).unwrap()), [page.slot]);
    }
}
