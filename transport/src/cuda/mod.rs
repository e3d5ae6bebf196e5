//! CUDA device memory, copies and events, on a driver that is loaded at run time.

mod copier;
mod device;
mod driver;
mod enqueue;
mod event;
mod ffi;
#[cfg(feature = "__internals")]
pub mod internals;
mod memory;
mod pointer;
mod strips;
#[cfg(test)]
mod tests;

pub(crate) use copier::{Copier, DeviceCopy, Direction};
pub use driver::Gpu;
pub use event::CudaEvent;
pub(crate) use memory::{DeviceMemory, DmaBuf, Pinner};
