//! Waiting for, and testing, this rank's symmetric memory.

use std::ffi::c_void;

use symcoll::device::{DeviceOperand, Quantifier, Query};
use symcoll::{Cmp, DType, Error, Operand, Result, Scalar};
use symcoll_core::with_type;

use crate::device::on_device;
use crate::enums::{self, symcoll_cmp_t, symcoll_quantifier_t, symcoll_type_t};
use crate::memory::{bytes_in, read, slice, slice_mut};
use crate::one_sided::number;
use crate::registry::Place;
use crate::status::{guard, required, symcoll_status};
use crate::team::{Side, symcoll_team};

/// A comparison over a set of this rank's symmetric elements. On a team of devices, every array but
/// `value` is in device memory.
#[repr(C)]
pub struct symcoll_query {
    pub elements: *const c_void,
    pub count: usize,
    /// An integer type, `SYMCOLL_F32` or `SYMCOLL_F64`.
    pub dtype: symcoll_type_t,
    pub cmp: symcoll_cmp_t,
    /// One value for all elements, unless there are `values`.
    pub value: *const c_void,
    /// NULL, or a value for each.
    pub values: *const c_void,
    /// NULL, or an entry for each. One that is not zero leaves its element out.
    pub status: *const u8,
    pub quantifier: symcoll_quantifier_t,
    /// Room for 1, 2 or `1 + count` words, as the quantifier needs.
    pub result: *mut u64,
}

/// The caller vouches for each pointer.
impl symcoll_query {
    /// Runs it in host memory, with `status` for its own. It returns the first word of the result,
    /// and writes the rest to `indices`.
    pub unsafe fn search<S: Copy + Into<i32>>(
        &self,
        status: *const S,
        waits: bool,
        indices: *mut u64,
    ) -> Result<usize> {
        let (dtype, cmp, count) = (enums::dtype(self.dtype)?, enums::cmp(self.cmp)?, self.count);
        let quantifier = enums::quantifier(self.quantifier)?;
        if count == 0 {
            return Ok((quantifier == Quantifier::All).into());
        }
        // SAFETY: the caller vouches for them all.
        unsafe {
            let place = Place::of(
                "set",
                self.elements,
                bytes_in("set", self.elements, count, dtype.size())?,
            )?;
            let status = slice("status", status, if status.is_null() { 0 } else { count })?;
            let excluded = Vec::from_iter(status.iter().map(|&entry| entry.into() != 0));
            let report = |found: &[usize]| {
                let room = slice_mut("result", indices, found.len())?;
                Ok(room.iter_mut().zip(found).map(|(cell, &index)| *cell = index as u64).count())
            };
            with_type!(dtype, T in scalars => {
                let (window, first) = place.element::<T>(place.allocation.context.rank())?;
                let set = window.range(first..first + count);
                let set = if excluded.is_empty() { set } else { set.excluding(&excluded) };
                let operand = match self.values.is_null() {
                    true => Operand::Scalar(read::<T>("value", self.value)?),
                    false => Operand::Vector(slice("values", self.values.cast(), count)?),
                };
                match (quantifier, waits) {
                    (Quantifier::All, true) => set.wait_until_all(cmp, operand).map(|()| 1),
                    (Quantifier::All, false) => set.test_all(cmp, operand).map(usize::from),
                    (Quantifier::Any, true) => report(set.wait_until_any(cmp, operand)?.as_slice()),
                    (Quantifier::Any, false) => report(set.test_any(cmp, operand)?.as_slice()),
                    (Quantifier::Some, true) => report(&set.wait_until_some(cmp, operand)?),
                    (Quantifier::Some, false) => report(&set.test_some(cmp, operand)?),
                }
            }, Err(Error::invalid(format_args!("a wait cannot compare {dtype}"))))
        }
    }

    unsafe fn run(&self, side: Side, waits: bool) -> Result<()> {
        // SAFETY: the caller vouches for them all.
        unsafe {
            let Side::Device(team, stream) = side else {
                let first = slice_mut("result", self.result, 1)?;
                return self
                    .search(self.status, waits, self.result.add(1))
                    .map(|found| first[0] = found as u64);
            };
            let (dtype, quantifier, count) =
                (enums::dtype(self.dtype)?, enums::quantifier(self.quantifier)?, self.count);
            let query = Query {
                elements: on_device("set", self.elements, dtype, count)?,
                status: (!self.status.is_null())
                    .then(|| on_device("status", self.status.cast(), DType::U8, count))
                    .transpose()?,
                cmp: enums::cmp(self.cmp)?,
                operand: match self.values.is_null() {
                    true => DeviceOperand::Scalar(number("value", self.value, dtype)?),
                    false => DeviceOperand::Vector(on_device("values", self.values, dtype, count)?),
                },
                quantifier,
                result: on_device(
                    "result",
                    self.result.cast(),
                    DType::U64,
                    quantifier.result_length(count),
                )?,
            };
            if waits { team.wait(query, &stream) } else { team.test(query, &stream) }
        }
    }
}

/// Waits until `element` compares true with `value`, and returns what it was then.
///
/// # Safety
///
/// As for [`Place::of`].
#[inline(always)]
pub unsafe fn wait_until<T: Scalar>(element: *const T, cmp: Cmp, value: T) -> Result<T> {
    // SAFETY: the caller vouches for the allocation.
    let place = unsafe { Place::of("element", element.cast(), size_of::<T>()) }?;
    let (window, index) = place.element(place.allocation.context.rank())?;
    window.wait_until(index, cmp, value)
}

/// Waits until this rank's `signal` compares true with `value`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_wait_until(
    team: Option<&symcoll_team>,
    signal: *const u64,
    cmp: symcoll_cmp_t,
    value: u64,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        match (Side::of(team, stream)?, enums::cmp(cmp)?) {
            (Side::Host(_), cmp) => wait_until(signal, cmp, value).map(drop),
            (Side::Device(team, stream), cmp) => team.wait_until(
                on_device("signal", signal.cast(), DType::U64, 1)?.at(0),
                cmp,
                value,
                None,
                &stream,
            ),
        }
    })
}

/// Waits until `query` is satisfied, unless its set is empty, and writes its result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_wait(
    team: Option<&symcoll_team>,
    query: Option<&symcoll_query>,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { required("query", query)?.run(Side::of(team, stream)?, true) })
}

/// Writes the result of `query` as things stand.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_test(
    team: Option<&symcoll_team>,
    query: Option<&symcoll_query>,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { required("query", query)?.run(Side::of(team, stream)?, false) })
}
