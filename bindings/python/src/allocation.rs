//! Symmetric memory as Python sees it: exported through DLPack and the buffer protocol.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use symcoll::raw::Allocation;

use crate::dlpack;
use crate::errors::raise;

/// One rank's copy of an allocation. Every view of it keeps the allocation alive.
#[pyclass(frozen, module = "symcoll._native")]
pub struct Memory {
    allocation: Arc<Allocation>,
    #[pyo3(get)]
    address: usize,
    /// A DLPack device type and ordinal.
    device: [i32; 2],
}

impl Memory {
    pub fn new(allocation: Allocation, device: [i32; 2]) -> Self {
        Self { address: allocation.extent().0, allocation: Arc::new(allocation), device }
    }
}

#[pymethods]
impl Memory {
    fn peer(&self, rank: usize) -> PyResult<Self> {
        let address = self.allocation.peer_address(rank).map_err(raise)?;
        Ok(Self { allocation: Arc::clone(&self.allocation), address, ..*self })
    }

    fn export<'py>(
        &self,
        py: Python<'py>,
        element: (u8, u8),
        shape: Vec<i64>,
        versioned: bool,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let memory = (self.address, self.allocation.extent().1, self.device);
        dlpack::export(py, memory, element, &shape, versioned, Arc::clone(&self.allocation))
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { allocation, address, device: [dlpack::CPU, _] } = this.get() else {
            return Err(PyTypeError::new_err("NumPy cannot view an array on a device"));
        };
        let start = std::ptr::with_exposed_provenance_mut(*address);
        let length = allocation.extent().1 as isize;
        // SAFETY: the view takes a reference to `this`, which keeps those bytes mapped.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
