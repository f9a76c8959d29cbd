//! Transfers, signals, waits and atomics on any view of symmetric memory.
//!
//! With no `team`, ranks are those of the team that allocated the memory.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use symcoll::device::Quantifier;
use symcoll::{Cmp, Context, Element, Operand, Scalar, Signal, Update, Window};
use symcoll_core::{copied, with_type, zeroed};

use crate::allocation::Allocation;
use crate::device_calls::Symmetric;
use crate::errors::{invalid, raise, waiting};
use crate::kind::{Class, Kind};
use crate::team::Team;
use crate::view::View;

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
        if view.site.is_some() {
            return Err(invalid("the arrays are on different devices"));
        }
        let (allocation, offset) =
            Allocation::holding(name, view.part(name, first, count)?.addresses())?;
        Ok(Self { view, allocation, offset })
    }

    fn context<'a>(&'a self, team: Option<&'a Team>) -> &'a Context {
        team.map_or(&self.allocation.context, |team| &team.context)
    }

    fn typed<T: Element>(&self) -> (Window<T>, usize) {
        (self.allocation.window.cast(), self.offset / size_of::<T>())
    }
}

/// An array of plain numbers, anywhere.
fn numbers(array: &Bound<PyAny>) -> PyResult<View> {
    let view = View::anywhere(array)?;
    if view.kind.class == Class::Number { Ok(view) } else { Err(unsuitable("numbers", view.kind)) }
}

fn unsuitable(wanted: &str, kind: Kind) -> PyErr {
    PyTypeError::new_err(format!("this needs {wanted}, not {kind}"))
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
        (bytes.addresses(), window.peer_address(rank).map(|start| start + offset));
    let is_near = start.is_some();
    let overlaps = start
        .is_some_and(|start| start < addresses.end && addresses.start < start + addresses.len());
    let copy = move || match (is_put, overlaps) {
        (true, false) => context.put(window, offset, bytes.as_ref(), rank),
        (false, false) => context.get(bytes.as_mut(), window, offset, rank),
        (true, true) => context.put(window, offset, &copied(bytes.as_ref())?, rank),
        (false, true) => {
            let got =
                context.start_get(zeroed(bytes.addresses().len())?, window, offset, rank).wait();
            got.map(|got| bytes.as_mut().copy_from_slice(&got))
        }
    };
    // A rank on another host may keep it waiting.
    maybe_waiting(py, addresses.len() >= LONG || !is_near, copy)
}

/// Releasing the GIL costs more than a short call on this host does.
fn maybe_waiting<T: Send>(
    py: Python,
    may_wait: bool,
    call: impl FnOnce() -> symcoll::Result<T> + Send,
) -> PyResult<T> {
    if may_wait { waiting(py, call) } else { call().map_err(raise) }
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
    let at = Located::new("signal", numbers(signals)?, index, 1)?;
    with_type!(at.view.kind.element.dtype, T in signals => {
        let ((window, index), value) = (at.typed::<T>(), value.extract()?);
        let signal = if adds { Signal::Add(value) } else { Signal::Set(value) };
        let (context, Some(rank)) = (at.context(team), rank) else { return Ok(()) };
        maybe_waiting(signals.py(), window.peer_address(rank).is_none(), || context.signal_op(window.at(index), signal, rank))
    }, Err(unsuitable("32- or 64-bit integers", at.view.kind)))
}

pub fn comparison(symbol: &str) -> PyResult<Cmp> {
    symbol
        .trim()
        .parse()
        .map_err(|_| invalid(format!("cmp must be ==, !=, >, >=, < or <=, not {symbol:?}")))
}

#[pyfunction]
pub fn wait_until(
    py: Python,
    array: &Bound<PyAny>,
    index: usize,
    cmp: &str,
    value: &Bound<PyAny>,
) -> PyResult<Py<PyAny>> {
    let (view, cmp) = (numbers(array)?, comparison(cmp)?);
    with_type!(view.kind.element.dtype, T in scalars => {
        let value = value.extract::<T>()?;
        if view.site.is_some() {
            return Symmetric::new(array)?.wait_until(py, index, cmp, value)?.into_py_any(py);
        }
        let (window, index) = Located::new("signal", view, index, 1)?.typed::<T>();
        waiting(py, || window.wait_until(index, cmp, value))?.into_py_any(py)
    }, Err(unsuitable("integers, f32 or f64", view.kind)))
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
        form: (bool, Quantifier),
        (array, view): (&Bound<PyAny>, View),
        (cmp, operand): (Cmp, &Bound<PyAny>),
        status: Option<&[bool]>,
    ) -> PyResult<Vec<usize>> {
        let (py, count) = (array.py(), view.count());
        let extract = |value: &Bound<PyAny>| value.extract::<T>().map_err(Into::into);
        let values = operand
            .try_iter()
            .ok()
            .map(|each| each.map(|value| extract(&value?)).collect::<PyResult<Vec<_>>>())
            .transpose()?;
        let operand = values
            .as_deref()
            .map_or_else(|| extract(operand).map(Operand::Scalar), |values| Ok(values.into()))?;
        if view.site.is_some() {
            return Symmetric::new(array)?.query(py, form, (cmp, operand), status);
        }
        let (window, first) = Located::new("array", view, 0, count)?.typed::<T>();
        let set = status
            .into_iter()
            .fold(window.range(first..first + count), |set, status| set.excluding(status));
        waiting(py, || match form {
            (true, Quantifier::All) => set.wait_until_all(cmp, operand).map(|()| vec![0]),
            (true, Quantifier::Any) => set.wait_until_any(cmp, operand).map(Vec::from_iter),
            (true, Quantifier::Some) => set.wait_until_some(cmp, operand),
            (false, Quantifier::All) => {
                Ok(Vec::from_iter(set.test_all(cmp, operand)?.then_some(0)))
            }
            (false, Quantifier::Any) => set.test_any(cmp, operand).map(Vec::from_iter),
            (false, Quantifier::Some) => set.test_some(cmp, operand),
        })
    }
    let (view, cmp) = (numbers(array)?, comparison(cmp)?);
    let quantifier = match call.rsplit('_').next() {
        Some("all") => Quantifier::All,
        Some("any") => Quantifier::Any,
        _ => Quantifier::Some,
    };
    if view.count() == 0 {
        return Ok(Vec::from_iter((quantifier == Quantifier::All).then_some(0)));
    }
    let form = (call.starts_with("wait"), quantifier);
    with_type!(view.kind.element.dtype, T in scalars => typed::<T>(form, (array, view), (cmp, operand), status.as_deref()), Err(unsuitable("integers, f32 or f64", view.kind)))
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
    fn named<T: Scalar>(call: &str, operands: &[T]) -> Option<Update<T>> {
        Some(match (call, operands) {
            ("load", []) => Update::Load,
            ("exchange", &[value]) => Update::Exchange(value),
            ("compare_exchange", &[expected, new]) => Update::CompareExchange { expected, new },
            ("fetch_add", &[value]) => Update::Add(value),
            ("fetch_sub", &[value]) => Update::Add(value.negated()),
            ("fetch_min", &[value]) => Update::Min(value),
            ("fetch_max", &[value]) => Update::Max(value),
            _ if !T::DTYPE.is_integer() => return None,
            ("fetch_and", &[value]) => Update::And(value),
            ("fetch_or", &[value]) => Update::Or(value),
            ("fetch_xor", &[value]) => Update::Xor(value),
            _ => return None,
        })
    }
    let (view, py) = (numbers(array)?, array.py());
    with_type!(view.kind.element.dtype, T in atomics => {
        let update = named(call, &operands.extract::<Vec<T>>()?);
        let update = update.ok_or_else(|| unsuitable("integers", view.kind))?;
        if view.site.is_some() {
            return Symmetric::new(array)?.update(py, index, update, rank)?.into_py_any(py);
        }
        let (window, index) = Located::new("array", view, index, 1)?.typed::<T>();
        let apply = || team.context.atomic(window.at(index), rank).update(update);
        maybe_waiting(py, window.peer_address(rank).is_none(), apply)?.into_py_any(py)
    }, Err(unsuitable("32- or 64-bit numbers", view.kind)))
}
