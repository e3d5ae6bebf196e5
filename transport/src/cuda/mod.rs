//! CUDA device memory, copies and events.

use std::task::Poll;

use crate::chunk::Span;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::staging::CopyError;

fn unsupported() -> Error {
    Error::new(ErrorKind::Unavailable, "this build has no CUDA support")
}

/// A range of one device's memory.
pub(crate) enum DeviceMemory {}

/// A dma-buf that covers a range of device memory.
pub(crate) struct DmaBuf {
    pub(crate) fd: std::os::fd::OwnedFd,
    /// Where the range starts in it.
    pub(crate) offset: u64,
}

impl DeviceMemory {
    pub(crate) fn allocate(_device: u32, _len: usize) -> Result<Self> {
        Err(unsupported())
    }
    pub(crate) unsafe fn adopt(
        _pointer: u64,
        _len: usize,
        _owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        Err(unsupported())
    }
    pub(crate) fn address(&self) -> u64 {
        match *self {}
    }
    pub(crate) fn ordinal(&self) -> u32 {
        match *self {}
    }
    pub(crate) fn read(&self, _offset: u64, _into: &mut [u8]) -> Result<()> {
        match *self {}
    }
    pub(crate) fn write(&self, _offset: u64, _from: &[u8]) -> Result<()> {
        match *self {}
    }
    /// The device's PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub(crate) fn pci_address(&self) -> &str {
        match *self {}
    }
    /// Readies the range for a NIC, or says why GPUDirect cannot be used on it.
    pub(crate) fn prepare_for_rdma(&self) -> Result<()> {
        match *self {}
    }
    /// Exports the range, or says why it cannot be.
    pub(crate) fn export_dma_buf(&self) -> Result<DmaBuf> {
        match *self {}
    }
    /// Makes what a NIC has written visible to kernels. Free where the device needs no flush.
    pub(crate) fn flush_rdma_writes(&self) -> Result<()> {
        match *self {}
    }
}

/// Which way a staging copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

/// One port's streams and events.
#[derive(Default)]
pub(crate) struct Copier {}

impl Copier {
    /// Starts copying between the device spans among `spans` and their places in `packed`, where
    /// all spans lie back to back. Never waits for the GPU.
    pub(crate) unsafe fn start(
        &mut self,
        _: Direction,
        _: &[Memory],
        _spans: &[Span],
        _packed: *mut u8,
    ) -> DeviceCopy {
        DeviceCopy {}
    }
}

/// Copies that were started together.
pub(crate) struct DeviceCopy {}

impl DeviceCopy {
    pub(crate) fn poll(&mut self) -> Poll<Result<(), CopyError>> {
        Poll::Ready(Err(CopyError::Stopped(unsupported())))
    }
}

/// Page-locks host memory for all devices.
pub(crate) struct Pinner {}

impl Pinner {
    pub(crate) fn new(_memory: &DeviceMemory) -> Self {
        Self {}
    }
    pub(crate) unsafe fn pin(&self, _memory: &Memory) -> Result<Box<dyn Send>> {
        Err(unsupported())
    }
}

/// A point in a CUDA stream, which the host can poll for.
#[derive(Debug)]
pub struct CudaEvent {}

impl CudaEvent {
    /// Marks the end of the work queued on `stream` so far.
    ///
    /// # Errors
    /// If there is no usable driver, or it refuses.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream` or `cudaStream_t` of this device's primary context, or
    /// null for its default stream.
    pub unsafe fn record(_device: u32, _stream: *mut std::ffi::c_void) -> Result<Self> {
        Err(unsupported())
    }

    /// Whether that work has finished. Never blocks.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn is_reached(&self) -> Result<bool> {
        Err(unsupported())
    }
}
