//! Turning runs into READ requests. It needs no device, and allocates nothing once it is warm.

use super::address::Keys;
use crate::chunk::Run;
use crate::direct::pieces::Cursor;

/// The most requests in one chain. Only a chain's last is signalled.
pub(crate) const MAX_CHAIN: usize = 64;

/// One READ of a contiguous source. Its entries follow those of the request before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(super) address: u64,
    pub(super) key: u32,
    pub(super) entries: u32,
}

/// Where a part of a READ lands. Laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Entry {
    address: u64,
    len: u32,
    key: u32,
}

/// One chain of requests.
#[derive(Debug, Default)]
pub(crate) struct Requests {
    pub(super) requests: Vec<Request>,
    pub(super) entries: Vec<Entry>,
}

/// The keys to the regions of both pools.
#[derive(Clone, Copy)]
pub(crate) struct Sides<'a> {
    pub(crate) source: &'a [Option<Keys>],
    pub(crate) destination: &'a [Option<Keys>],
}

impl Requests {
    pub(crate) fn len(&self) -> usize {
        self.requests.len()
    }

    /// A READ of nothing, for the sake of its completion.
    pub(super) fn marker() -> Self {
        Self { requests: vec![Request { address: 0, key: 0, entries: 0 }], entries: Vec::new() }
    }

    /// Replaces the chain with one for the checked `runs` from `cursor` on, and moves that past it.
    /// `None` if a region has no keys.
    pub(crate) fn build(
        &mut self,
        runs: &[Run],
        cursor: &mut Cursor,
        sides: Sides<'_>,
        max_requests: usize,
        max_entries: usize,
    ) -> Option<()> {
        self.requests.clear();
        self.entries.clear();
        let (mut ahead, mut source_end) = (*cursor, 0);
        while let Some(piece) = ahead.next(runs) {
            let (from, remote_key) =
                sides.source[piece.source_region].as_ref()?.locate(piece.source_offset);
            let (to, key) = sides.destination[piece.destination_region]
                .as_ref()?
                .locate(piece.destination_offset);
            let entry = Entry { address: to, len: piece.len, key };
            let has_room = self.requests.len() < max_requests;
            let open = self
                .requests
                .last_mut()
                .filter(|last| source_end == from && last.key == remote_key);
            match (open, self.entries.last_mut()) {
                (Some(_), Some(last))
                    if last.address + u64::from(last.len) == to && last.key == key =>
                {
                    last.len += piece.len;
                }
                (Some(request), _) if (request.entries as usize) < max_entries => {
                    request.entries += 1;
                    self.entries.push(entry);
                }
                _ if has_room => {
                    self.requests.push(Request { address: from, key: remote_key, entries: 1 });
                    self.entries.push(entry);
                }
                _ => break,
            }
            (*cursor, source_end) = (ahead, from + u64::from(piece.len));
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chunk::Place;
    use crate::tagged::testing::dice;

    /// Two adjacent regions with different keys.
    fn keys(base: u64) -> [Option<Keys>; 2] {
        [0, 1].map(|region| Some(Keys::whole(base + region * 4096, (base + region) as u32)))
    }

    /// For each byte that the chains move, in order: its source and key, its destination and key.
    fn replay(runs: &[Run], max_requests: usize) -> (Vec<[(u64, u32); 2]>, usize) {
        let (source, destination) = (keys(1 << 20), keys(2 << 20));
        let sides = Sides { source: &source, destination: &destination };
        let (mut chain, mut cursor) = (Requests::default(), Cursor::default());
        let (mut bytes, mut requests) = (Vec::new(), 0);
        while !cursor.is_at_end(runs) {
            chain.build(runs, &mut cursor, sides, max_requests, 3).unwrap();
            assert!((1..=max_requests).contains(&chain.len()));
            requests += chain.len();
            let mut entries = chain.entries.iter();
            for request in &chain.requests {
                assert!((1..=3).contains(&request.entries));
                let landing = entries.by_ref().take(request.entries as usize).flat_map(|entry| {
                    (0..u64::from(entry.len)).map(|at| (entry.address + at, entry.key))
                });
                bytes.extend(
                    landing.zip(request.address..).map(|(to, from)| [(from, request.key), to]),
                );
            }
            assert_eq!(entries.len(), 0);
        }
        (bytes, requests)
    }

    #[test]
    fn chains_move_exactly_the_bytes_of_their_runs() {
        for seed in 0..300 {
            let mut roll = dice(seed);
            let mut run = |_| {
                let (len, count) = (4 << roll(2), 1 + roll(4) as u32);
                let mut place = || Place {
                    region: roll(2) as u32,
                    offset: [0, 4, 8, 4032][roll(4)],
                    stride: len << roll(2),
                };
                Run { source: place(), destination: place(), len, count }
            };
            let runs: Vec<_> = (0..40).map(&mut run).collect();
            let mut expected = Vec::new();
            for run in &runs {
                for (index, byte) in (0..run.count).flat_map(|i| (0..run.len).map(move |b| (i, b)))
                {
                    let at = |base, place: Place| {
                        let offset = place.offset + u64::from(index * place.stride + byte);
                        keys(base)[place.region as usize].as_ref().unwrap().locate(offset)
                    };
                    expected.push([at(1 << 20, run.source), at(2 << 20, run.destination)]);
                }
            }
            assert!(replay(&runs, 1 + seed as usize % 5).0 == expected, "seed {seed}");
        }
    }

    #[test]
    fn a_contiguous_source_is_merged_or_scattered_but_not_across_keys() {
        let run = |source_region, from, to| Run {
            source: Place { region: source_region, offset: from, stride: 0 },
            destination: Place { region: 0, offset: to, stride: 0 },
            len: 8,
            count: 1,
        };
        let requests = |runs: Vec<Run>| replay(&runs, MAX_CHAIN).1;
        assert_eq!(requests((0..9).map(|at| run(0, at * 8, at * 8)).collect()), 1);
        assert_eq!(requests((0..9).map(|at| run(0, at * 8, at * 16)).collect()), 3);
        assert_eq!(requests((0..9).map(|at| run(0, at * 16, at * 8)).collect()), 9);
        assert_eq!(requests(vec![run(0, 4088, 0), run(1, 0, 8)]), 2);
    }
}
