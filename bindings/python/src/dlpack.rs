//! DLPack 1.x: importing other libraries' tensors, and exporting ours. The structs have the
//! layouts, but not the names, of those in `dlpack.h`.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};
use symcoll::raw::Allocation;

use crate::errors::invalid;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const ROCM: i32 = 10;
/// DLPack has no type for an NPU, so this is `kDLExtDev`.
pub const NPU: i32 = 12;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    data: *mut c_void,
    pub device: [i32; 2],
    dimensions: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`: C functions that describe a type's tensors without a Python call.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    earlier: *const c_void,
    managed_calls: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// Another library's tensor, and the object that keeps it alive.
pub struct Imported<'py> {
    pub tensor: Tensor,
    pub is_writable: bool,
    /// On a GPU, the stream that its library is working on. Zero is the default stream.
    pub stream: usize,
    pub owner: Bound<'py, PyAny>,
}

impl<'py> Imported<'py> {
    /// Imports `object` through its type's [`ExchangeApi`], if it has one, as torch's tensors do.
    pub fn by_exchange_api(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        // Remembers the last static type with no such table, such as NumPy's. A static type cannot
        // change, and a failed look-up costs more than a small collective.
        static LAST_TYPE_WITHOUT_API: AtomicPtr<ffi::PyTypeObject> = AtomicPtr::new(null_mut());
        let class = object.get_type_ptr();
        if class == LAST_TYPE_WITHOUT_API.load(Relaxed) {
            return Ok(None);
        }
        let table =
            object.get_type().getattr_opt(intern!(object.py(), "__dlpack_c_exchange_api__"))?;
        // SAFETY: the object keeps its type alive.
        if table.is_none() && unsafe { ffi::PyType_GetFlags(class) } & ffi::Py_TPFLAGS_HEAPTYPE == 0
        {
            LAST_TYPE_WITHOUT_API.store(class, Relaxed);
        }
        let table = table.and_then(|table| pointer::<ExchangeApi>(&table, c"dlpack_exchange_api"));
        // SAFETY: the capsule's name promises this table, whose version comes first in all
        // versions.
        let table = table.filter(|table| unsafe { table.cast::<u32>().read() } == 1);
        // SAFETY: it is a table of version 1.
        let table = table.map(|table| unsafe { table.read() });
        let Some(ExchangeApi { describe: Some(describe), current_stream, .. }) = table else {
            return Ok(None);
        };
        let mut tensor = std::mem::MaybeUninit::uninit();
        // SAFETY: the object is of the table's type, and on success the tensor has been filled.
        let tensor = unsafe {
            (describe(object.as_ptr(), tensor.as_mut_ptr()) == 0).then(|| tensor.assume_init())
        };
        let tensor = tensor.ok_or_else(|| PyErr::fetch(object.py()))?;
        let ([kind, ordinal], mut stream) = (tensor.device, null_mut());
        // SAFETY: every table has this function, which fills one pointer.
        if kind != CPU && unsafe { current_stream(kind, ordinal, &mut stream) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let stream = stream.expose_provenance();
        Ok(Some(Self { tensor, is_writable: true, stream, owner: object.clone() }))
    }

    /// Imports `object` through `__dlpack__`. The capsule is kept unconsumed, so its destructor
    /// frees the tensor when this is dropped.
    pub fn by_capsule(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let keywords = PyDict::new(object.py());
        keywords.set_item("max_version", (1, 1))?;
        let owner = object
            .call_method("__dlpack__", (), Some(&keywords))
            .or_else(|_| object.call_method0("__dlpack__"))?;
        // SAFETY: each name promises its struct, which lives as long as the capsule.
        let (tensor, flags) = unsafe {
            match (pointer::<Versioned>(&owner, VERSIONED), pointer::<Legacy>(&owner, LEGACY)) {
                (Some(managed), _) if managed.as_ref().version[0] == 1 => {
                    (managed.as_ref().tensor, managed.as_ref().flags)
                }
                (_, Some(managed)) => (managed.as_ref().tensor, 0),
                _ => return Err(invalid("the array's DLPack version is not 1")),
            }
        };
        Ok(Self { tensor, is_writable: flags & (READ_ONLY | IS_COPIED) == 0, stream: 0, owner })
    }

    pub fn address(&self) -> usize {
        self.tensor.data.expose_provenance() + self.tensor.byte_offset as usize
    }

    /// The number of elements, if they are contiguous in row-major order.
    pub fn contiguous_count(&self) -> Option<usize> {
        let Tensor { dimensions, shape, strides, .. } = self.tensor;
        let (mut count, mut is_contiguous) = (1, true);
        for axis in (0..dimensions as usize).rev() {
            // SAFETY: both lists have an entry for each dimension; strides may be absent.
            let (length, stride) = unsafe {
                (*shape.add(axis), if strides.is_null() { count } else { *strides.add(axis) })
            };
            is_contiguous &= length == 1 || stride == count;
            count = count.saturating_mul(length);
        }
        (is_contiguous || count == 0).then_some(count as usize)
    }
}

fn pointer<T>(capsule: &Bound<PyAny>, name: &CStr) -> Option<NonNull<T>> {
    Some(capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(name)).ok()?.cast())
}

/// An exported tensor: the struct that its consumer sees, followed by what that points to.
#[repr(C)]
struct Export<M> {
    managed: M,
    shape_and_strides: Vec<i64>,
    owner: Arc<Allocation>,
}

/// Makes a capsule for row-major memory at `address`, which `owner` keeps valid.
pub fn export<'py>(
    py: Python<'py>,
    (address, bytes, device): (usize, usize, [i32; 2]),
    (code, bits): (u8, u8),
    shape: &[i64],
    is_versioned: bool,
    owner: Arc<Allocation>,
) -> PyResult<Bound<'py, PyCapsule>> {
    let times = |bytes: usize, &length: &i64| bytes.checked_mul(length.try_into().ok()?);
    if shape.iter().try_fold(usize::from(bits / 8), times) != Some(bytes) {
        return Err(invalid("the shape does not fit the allocation"));
    }
    let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
    let shape_and_strides = Vec::from_iter(shape.iter().copied().chain(strides));
    let tensor = Tensor {
        data: std::ptr::with_exposed_provenance_mut(address),
        device,
        dimensions: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape_and_strides.as_ptr(),
        strides: shape_and_strides[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    let context = null_mut();
    if is_versioned {
        let managed = Versioned { version: [1, 1], context, deleter: Some(free), flags: 0, tensor };
        capsule(py, VERSIONED, Export { managed, shape_and_strides, owner })
    } else {
        let managed = Legacy { tensor, context, deleter: Some(free) };
        capsule(py, LEGACY, Export { managed, shape_and_strides, owner })
    }
}

unsafe extern "C" fn free<M>(managed: *mut M) {
    // SAFETY: `managed` is the first field of a boxed `Export`, and its consumer calls this once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

fn capsule<'py, M>(
    py: Python<'py>,
    name: &'static CStr,
    export: Export<M>,
) -> PyResult<Bound<'py, PyCapsule>> {
    /// A consumer renames the capsule, and then frees the export itself.
    unsafe extern "C" fn free_unconsumed<M>(capsule: *mut ffi::PyObject) {
        for name in [VERSIONED.as_ptr(), LEGACY.as_ptr()] {
            // SAFETY: a capsule that still has its original name still owns its export.
            unsafe {
                if ffi::PyCapsule_IsValid(capsule, name) == 1 {
                    free(ffi::PyCapsule_GetPointer(capsule, name).cast::<M>());
                }
            }
        }
    }
    let (export, free) = (NonNull::from(Box::leak(Box::new(export))).cast(), free_unconsumed::<M>);
    // SAFETY: the export lives until the capsule or its consumer frees it, on any thread.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, export, name, Some(free)) }
}
