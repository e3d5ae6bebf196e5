//! What this process uses: heap, resident memory and processor time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::ClockId;

/// Off except within [`heap_growth`], so that no timing pays for a shared counter.
static COUNTING: AtomicBool = AtomicBool::new(false);
static GROWTH: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Counter = Counter;

struct Counter;

fn count(bytes: isize) {
    if COUNTING.load(Relaxed) {
        GROWTH.fetch_add(bytes, Relaxed);
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size as isize - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that all threads allocate during `work`, less those that they free.
pub fn heap_growth(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    GROWTH.store(0, Relaxed);
    COUNTING.store(true, Relaxed);
    let result = work();
    COUNTING.store(false, Relaxed);
    result.map(|()| GROWTH.load(Relaxed).max(0) as usize)
}

/// Heap and stacks. Pools and staging buffers are shared mappings, and so are left out.
pub fn resident_private_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    Ok(kib.context("the kernel does not report RssAnon")?.trim().parse::<usize>()? << 10)
}

pub fn processor_time() -> Duration {
    rustix::time::clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
