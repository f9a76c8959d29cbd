//! Puts, gets, signals and atomics.

use std::ffi::{c_int, c_void};

use symcoll::device::Number;
use symcoll::{Context, DType, Error, Result, Signal};
use symcoll_core::with_type;

use crate::device::on_device;
use crate::enums::{self, symcoll_type_t, symcoll_update_t};
use crate::memory::{read, slice, slice_mut};
use crate::registry::Place;
use crate::status::{guard, required, symcoll_status};
use crate::team::{Side, symcoll_team};

/// A rank of a host team, as the other end of a call.
#[derive(Clone, Copy)]
pub struct Peer<'a>(pub &'a Context, pub usize);

/// The caller vouches for each pointer.
impl Peer<'_> {
    #[inline(always)]
    pub unsafe fn put(
        self,
        target: *mut c_void,
        source: *const c_void,
        bytes: usize,
        signal: Option<(*mut u64, Signal)>,
    ) -> Result<()> {
        let Self(context, rank) = self;
        // SAFETY: the caller vouches for all three.
        unsafe {
            let signal = signal
                .map(|(slot, signal)| {
                    Ok::<_, Error>((
                        Place::of("signal", slot.cast(), size_of::<u64>())?.slot(rank)?,
                        signal,
                    ))
                })
                .transpose()?;
            if bytes == 0 {
                return signal.map_or_else(
                    || context.check(),
                    |(slot, signal)| context.signal_op(slot, signal, rank),
                );
            }
            let (place, source) =
                (Place::of("target", target, bytes)?, slice::<u8>("source", source.cast(), bytes)?);
            let (window, offset) = (&place.allocation.window, place.offset(rank));
            match signal {
                Some((slot, signal)) => {
                    context.put_signal(window, offset, source, slot, signal, rank)
                }
                None => context.put(window, offset, source, rank),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn get(
        self,
        target: *mut c_void,
        source: *const c_void,
        bytes: usize,
    ) -> Result<()> {
        let Self(context, rank) = self;
        if bytes == 0 {
            return context.check();
        }
        // SAFETY: the caller vouches for both.
        let (target, place) = unsafe {
            (slice_mut::<u8>("target", target.cast(), bytes)?, Place::of("source", source, bytes)?)
        };
        context.get(target, &place.allocation.window, place.offset(rank), rank)
    }

    /// The operands are the value and what is expected.
    #[inline(always)]
    pub unsafe fn update(
        self,
        element: *mut c_void,
        dtype: DType,
        update: symcoll_update_t,
        [value, expected]: [*const c_void; 2],
        earlier: *mut c_void,
    ) -> Result<()> {
        let Self(context, rank) = self;
        // SAFETY: the caller vouches for all four.
        unsafe {
            let place = Place::of("element", element, dtype.size())?;
            with_type!(dtype, T in atomics => {
                let update = enums::update(update, || read::<T>("value", value), || read("expected value", expected))?;
                let found = context.atomic(place.slot(rank)?, rank).update(update)?;
                slice_mut("result", earlier.cast(), usize::from(!earlier.is_null())).map(|earlier| earlier.fill(found))
            }, Err(Error::invalid(format_args!("{dtype} has no atomic operations"))))
        }
    }
}

/// # Safety
///
/// `value` must be null, or an element of `dtype` in host memory.
pub unsafe fn number<'a>(name: &str, value: *const c_void, dtype: DType) -> Result<Number<'a>> {
    // SAFETY: the caller vouches for it.
    with_type!(dtype, T in scalars => unsafe { read::<T>(name, value) }.map(Number::from), Err(Error::invalid(format_args!("the {name} cannot be {dtype}"))))
}

/// Copies `bytes` from `source` to `rank`'s copy of `target`. On a host team, `source` may be reused
/// at once. `rank` is sure to see them after a later signal from this thread, or a barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_put(
    team: Option<&symcoll_team>,
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
    rank: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        match (Side::of(team, stream)?, enums::rank(rank)?) {
            (Side::Host(team), rank) => Peer(team, rank).put(target, source, bytes, None),
            (Side::Device(team, stream), rank) => {
                let [target, source] = ends(target, source, bytes)?;
                team.put(target, source, bytes as u64, rank, &stream)
            }
        }
    })
}

/// Copies `bytes` from `rank`'s copy of `source` to `target`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_get(
    team: Option<&symcoll_team>,
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
    rank: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        match (Side::of(team, stream)?, enums::rank(rank)?) {
            (Side::Host(team), rank) => Peer(team, rank).get(target, source, bytes),
            (Side::Device(team, stream), rank) => {
                let [target, source] = ends(target, source, bytes)?;
                team.get(target, source, bytes as u64, rank, &stream)
            }
        }
    })
}

/// A put, which may be of 0 bytes, and then a set of or an add to `rank`'s copy of `signal`. Whoever
/// sees the signal sees this thread's puts to that rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_put_signal(
    team: Option<&symcoll_team>,
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
    signal: *mut u64,
    update: symcoll_update_t,
    value: u64,
    rank: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        match (Side::of(team, stream)?, enums::rank(rank)?) {
            (Side::Host(team), rank) => Peer(team, rank).put(
                target,
                source,
                bytes,
                Some((signal, enums::signal(update, value)?)),
            ),
            (Side::Device(team, stream), rank) => {
                let (slot, change) = (
                    on_device("signal", signal.cast(), DType::U64, 1)?.at(0),
                    enums::signal(update, value.into())?,
                );
                if bytes == 0 {
                    return team.signal_op(slot, change, rank, &stream);
                }
                let [target, source] = ends(target, source, bytes)?;
                team.put_signal((target, source, bytes as u64), (slot, change), rank, &stream)
            }
        }
    })
}

/// A sequentially consistent operation on `rank`'s copy of `element`, of 32 or 64 bits.
///
/// `value` and `expected` are in host memory, and may be NULL if the operation has no use for them.
/// `earlier`, unless it is NULL, gets what the element held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_atomic(
    team: Option<&symcoll_team>,
    element: *mut c_void,
    dtype: symcoll_type_t,
    update: symcoll_update_t,
    value: *const c_void,
    expected: *const c_void,
    earlier: *mut c_void,
    rank: c_int,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let (dtype, rank) = (enums::dtype(dtype)?, enums::rank(rank)?);
        match Side::of(team, stream)? {
            Side::Host(team) => {
                Peer(team, rank).update(element, dtype, update, [value, expected], earlier)
            }
            Side::Device(team, stream) => {
                let update = enums::update(
                    update,
                    || number("value", value, dtype),
                    || number("expected value", expected, dtype),
                )?;
                let earlier = (!earlier.is_null())
                    .then(|| on_device("result", earlier, dtype, 1))
                    .transpose()?;
                team.atomic(
                    on_device("element", element, dtype, 1)?.at(0),
                    update,
                    earlier,
                    rank,
                    &stream,
                )
            }
        }
    })
}

/// Makes this thread's earlier writes to each rank arrive there before later ones. A stream needs none.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_fence(team: Option<&symcoll_team>) -> symcoll_status {
    guard(|| match required("team", team)? {
        symcoll_team::Host(team) => team.fence(),
        symcoll_team::Devices(devices) => devices.team.check(),
    })
}

/// Waits until this thread's earlier writes are visible on every rank. A stream needs none.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_quiet(team: Option<&symcoll_team>) -> symcoll_status {
    guard(|| match required("team", team)? {
        symcoll_team::Host(team) => team.quiet(),
        symcoll_team::Devices(devices) => devices.team.check(),
    })
}

/// # Safety
///
/// As for [`on_device`].
unsafe fn ends<'a>(
    target: *const c_void,
    source: *const c_void,
    bytes: usize,
) -> Result<[symcoll::device::At<'a>; 2]> {
    // SAFETY: the caller vouches for both.
    unsafe {
        Ok([
            on_device("target", target, DType::U8, bytes)?.at(0),
            on_device("source", source, DType::U8, bytes)?.at(0),
        ])
    }
}
