//! Chunks that are received into a staging buffer, and copied to their destination from there.

use std::collections::{HashMap, VecDeque};
use std::task::Poll;

use crate::chunk::{Chunk, ChunkId, Place, Run};
use crate::link::{Completion, LaneId, LinkEvent};
use crate::staging::{Buffer, CopyError, Copying, Purpose, Staging};

pub(crate) struct Inbound {
    staging: Staging,
    /// How many buffers there are for receiving.
    buffers: usize,
    /// Lanes take turns. None is listed without a chunk.
    waiting: VecDeque<(LaneId, VecDeque<Chunk>)>,
    arriving: HashMap<ChunkId, (Chunk, Buffer, LaneId)>,
    unpacking: Vec<(ChunkId, Copying)>,
}

impl Inbound {
    pub(crate) fn new(staging: Staging, staging_bytes: usize) -> Self {
        Self {
            staging,
            buffers: staging_bytes / 2 / Chunk::MAX_BYTES,
            waiting: VecDeque::new(),
            arriving: HashMap::new(),
            unpacking: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, lane: LaneId, chunk: Chunk) {
        match self.waiting.iter_mut().find(|(waiting, _)| *waiting == lane) {
            Some((_, chunks)) => chunks.push_back(chunk),
            None => self.waiting.push_back((lane, [chunk].into())),
        }
    }

    /// A lane gets a buffer only while it holds fewer than are left. So one whose peer is frozen
    /// keeps half of those that it found, and not all.
    fn may_take_buffer(&self, lane: LaneId) -> bool {
        let left = self.buffers.saturating_sub(self.arriving.len());
        left > 0 && self.arriving.values().filter(|(.., holder)| *holder == lane).count() < left
    }

    /// The next chunk that has got a buffer, rewritten to land there.
    pub(crate) fn next_staged(&mut self) -> Option<(LaneId, Chunk)> {
        let index = self.waiting.iter().position(|(lane, _)| self.may_take_buffer(*lane))?;
        let buffer = self.staging.take(Purpose::Receive)?;
        let (lane, mut chunks) = self.waiting.remove(index)?;
        let chunk = chunks.pop_front()?;
        if !chunks.is_empty() {
            self.waiting.push_back((lane, chunks));
        }
        let mut offset = buffer.place.offset;
        let pack = |run: &Run| {
            let destination = Place { offset, stride: run.len, ..buffer.place };
            offset += run.destination_span().bytes();
            Run { destination, ..*run }
        };
        let staged = Chunk {
            destination: buffer.lease.clone(),
            runs: chunk.runs.iter().map(pack).collect(),
            ..chunk
        };
        self.arriving.insert(chunk.id, (chunk, buffer, lane));
        Some((lane, staged))
    }

    /// A chunk that still waits for a buffer ends at once, so clean-up never needs one.
    pub(crate) fn cancel(&mut self, id: ChunkId, events: &mut Vec<LinkEvent>) {
        self.interrupt_waiting(|_, chunk| chunk.id == id, events);
    }

    fn interrupt_waiting(
        &mut self,
        matches: impl Fn(LaneId, &Chunk) -> bool,
        events: &mut Vec<LinkEvent>,
    ) {
        self.waiting.retain_mut(|(lane, chunks)| {
            chunks.retain(|chunk| {
                let ends = matches(*lane, chunk);
                if ends {
                    events.push(LinkEvent::Completed(chunk.id, Completion::Interrupted));
                }
                !ends
            });
            !chunks.is_empty()
        });
    }

    /// Passes a backend's event on, unless it only ends the first leg of a staged chunk.
    pub(crate) fn filter(&mut self, event: LinkEvent, events: &mut Vec<LinkEvent>) {
        match event {
            LinkEvent::Closed(closed, _) => {
                events.push(event);
                self.interrupt_waiting(|lane, _| lane == closed, events);
            }
            LinkEvent::Completed(id, completion) => match (self.arriving.remove(&id), completion) {
                (Some((chunk, buffer, _)), Completion::Done) => {
                    let spans: Vec<_> = chunk.runs.iter().map(Run::destination_span).collect();
                    // SAFETY: `Chunk::new` checked the destination spans.
                    let copying =
                        unsafe { self.staging.scatter(&buffer, chunk.destination, &spans) };
                    self.unpacking.push((id, copying));
                }
                // Only the buffer is lost; the real destination was never touched.
                (Some(_), Completion::Leaked(error)) => {
                    events.push(LinkEvent::Completed(id, Completion::Failed(error)))
                }
                (_, completion) => events.push(LinkEvent::Completed(id, completion)),
            },
        }
    }

    pub(crate) fn turn(&mut self, events: &mut Vec<LinkEvent>) {
        self.unpacking.retain_mut(|(id, copying)| {
            let completion = match copying.poll() {
                Poll::Pending => return true,
                Poll::Ready(Ok(())) => Completion::Done,
                Poll::Ready(Err(CopyError::Stopped(error))) => Completion::Failed(error),
                Poll::Ready(Err(CopyError::Leaked(error))) => Completion::Leaked(error),
            };
            events.push(LinkEvent::Completed(*id, completion));
            false
        });
    }
}
