//! GPU hooks for this project's benchmarks and tests. Not part of the stable API.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::device::Device;
use super::enqueue::Queue;
use super::ffi::Handle;
use super::{Direction, Pinner};
use crate::chunk::{Chunk, Place, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::staging::{CopyError, Purpose, Staging};
use crate::{Access, Memory, Options, Pool, Transport};

const MEASURED_BYTES: usize = 64 << 20;

/// Bytes per second between a GPU and pinned host memory, one direction at a time.
#[derive(Clone, Copy, Debug)]
pub struct CopyRates {
    /// From the GPU, as a sender copies.
    pub to_host: f64,
    /// To the GPU, as a receiver copies.
    pub to_device: f64,
}

impl CopyRates {
    /// Measures plain copies of 64 MiB, for `duration` each way.
    ///
    /// # Errors
    /// If there is no usable GPU, or it fails.
    pub fn pinned(device: u32, duration: Duration) -> Result<Self> {
        let (gpu, host) = (Memory::cuda(device, MEASURED_BYTES)?, Memory::host(MEASURED_BYTES)?);
        let device = Device::get(device)?;
        // SAFETY: host memory, which is dropped after the guard.
        let _pinned = unsafe { Pinner(device).pin(&host) }?;
        let current = device.enter()?;
        Self::measure(duration, |direction, until| {
            let queue =
                Queue { current: &current, stream: device.next_stream(direction), direction };
            let mut bytes = 0;
            while bytes == 0 || Instant::now() < until {
                // SAFETY: both regions have this size, and the copy is waited for.
                unsafe { queue.plain(gpu.address(), host.address() as usize, MEASURED_BYTES) }?;
                current.synchronize(queue.stream)?;
                bytes += MEASURED_BYTES as u64;
            }
            Ok(bytes)
        })
    }

    /// Measures one port's staging, with no network, on scattered blocks of `block_bytes`.
    ///
    /// # Errors
    /// If `block_bytes` is 0, there is no usable GPU, or it fails.
    pub fn staged(device: u32, block_bytes: usize, duration: Duration) -> Result<Self> {
        if block_bytes == 0 {
            return Err(Error::invalid("a block has at least one byte"));
        }
        let transport = Transport::new(Options::default())?;
        let pool = transport.register(vec![Memory::cuda(device, MEASURED_BYTES)?], 1)?;
        let staging = Staging::new(&transport)?;
        let chunks = scattered_chunks(block_bytes.min(Chunk::MAX_BYTES));
        Self::measure(duration, |direction, until| {
            stage(&staging, &pool, &chunks, direction, until)
        })
    }

    /// `run` copies until the given time, at least once, and returns the bytes.
    fn measure(
        duration: Duration,
        run: impl Fn(Direction, Instant) -> Result<u64>,
    ) -> Result<Self> {
        let rate = |direction| {
            run(direction, Instant::now() + duration / 10)?;
            let start = Instant::now();
            Ok::<_, Error>(run(direction, start + duration)? as f64 / start.elapsed().as_secs_f64())
        };
        Ok(Self { to_host: rate(Direction::ToHost)?, to_device: rate(Direction::ToDevice)? })
    }
}

fn scattered_chunks(block_bytes: usize) -> Vec<Vec<Span>> {
    let mut blocks: Vec<u64> = (0..(MEASURED_BYTES / block_bytes).min(1 << 18) as u64).collect();
    // Squaring breaks up the even steps that a multiplicative shuffle alone would leave.
    blocks.sort_by_key(|block| (block * block).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let span = |block: &u64| Span {
        place: Place { region: 0, offset: block * block_bytes as u64, stride: 0 },
        len: block_bytes as u32,
        count: 1,
    };
    let per_chunk = (Chunk::MAX_BYTES / block_bytes).min(Chunk::MAX_RUNS);
    blocks.chunks(per_chunk).map(|blocks| blocks.iter().map(span).collect()).collect()
}

/// Keeps every buffer of one direction busy.
fn stage(
    staging: &Staging,
    pool: &Pool,
    chunks: &[Vec<Span>],
    direction: Direction,
    until: Instant,
) -> Result<u64> {
    let lease = pool.lease(Arc::new([0]), Access::Exclusive, |_| {})?;
    let purpose = if direction == Direction::ToHost { Purpose::Serve } else { Purpose::Receive };
    let (mut chunks, mut running, mut bytes) = (chunks.iter().cycle(), VecDeque::new(), 0);
    loop {
        while (bytes == 0 || Instant::now() < until)
            && let Some((buffer, spans)) =
                staging.take(purpose).and_then(|b| Some((b, chunks.next()?)))
        {
            // SAFETY: the spans lie within the pool's one region, and fill at most one chunk.
            running.push_back(unsafe {
                match direction {
                    Direction::ToHost => staging.gather(pool, spans, &buffer),
                    Direction::ToDevice => staging.scatter(&buffer, lease.clone(), spans),
                }
            });
            bytes += spans.iter().map(Span::bytes).sum::<u64>();
        }
        match running.front_mut().map(|oldest| oldest.poll()) {
            None if bytes == 0 => {
                return Err(Error::new(ErrorKind::Exhausted, "no staging buffer"));
            }
            None => return Ok(bytes),
            Some(Poll::Pending) => std::thread::yield_now(),
            Some(Poll::Ready(Ok(()))) => drop(running.pop_front()),
            Some(Poll::Ready(Err(CopyError::Stopped(error) | CopyError::Leaked(error)))) => {
                return Err(error);
            }
        }
    }
}

/// A stream that stands in for an inference engine's, and whose work can be held back.
///
/// On a real GPU, freeing device memory waits for every stream, so release this one first.
pub struct TestStream {
    device: &'static Device,
    stream: Handle,
    holds: AtomicU32,
    /// In pinned memory, where the GPU watches it.
    released: &'static AtomicU32,
}

impl TestStream {
    /// Creates a non-blocking stream in the device's primary context.
    ///
    /// # Errors
    /// If there is no usable GPU.
    pub fn new(device: u32) -> Result<Self> {
        let device = Device::get(device)?;
        let current = device.enter()?;
        let counter: *mut u32 = std::ptr::with_exposed_provenance_mut(current.allocate_pinned(4)?);
        // SAFETY: the memory is aligned, ours alone and never freed.
        let released = unsafe {
            counter.write(0);
            AtomicU32::from_ptr(counter)
        };
        Ok(Self { device, stream: current.create_stream()?, holds: AtomicU32::new(0), released })
    }

    /// The `CUstream`, valid while `self` lives.
    pub fn raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.stream.0)
    }

    /// Holds back whatever is queued from now on, until [`release`](Self::release).
    ///
    /// # Errors
    /// If the GPU has failed.
    pub fn hold(&self) -> Result<()> {
        const AT_LEAST: u32 = 0;
        let current = self.device.enter()?;
        let hold = self.holds.fetch_add(1, Ordering::SeqCst) + 1;
        let counter = self.released.as_ptr().expose_provenance() as u64;
        let wait = current.api().cuStreamWaitValue32_v2;
        // SAFETY: the counter is mapped for the GPU, at the same address, for good.
        current.check(unsafe { wait(self.stream, counter, hold, AT_LEAST) }, "hold a stream")
    }

    /// Lifts every hold so far.
    pub fn release(&self) {
        self.released.fetch_max(self.holds.load(Ordering::SeqCst), Ordering::SeqCst);
    }

    /// Queues a fill of `len` bytes at the device pointer `address`, as a kernel would write them.
    ///
    /// # Errors
    /// If the range is not device memory, or the GPU has failed.
    ///
    /// # Safety
    /// The range must stay allocated until the fill has run.
    pub unsafe fn fill(&self, address: u64, len: usize, byte: u8) -> Result<()> {
        let current = self.device.enter()?;
        // SAFETY: the caller vouches for the range.
        let status = unsafe { (current.api().cuMemsetD8Async)(address, byte, len, self.stream) };
        current.check(status, "fill memory")
    }

    /// Blocks until all queued work has run.
    ///
    /// # Errors
    /// If the GPU has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.device.enter()?.synchronize(self.stream)
    }
}

impl Drop for TestStream {
    fn drop(&mut self) {
        self.release();
        if let Ok(current) = self.device.enter() {
            let _ = current.synchronize(self.stream);
            // SAFETY: the stream is ours, and is not used again.
            let _ = unsafe { (current.api().cuStreamDestroy_v2)(self.stream) };
        }
    }
}

impl std::fmt::Debug for TestStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TestStream").field("device", &self.device.gpu.ordinal).finish()
    }
}
