//! Transfers, signals, waits and atomics on any view of symmetric memory.
//!
//! With no `team`, ranks are those of the team that allocated the memory.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use symcoll::{Atomic, Cmp, Context, Element, Operand, Scalar, Signal, Window};

use crate::allocation::Allocation;
use crate::errors::{invalid, raise, waiting};
use crate::team::Team;
use crate::view::{Class, View};
use crate::with_type;

/// Copies this long let other Python threads run.
const LONG: usize = 64 << 10;

/// Elements of a view of symmetric memory.
struct Located {
    view: View,
    allocation: Arc<Allocation>,
    /// Bytes from the start of the allocation.
    offset: usize,
}

impl Located {
    fn new(name: &str, view: View, first: usize, count: usize) -> PyResult<Self> {
        let (allocation, offset) =
            Allocation::holding(name, view.part(name, first, count)?.addresses())?;
        Ok(Self { view, allocation, offset })
    }

    /// One number.
    fn element(name: &str, array: &Bound<PyAny>, index: usize) -> PyResult<Self> {
        Self::new(name, View::new(array)?, index, 1)?.of_numbers()
    }

    fn of_numbers(self) -> PyResult<Self> {
        if self.view.kind.class == Class::Number {
            Ok(self)
        } else {
            Err(self.unsuitable("numbers"))
        }
    }

    fn context<'a>(&'a self, team: Option<&'a Team>) -> &'a Context {
        team.map_or(&self.allocation.context, |team| &team.context)
    }

    fn typed<T: Element>(&self) -> (Window<T>, usize) {
        (self.allocation.window.cast(), self.offset / size_of::<T>())
    }

    fn unsuitable(&self, wanted: &str) -> PyErr {
        PyTypeError::new_err(format!("this needs {wanted}, not {}", self.view.kind))
    }
}

/// Puts to `rank`'s copy of `remote`, or gets from it. Each array comes with an offset.
#[pyfunction]
pub fn transfer(
    py: Python,
    team: Option<&Team>,
    is_put: bool,
    remote: (Bound<PyAny>, usize),
    local: (Bound<PyAny>, usize),
    count: Option<usize>,
    rank: usize,
) -> PyResult<()> {
    let (remote_name, local_name) =
        if is_put { ("target", "source") } else { ("source", "target") };
    let own = if is_put { View::new(&local.0) } else { View::new(&local.0)?.writable() }?;
    let count = count.unwrap_or(own.count());
    let mut bytes = own.part(local_name, local.1, count)?;
    let theirs = View::new(&remote.0)?;
    theirs.check_same_kind(&own)?;
    if theirs.part(remote_name, remote.1, count)?.addresses().is_empty() {
        return Ok(());
    }
    let at = Located::new(remote_name, theirs, remote.1, count)?;
    let (context, window, offset) = (at.context(team), &at.allocation.window, at.offset);
    let (addresses, start) =
        (bytes.addresses(), window.peer_ptr(rank).map_err(raise)?.addr() + offset);
    let overlaps = start < addresses.end && addresses.start < start + addresses.len();
    let mut copy = move || match (is_put, overlaps) {
        (true, false) => context.put(window, offset, bytes.as_ref(), rank),
        (false, false) => context.get(bytes.as_mut(), window, offset, rank),
        (true, true) => context.put(window, offset, &Vec::from(bytes.as_ref()), rank),
        (false, true) => {
            let got =
                context.start_get(vec![0; bytes.addresses().len()], window, offset, rank).wait();
            got.map(|got| bytes.as_mut().copy_from_slice(&got))
        }
    };
    if addresses.len() < LONG { copy().map_err(raise) } else { waiting(py, copy) }
}

/// Sets or adds to a signal. With no `rank`, it only checks its arguments.
#[pyfunction]
pub fn signal(
    team: Option<&Team>,
    signals: &Bound<PyAny>,
    index: usize,
    value: &Bound<PyAny>,
    adds: bool,
    rank: Option<usize>,
) -> PyResult<()> {
    let at = Located::element("signal", signals, index)?;
    with_type!(at.view.kind.dtype, T in signals => {
        let ((window, index), value) = (at.typed::<T>(), value.extract()?);
        let signal = if adds { Signal::Add(value) } else { Signal::Set(value) };
        rank.map_or(Ok(()), |rank| at.context(team).signal_op(window.at(index), signal, rank).map_err(raise))
    }, Err(at.unsuitable("32- or 64-bit integers")))
}

pub fn comparison(symbol: &str) -> PyResult<Cmp> {
    let all = [
        ("==", Cmp::Eq),
        ("!=", Cmp::Ne),
        (">", Cmp::Gt),
        (">=", Cmp::Ge),
        ("<", Cmp::Lt),
        ("<=", Cmp::Le),
    ];
    let found = all.into_iter().find(|known| known.0 == symbol.trim());
    found
        .map(|found| found.1)
        .ok_or_else(|| invalid(format!("cmp must be ==, !=, >, >=, < or <=, not {symbol:?}")))
}

#[pyfunction]
pub fn wait_until(
    py: Python,
    array: &Bound<PyAny>,
    index: usize,
    cmp: &str,
    value: &Bound<PyAny>,
) -> PyResult<Py<PyAny>> {
    let (at, cmp) = (Located::element("signal", array, index)?, comparison(cmp)?);
    with_type!(at.view.kind.dtype, T in scalars => {
        let ((window, index), value) = (at.typed::<T>(), value.extract()?);
        waiting(py, || window.wait_until(index, cmp, value))?.into_py_any(py)
    }, Err(at.unsuitable("integers, f32 or f64")))
}

/// One of the waits and tests on a whole array, by name. "All" gives `[0]` for true.
#[pyfunction]
pub fn query(
    call: &str,
    array: &Bound<PyAny>,
    cmp: &str,
    operand: &Bound<PyAny>,
    status: Option<Vec<bool>>,
) -> PyResult<Vec<usize>> {
    fn typed<T: Scalar + for<'py> FromPyObjectOwned<'py>>(
        call: &str,
        at: &Located,
        cmp: Cmp,
        operand: &Bound<PyAny>,
        status: Option<&[bool]>,
    ) -> PyResult<Vec<usize>> {
        let ((window, first), py) = (at.typed::<T>(), operand.py());
        let extract = |value: &Bound<PyAny>| value.extract::<T>().map_err(Into::into);
        let values = operand
            .try_iter()
            .ok()
            .map(|each| each.map(|value| extract(&value?)).collect::<PyResult<Vec<_>>>())
            .transpose()?;
        let operand = values
            .as_deref()
            .map_or_else(|| extract(operand).map(Operand::Scalar), |values| Ok(values.into()))?;
        let set =
            status.into_iter().fold(window.range(first..first + at.view.count()), |set, status| {
                set.excluding(status)
            });
        waiting(py, || match call {
            "wait_until_all" => set.wait_until_all(cmp, operand).map(|()| vec![0]),
            "wait_until_any" => set.wait_until_any(cmp, operand).map(Vec::from_iter),
            "wait_until_some" => set.wait_until_some(cmp, operand),
            "test_all" => Ok(Vec::from_iter(set.test_all(cmp, operand)?.then_some(0))),
            "test_any" => set.test_any(cmp, operand).map(Vec::from_iter),
            _ => set.test_some(cmp, operand),
        })
    }
    let (view, cmp) = (View::new(array)?, comparison(cmp)?);
    let count = view.count();
    if count == 0 {
        return Ok(Vec::from_iter(call.ends_with("all").then_some(0)));
    }
    let at = Located::new("array", view, 0, count)?.of_numbers()?;
    with_type!(at.view.kind.dtype, T in scalars => typed::<T>(call, &at, cmp, operand, status.as_deref()), Err(at.unsuitable("integers, f32 or f64")))
}

/// An atomic operation, by name. It returns the element's earlier value.
#[pyfunction]
pub fn atomic(
    team: &Team,
    call: &str,
    array: &Bound<PyAny>,
    index: usize,
    rank: usize,
    operands: &Bound<PyAny>,
) -> PyResult<Py<PyAny>> {
    fn arithmetic<T: Atomic>(
        atomic: symcoll::AtomicRef<T>,
        call: &str,
        operands: &[T],
    ) -> Option<symcoll::Result<T>> {
        Some(match (call, operands) {
            ("load", []) => atomic.load(),
            ("exchange", &[value]) => atomic.exchange(value),
            ("compare_exchange", &[expected, new]) => {
                atomic.compare_exchange(expected, new).map(|seen| seen.unwrap_or_else(|seen| seen))
            }
            ("fetch_add", &[value]) => atomic.fetch_add(value),
            ("fetch_sub", &[value]) => atomic.fetch_sub(value),
            ("fetch_min", &[value]) => atomic.fetch_min(value),
            ("fetch_max", &[value]) => atomic.fetch_max(value),
            _ => return None,
        })
    }
    let (at, py) = (Located::element("array", array, index)?, array.py());
    macro_rules! apply {
        ($T:ty, |$atomic:ident, $values:ident| $otherwise:expr) => {{
            let ((window, index), $values) = (at.typed::<$T>(), operands.extract::<Vec<$T>>()?);
            let $atomic = team.context.atomic(window.at(index), rank);
            let earlier = arithmetic($atomic, call, &$values).or_else(|| $otherwise);
            earlier.ok_or_else(|| at.unsuitable("integers"))?.map_err(raise)?.into_py_any(py)
        }};
    }
    let dtype = at.view.kind.dtype;
    with_type!(dtype, T in signals => apply!(T, |atomic, values| match (call, &values[..]) {
        ("fetch_and", &[value]) => Some(atomic.fetch_and(value)),
        ("fetch_or", &[value]) => Some(atomic.fetch_or(value)),
        ("fetch_xor", &[value]) => Some(atomic.fetch_xor(value)),
        _ => None,
    }), with_type!(dtype, T in [F32 f32, F64 f64] => apply!(T, |atomic, values| None), Err(at.unsuitable("32- or 64-bit numbers"))))
}
