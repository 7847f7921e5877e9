//! The seam between the engine and whatever runs graphs: "run these graphs on this memory".

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::wiring::Chain;
use crate::files::description::Binary;
use crate::{Error, Result, error};

/// The memory of one graph input or output.
#[derive(Clone, Copy)]
pub struct Region {
    pub address: *mut u8,
    pub size: usize,
    /// It comes from the back end's `SharedMemory`.
    pub shared: bool,
}

pub enum Failure {
    /// The NPU restarted and dropped the graphs. Memory is as it was.
    Restarted(Error),
    Other(Error),
}

pub trait Backend: Send {
    /// Runs the calls of one of the chains that it was loaded with, in order.
    ///
    /// # Safety
    /// `regions` has live memory of the right size for each call's inputs, then its outputs, call after call.
    /// With a dynamic plan, the sizes are those that this call uses.
    unsafe fn run(&mut self, chain: usize, regions: &[Region]) -> std::result::Result<(), Failure>;

    /// None where the NPU can't read this process's memory in place.
    fn shared_memory(&self) -> Option<Arc<dyn SharedMemory>>;

    fn facts(&self) -> Facts {
        Facts::default()
    }
}

/// What a back end can tell of itself, for the self-test.
#[derive(Clone, Default)]
pub struct Facts {
    pub runtime_version: String,
    pub qnn_version: Option<String>,
    /// The NPU's memory that QNN expects the binaries to take.
    pub counted_bytes: Option<u64>,
    /// Why no memory is shared.
    pub copies_because: Option<String>,
}

/// Called once at first, and again after a failure or a trim. It tells the callback of each binary that it has loaded.
pub type Loader = Box<dyn Fn(&[Binary], &[Chain], &dyn Fn(&Binary)) -> Result<Box<dyn Backend>> + Send>;

/// Memory that the NPU reads and writes in place.
pub trait SharedMemory: Send + Sync {
    fn allocate(&self, size: usize) -> Option<NonNull<u8>>;

    /// # Safety
    /// `address` came from `allocate`, and isn't used again.
    unsafe fn free(&self, address: NonNull<u8>);
}

/// Bytes, zero at first, that stay at one address.
pub struct Buffer {
    address: NonNull<u8>,
    size: usize,
    owner: Option<Arc<dyn SharedMemory>>,
}

// SAFETY: a buffer owns its memory, as a Vec does.
unsafe impl Send for Buffer {}
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Shared memory is scarcer than the plain kind, which gives the same results with a copy for each call.
    pub fn new(size: usize, shared: Option<&Arc<dyn SharedMemory>>) -> Result<Self> {
        if let Some((owner, address)) = shared.and_then(|owner| Some((owner, owner.allocate(size)?))) {
            // SAFETY: the allocation has `size` bytes.
            unsafe { address.write_bytes(0, size) };
            return Ok(Self { address, size, owner: Some(owner.clone()) });
        }
        // SAFETY: calloc takes any size.
        let address = NonNull::new(unsafe { libc::calloc(size.max(1), 1) }.cast())
            .ok_or_else(|| error!(Engine, "The device is out of memory. Close a session, or an app."))?;
        Ok(Self { address, size, owner: None })
    }

    pub fn whole(&self) -> Region {
        self.region(0, self.size)
    }

    pub fn region(&self, offset: usize, size: usize) -> Region {
        assert!(offset + size <= self.size);
        Region { address: self.address.as_ptr().wrapping_add(offset), size, shared: self.owner.is_some() }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is initialized, and a back end writes to it only while the engine holds no slice.
        unsafe { std::slice::from_raw_parts(self.address.as_ptr(), self.size) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.address.as_ptr(), self.size) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the address goes back to where it came from.
        unsafe {
            match &self.owner {
                Some(owner) => owner.free(self.address),
                None => libc::free(self.address.as_ptr().cast()),
            }
        }
    }
}
