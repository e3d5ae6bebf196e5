//! Copies between staging buffers and device memory, which are polled and never waited for.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::device::{Device, Event};
use super::enqueue::{Batch, Queue};
use super::ffi::Handle;
use super::strips::Strip;
use crate::chunk::Span;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::staging::CopyError;

/// A copy that takes this long is taken for hung, and its destination is leaked.
const HANG_LIMIT: Duration = Duration::from_secs(60);

/// Which way a staging copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

/// One port's scratch space for starting copies.
#[derive(Default)]
pub(crate) struct Copier {
    strips: Vec<(&'static Device, Vec<Strip>)>,
    batch: Batch,
}

impl Copier {
    /// Starts copying between the device spans among `spans` and their places in `packed`, where
    /// all spans lie back to back. Never waits for the GPU.
    ///
    /// # Safety
    /// The spans must lie within `regions`, and `packed` must be pinned and have room for them.
    /// Both must stay so until the copy has ended, and for good if it is leaked.
    pub(crate) unsafe fn start(
        &mut self,
        direction: Direction,
        regions: &[Memory],
        spans: &[Span],
        packed: *mut u8,
    ) -> DeviceCopy {
        self.sort_by_device(regions, spans, packed.expose_provenance());
        let give_up_at = Instant::now() + HANG_LIMIT;
        let mut copy = DeviceCopy { legs: Vec::new(), failure: None, give_up_at };
        for (device, strips) in self.strips.iter().filter(|(_, strips)| !strips.is_empty()) {
            // SAFETY: the strips are the caller's spans.
            if let Err(error) = unsafe { copy.add_leg(device, direction, strips, &mut self.batch) }
            {
                copy.failure = Some(CopyError::Stopped(error));
                break;
            }
        }
        copy
    }

    fn sort_by_device(&mut self, regions: &[Memory], spans: &[Span], mut host: usize) {
        self.strips.iter_mut().for_each(|(_, strips)| strips.clear());
        for span in spans {
            if let Some(memory) = regions[span.place.region as usize].device() {
                let strip = Strip {
                    region: span.place.region,
                    device: memory.address() + span.place.offset,
                    host,
                    len: span.len as usize,
                    rows: span.count as usize,
                    pitch: span.place.stride.into(),
                };
                match self.strips.iter_mut().find(|(known, _)| std::ptr::eq(*known, memory.device))
                {
                    Some((_, strips)) => strip.append_to(strips),
                    None => {
                        let mut strips = Vec::new();
                        strip.append_to(&mut strips);
                        self.strips.push((memory.device, strips));
                    }
                }
            }
            host += span.bytes() as usize;
        }
    }
}

/// Copies that were started together.
pub(crate) struct DeviceCopy {
    legs: Vec<Leg>,
    failure: Option<CopyError>,
    pub(super) give_up_at: Instant,
}

impl DeviceCopy {
    unsafe fn add_leg(
        &mut self,
        device: &'static Device,
        direction: Direction,
        strips: &[Strip],
        batch: &mut Batch,
    ) -> Result<()> {
        let current = device.enter()?;
        let event = Event::take(&current)?;
        // A context that is already lost fails here, while it is certain that nothing has started.
        current.is_ready(event.query(&current), "start a copy")?;
        let stream = device.next_stream(direction);
        // SAFETY: the caller vouches for the strips.
        let enqueued =
            unsafe { Queue { current: &current, stream, direction }.enqueue(strips, batch) };
        // SAFETY: the device's streams live for good.
        let recorded = unsafe { event.record(&current, stream) }.is_ok();
        self.legs.push(Leg { event, stream, recorded });
        enqueued
    }

    /// Ready once all that was enqueued has ended, or can no longer be shown to.
    pub(crate) fn poll(&mut self) -> Poll<Result<(), CopyError>> {
        // The clock is read first, so that a pause of this thread is not taken for one of the GPU.
        let overdue = Instant::now() >= self.give_up_at;
        self.legs.retain_mut(|leg| {
            let error = match leg.has_ended() {
                Ok(false) if overdue => hung(leg.event.device),
                Ok(ended) => return !ended,
                // CUDA does not promise that the copy engines have stopped when it reports a fault.
                Err(error) => error,
            };
            self.failure = Some(CopyError::Leaked(error));
            false
        });
        if self.legs.is_empty() {
            Poll::Ready(self.failure.clone().map_or(Ok(()), Err))
        } else {
            Poll::Pending
        }
    }
}

fn hung(device: &Device) -> Error {
    let message = format!(
        "a copy on GPU {} has not ended after {HANG_LIMIT:?}; look for Xid errors in the kernel log",
        device.gpu.ordinal
    );
    Error::new(ErrorKind::Device, message)
}

/// The part of a copy that runs on one device.
struct Leg {
    event: Event,
    stream: Handle,
    recorded: bool,
}

impl Leg {
    fn has_ended(&mut self) -> Result<bool> {
        let current = self.event.device.enter()?;
        // SAFETY: the device's streams live for good.
        let status = unsafe {
            // A later record, or an idle stream, is as good a proof.
            self.recorded = self.recorded || self.event.record(&current, self.stream).is_ok();
            if self.recorded {
                self.event.query(&current)
            } else {
                (current.api().cuStreamQuery)(self.stream)
            }
        };
        current.is_ready(status, "finish a copy")
    }
}
