//! Opening an NPU, and making its context the calling thread's current one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use symcoll_core::{Error, Result, lock};
use symcoll_device::loader::{Destructor, Handle, Owned, handle};
use symcoll_device::{call, call_on};
use symcoll_runtime::memory::fork_generation;

use crate::api::{ACL_MODEL_RI_CAPTURE_MODE_RELAXED, Api, text};

/// An NPU. It stays open for as long as the process lives.
pub struct Npu {
    pub(crate) api: &'static Api,
    pub(crate) ordinal: i32,
    pub(crate) physical_id: i32,
    pub(crate) name: String,
    /// The default context, which the frameworks use too.
    context: usize,
    /// The fork generation at opening. A forked child must not use its parent's device.
    generation: u32,
    /// The ordinals of the devices to which peer access is enabled.
    reachable: Mutex<BTreeSet<i32>>,
}

impl Npu {
    /// How many devices there are. A missing library, or none at all, is an error.
    pub fn count() -> Result<usize> {
        let (api, mut count) = (Api::get()?, 0);
        // SAFETY: the call writes one integer.
        unsafe { call!(api, api.runtime.device_count, &mut count) }?;
        (count > 0).then_some(count as usize).ok_or_else(|| Error::Device("there is no NPU".into()))
    }

    /// The device with `ordinal`.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &Npu>> = Mutex::new(BTreeMap::new());
        let (api, count) = (Api::get()?, Self::count()?);
        if ordinal >= count {
            return Err(Error::Device(format!("there is no NPU {ordinal} among {count}")));
        }
        let mut open = lock(&OPEN);
        if let Some(npu) = open.get(&ordinal) {
            return Ok(npu);
        }
        let (number, mut physical_id) = (ordinal as i32, 0);
        // SAFETY: one call fills an integer, and the last returns null or a static string.
        let (context, name) = api.keeping_context(|_| unsafe {
            call!(api, api.runtime.set_device, number)?;
            call!(api, api.runtime.physical_id, number, &mut physical_id)?;
            Ok((api.current_context(), text((api.runtime.chip_name.call)())))
        })?;
        let (name, generation) = (name.unwrap_or_else(|| "Ascend".into()), fork_generation());
        let reachable = Mutex::new([number].into());
        let npu = Self { api, ordinal: number, physical_id, name, context, generation, reachable };
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(npu))))
    }

    /// Runs `calls` with this device current, and then restores the thread's previous context.
    pub(crate) fn enter<R>(&self, calls: impl FnOnce(&Api) -> Result<R>) -> Result<R> {
        let api = self.api;
        if self.generation != fork_generation() {
            return Err(Error::Forked);
        }
        if api.current_context() == self.context {
            return calls(api);
        }
        api.keeping_context(|api| api.set_context(self.context).and_then(|()| calls(api)))
    }

    /// Lets this thread copy while another captures a graph, which would otherwise forbid it.
    pub(crate) fn ignore_captures(&self) -> Result<()> {
        let mut mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer.
        unsafe { call_on!(self, runtime.exchange_capture_mode(&mut mode)) }
    }

    /// Lets this device copy to and from the one with the ordinal `peer`.
    pub(crate) fn enable_peer(&self, peer: i32) -> Result<()> {
        let (mut reachable, mut is_linked) = (lock(&self.reachable), 0);
        if reachable.contains(&peer) {
            return Ok(());
        }
        // SAFETY: the call writes one integer.
        unsafe { call_on!(self, runtime.can_reach(&mut is_linked, self.ordinal, peer)) }?;
        if is_linked == 0 {
            return Err(Error::Device(format!("NPU {} has no link to NPU {peer}", self.ordinal)));
        }
        // SAFETY: the call takes no pointers.
        unsafe { call_on!(self, runtime.enable_peer(peer, 0)) }?;
        reachable.insert(peer);
        Ok(())
    }

    /// Owns the runtime's object whose handle `create` writes.
    ///
    /// # Safety
    ///
    /// `destroy` must be the function that destroys such an object.
    pub(crate) unsafe fn create(
        &'static self,
        destroy: Destructor,
        create: impl FnOnce(&mut Handle) -> Result<()>,
    ) -> Result<Owned> {
        // SAFETY: the caller guarantees the destructor, and `Owned` calls it once.
        Owned::new(create, move |object| self.enter(|api| unsafe { call!(api, destroy, object) }))
    }
}

impl Api {
    /// Zero if this thread has none, which the runtime reports as an error.
    fn current_context(&self) -> usize {
        let mut context = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        let found = unsafe { call!(self, self.runtime.current_context, &mut context) };
        found.map_or(0, |()| context.expose_provenance())
    }

    fn set_context(&self, context: usize) -> Result<()> {
        // SAFETY: every context here is one that the runtime gave.
        unsafe { call!(self, self.runtime.set_context, handle(context)) }
    }

    /// A thread that had no context keeps the one that `calls` sets: the runtime cannot unset it.
    fn keeping_context<R>(&self, calls: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        let earlier = self.current_context();
        let outcome = calls(self);
        if earlier == 0 { outcome } else { self.set_context(earlier).and(outcome) }
    }
}
