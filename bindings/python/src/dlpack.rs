//! DLPack 1.x, as its header lays it out: taking other libraries' tensors, and lending ours.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::errors::invalid;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const ROCM: i32 = 10;
/// DLPack has no type for an NPU, so it goes as "some other device".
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

/// The table through which a type's tensors are described with no Python call.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    earlier: *const c_void,
    managed_calls: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// A tensor of another library's, and the object that keeps it alive.
pub struct Taken<'py> {
    pub tensor: Tensor,
    pub is_writable: bool,
    /// On a GPU, the stream that its library is working on. Zero is the default stream.
    pub stream: usize,
    pub owner: Bound<'py, PyAny>,
}

impl<'py> Taken<'py> {
    /// Takes `object` through its type's exchange table, if it has one, as torch does.
    pub fn quickly(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        // A failed look-up costs more than a small collective. A static type, such as NumPy's, never changes.
        static HAS_NONE: AtomicPtr<ffi::PyTypeObject> = AtomicPtr::new(null_mut());
        let class = object.get_type_ptr();
        if class == HAS_NONE.load(Relaxed) {
            return Ok(None);
        }
        let table =
            object.get_type().getattr_opt(intern!(object.py(), "__dlpack_c_exchange_api__"))?;
        // SAFETY: the object keeps its type alive.
        if table.is_none() && unsafe { ffi::PyType_GetFlags(class) } & ffi::Py_TPFLAGS_HEAPTYPE == 0
        {
            HAS_NONE.store(class, Relaxed);
        }
        let Some(table) =
            table.and_then(|table| pointer::<ExchangeApi>(&table, c"dlpack_exchange_api"))
        else {
            return Ok(None);
        };
        // SAFETY: the capsule's name promises this table, whose version comes first in all versions.
        let Some(describe) =
            (unsafe { (table.read().version[0] == 1).then(|| table.read().describe) }).flatten()
        else {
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
        if kind != CPU && unsafe { (table.read().current_stream)(kind, ordinal, &mut stream) } != 0
        {
            return Err(PyErr::fetch(object.py()));
        }
        Ok(Some(Self {
            tensor,
            is_writable: true,
            stream: stream.expose_provenance(),
            owner: object.clone(),
        }))
    }

    /// Takes `object` through `__dlpack__`. The capsule is left unconsumed, so it frees the tensor.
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

    /// The number of elements, if they lie side by side in row-major order.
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

/// What a lent tensor points into, after the struct that its consumer sees.
#[repr(C)]
struct Loan<M> {
    managed: M,
    shape_and_strides: Vec<i64>,
    _owner: Box<dyn Send>,
}

/// Describes row-major memory at `address`, which stays valid for as long as `owner` lives.
pub fn lend<'py>(
    py: Python<'py>,
    (address, bytes, device): (usize, usize, [i32; 2]),
    (code, bits): (u8, u8),
    shape: &[i64],
    is_versioned: bool,
    owner: Box<dyn Send>,
) -> PyResult<Bound<'py, PyCapsule>> {
    if shape.iter().try_fold(usize::from(bits / 8), |bytes, &length| {
        bytes.checked_mul(length.try_into().ok()?)
    }) != Some(bytes)
    {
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
    if is_versioned {
        let managed = Versioned {
            version: [1, 1],
            context: null_mut(),
            deleter: Some(free),
            flags: 0,
            tensor,
        };
        capsule::<_, true>(py, Loan { managed, shape_and_strides, _owner: owner })
    } else {
        let managed = Legacy { tensor, context: null_mut(), deleter: Some(free) };
        capsule::<_, false>(py, Loan { managed, shape_and_strides, _owner: owner })
    }
}

unsafe extern "C" fn free<M>(managed: *mut M) {
    // SAFETY: `managed` is the first field of a boxed loan, and its consumer calls this once.
    drop(unsafe { Box::from_raw(managed.cast::<Loan<M>>()) });
}

fn capsule<M, const IS_VERSIONED: bool>(
    py: Python<'_>,
    loan: Loan<M>,
) -> PyResult<Bound<'_, PyCapsule>> {
    /// A consumer renames the capsule, and frees the loan itself.
    unsafe extern "C" fn free_unconsumed<M, const IS_VERSIONED: bool>(capsule: *mut ffi::PyObject) {
        let name = if IS_VERSIONED { VERSIONED } else { LEGACY }.as_ptr();
        // SAFETY: a capsule that still has its name still owns its loan.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name) == 1 {
                free(ffi::PyCapsule_GetPointer(capsule, name).cast::<M>());
            }
        }
    }
    let (loan, name) = (
        NonNull::from(Box::leak(Box::new(loan))).cast(),
        if IS_VERSIONED { VERSIONED } else { LEGACY },
    );
    // SAFETY: the loan stays until the capsule or its consumer frees it, on any thread.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            loan,
            name,
            Some(free_unconsumed::<M, IS_VERSIONED>),
        )
    }
}
