//! Symmetric memory as Python sees it: lent to array libraries, and recognised again by address.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use symcoll::{Context, Window};
use symcoll_core::lock;

use crate::dlpack;
use crate::errors::{invalid, raise};

/// Python cannot hold an array still during a call, so every allocation is a window.
pub struct Allocation {
    pub context: Context,
    pub window: Window<u8>,
}

/// This process's own copies, by address. Only a thread that has the GIL takes the lock.
static OWN: Mutex<BTreeMap<usize, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

fn own() -> MutexGuard<'static, BTreeMap<usize, Weak<Allocation>>> {
    lock(&OWN)
}

impl Allocation {
    /// The allocation that holds `addresses`, and the offset at which they start.
    pub fn holding(name: &str, addresses: Range<usize>) -> PyResult<(Arc<Self>, usize)> {
        let found = own().range(..=addresses.start).next_back().and_then(|(&start, allocation)| {
            let allocation =
                allocation.upgrade().filter(|own| addresses.end <= start + own.window.len())?;
            Some((allocation, addresses.start - start))
        });
        found.ok_or_else(|| {
            invalid(format!(
                "the {name} is not this rank's symmetric memory: make it with `Team.zeros`"
            ))
        })
    }
}

/// One rank's copy of an allocation. Every view of it keeps it alive.
#[pyclass(frozen, module = "symcoll._native")]
pub struct Memory {
    allocation: Arc<Allocation>,
    address: usize,
}

impl Memory {
    pub fn new(context: Context, window: Window<u8>) -> PyResult<Self> {
        let address = window.peer_ptr(context.rank()).map_err(raise)?.expose_provenance();
        let allocation = Arc::new(Allocation { context, window });
        let mut own = own();
        own.retain(|_, allocation| allocation.strong_count() > 0);
        own.insert(address, Arc::downgrade(&allocation));
        Ok(Self { allocation, address })
    }
}

#[pymethods]
impl Memory {
    fn peer(&self, rank: usize) -> PyResult<Self> {
        let address = self.allocation.window.peer_ptr(rank).map_err(raise)?.expose_provenance();
        Ok(Self { allocation: Arc::clone(&self.allocation), address })
    }

    fn lend<'py>(
        &self,
        py: Python<'py>,
        element: (u8, u8),
        shape: Vec<i64>,
        versioned: bool,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::lend(
            py,
            (self.address, self.allocation.window.len(), [dlpack::CPU, 0]),
            element,
            &shape,
            versioned,
            Box::new(Arc::clone(&self.allocation)),
        )
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { allocation, address } = this.get();
        let (start, length) =
            (std::ptr::with_exposed_provenance_mut(*address), allocation.window.len() as isize);
        // SAFETY: the view takes a reference to `this`, which keeps those bytes mapped.
        let status =
            unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, 0, flags) };
        (status == 0).then_some(()).ok_or_else(|| PyErr::fetch(this.py()))
    }
}
