//! Chunks that are received into a staging buffer, and copied to their destination from there.

use std::collections::{HashMap, VecDeque};
use std::task::Poll;

use crate::chunk::{Chunk, ChunkId, Place, Run};
use crate::link::{Completion, LaneId, LinkEvent};
use crate::staging::{Buffer, CopyError, Copying, Purpose, Staging};

pub(crate) struct Inbound {
    staging: Staging,
    waiting: VecDeque<(LaneId, Chunk)>,
    arriving: HashMap<ChunkId, (Chunk, Buffer)>,
    unpacking: Vec<(ChunkId, Copying)>,
}

impl Inbound {
    pub(crate) fn new(staging: Staging) -> Self {
        Self { staging, waiting: VecDeque::new(), arriving: HashMap::new(), unpacking: Vec::new() }
    }

    pub(crate) fn push(&mut self, lane: LaneId, chunk: Chunk) {
        self.waiting.push_back((lane, chunk));
    }

    /// The next chunk that has got a buffer, rewritten to land there.
    pub(crate) fn next_staged(&mut self) -> Option<(LaneId, Chunk)> {
        self.waiting.front()?;
        let buffer = self.staging.take(Purpose::Receive)?;
        let (lane, chunk) = self.waiting.pop_front()?;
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
        self.arriving.insert(chunk.id, (chunk, buffer));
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
        self.waiting.retain(|(lane, chunk)| {
            let ends = matches(*lane, chunk);
            if ends {
                events.push(LinkEvent::Completed(chunk.id, Completion::Interrupted));
            }
            !ends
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
                (Some((chunk, buffer)), Completion::Done) => {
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
