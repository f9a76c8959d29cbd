//! An NPU's memory and streams.

use std::ffi::c_void;
use std::ptr::null_mut;

use symcoll_core::{Error, Result};
use symcoll_device::loader::{Handle, handle};
use symcoll_device::{Allocation, Device, Export, IpcHandle, Stream, call};

use crate::Npu;
use crate::api::*;
use crate::npu::Owned;

impl Device for Npu {
    fn ordinal(&self) -> usize {
        self.ordinal as usize
    }

    fn id(&self) -> u64 {
        self.physical_id as u64
    }

    fn name(&self) -> &str {
        &self.name
    }

    /// In a container or a virtual machine, this is not the process id.
    fn importer(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: it fills one integer.
        self.enter(|api| unsafe { call!(api, api.runtime.process_id, &mut id) })?;
        Ok(id as u64)
    }

    fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        // SAFETY: it fills one address.
        let allocate = |api: &Api, address: &mut Handle| unsafe {
            call!(api, api.runtime.allocate, address, bytes.max(1), ACL_MEM_MALLOC_HUGE_FIRST)
        };
        let memory = Owned::create(self, |api| api.free, allocate)
            .map_err(|error| self.lacking(bytes, error))?;
        Ok(Allocation::new(memory.handle().addr() as u64, (Idle(self), memory)))
    }

    fn share(&'static self, bytes: usize, importers: &[u64]) -> Result<(Allocation, IpcHandle)> {
        let properties = PhysicalMemory {
            handle_type: ACL_MEM_HANDLE_TYPE_NONE,
            allocation_type: ACL_MEM_ALLOCATION_TYPE_PINNED,
            attribute: ACL_HBM_MEM_HUGE,
            location_id: self.ordinal as u32,
            location_type: ACL_MEM_LOCATION_TYPE_DEVICE,
            reserved: 0,
        };
        let (own, mut shareable) = (self.importer()?, 0);
        let mut others =
            Vec::from_iter(importers.iter().filter(|&&id| id != own).map(|&id| id as i32));
        others.sort();
        others.dedup();
        // SAFETY: the first two calls fill one handle each, and the list has the length given.
        let physical = unsafe {
            let allocate = |api: &Api, physical: &mut Handle| {
                call!(api, api.runtime.allocate_physical, physical, bytes, &properties, 0)
            };
            let physical = Owned::create(self, |api| api.free_physical, allocate);
            let physical = physical.map_err(|error| self.lacking(bytes, error))?;
            if !others.is_empty() {
                self.enter(|api| {
                    let (kind, flags) = (ACL_MEM_HANDLE_TYPE_NONE, ACL_RT_VMM_EXPORT_FLAG_DEFAULT);
                    call!(api, api.runtime.export, physical.handle(), kind, flags, &mut shareable)?;
                    call!(api, api.runtime.allow, shareable, others.as_mut_ptr(), others.len())
                })?;
            }
            physical
        };
        Ok((self.map(physical, bytes)?, bytemuck::cast([shareable; 8])))
    }

    fn import(&'static self, export: &Export) -> Result<Allocation> {
        let [shareable, ..] = bytemuck::cast::<_, [u64; 8]>(export.ticket);
        self.enable_access(export.device)?;
        // SAFETY: it fills one handle.
        let import = |api: &Api, physical: &mut Handle| unsafe {
            call!(api, api.runtime.import, shareable, self.ordinal, physical)
        };
        self.map(Owned::create(self, |api| api.free_physical, import)?, export.bytes)
    }

    fn enable_access(&self, peer: u64) -> Result<()> {
        let mut ordinal = 0;
        // SAFETY: it fills one integer.
        let found = self
            .enter(|api| unsafe { call!(api, api.runtime.ordinal_of, peer as i32, &mut ordinal) });
        found.map_err(|error| {
            Error::Device(format!(
                "ASCEND_RT_VISIBLE_DEVICES must include every rank's NPU: {error}"
            ))
        })?;
        self.reach(ordinal)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.enter(|api| unsafe { call!(api, api.runtime.synchronize) })
    }

    fn stream(&'static self) -> Result<Stream> {
        // SAFETY: the call fills one handle, which is a stream until its owner is dropped.
        unsafe {
            let create =
                |api: &Api, stream: &mut Handle| call!(api, api.runtime.create_stream, stream);
            let stream = Owned::create(self, |api| api.destroy_stream, create)?;
            let raw = stream.handle().addr();
            Ok(Stream::new(self, raw, (Drained(Stream::new(self, raw, ())), stream)))
        }
    }

    fn drain(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        self.enter(|api| unsafe {
            call!(api, api.runtime.synchronize_stream, handle(stream.raw()))
        })
    }

    fn is_idle(&self, stream: &Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is live, and the call fills one integer.
        self.enter(|api| unsafe {
            call!(api, api.runtime.query_stream, handle(stream.raw()), &mut status)
        })?;
        Ok(status == ACL_STREAM_STATUS_COMPLETE)
    }

    fn order(&'static self, earlier: &Stream, later: &Stream) -> Result<()> {
        // SAFETY: both streams are live, and an event may be destroyed while it is waited for.
        unsafe {
            let create = |api: &Api, event: &mut Handle| {
                call!(api, api.runtime.create_event, event, ACL_EVENT_SYNC)
            };
            let event = Owned::create(self, |api| api.destroy_event, create)?;
            self.enter(|api| {
                call!(api, api.runtime.record_event, event.handle(), handle(earlier.raw()))?;
                call!(api, api.runtime.wait_event, handle(later.raw()), event.handle())
            })
        }
    }

    fn upload(&self, target: u64, source: &[u8], _: &Stream) -> Result<()> {
        let (target, bytes, source) =
            (handle(target as usize), source.len(), source.as_ptr().cast());
        // SAFETY: the runtime checks the device's side, and the copy ends before the call does.
        self.enter(|api| unsafe {
            call!(
                api,
                api.runtime.copy_now,
                target,
                bytes,
                source,
                bytes,
                ACL_MEMCPY_HOST_TO_DEVICE
            )
        })
    }

    fn download(&self, target: &mut [u8], source: u64, _: &Stream) -> Result<()> {
        let (bytes, target) = (target.len(), target.as_mut_ptr().cast::<c_void>());
        // SAFETY: as above.
        self.enter(|api| unsafe {
            call!(
                api,
                api.runtime.copy_now,
                target,
                bytes,
                handle(source as usize),
                bytes,
                ACL_MEMCPY_DEVICE_TO_HOST
            )
        })
    }

    fn zero(&self, target: u64, bytes: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the runtime checks the addresses.
        self.enter(|api| unsafe {
            call!(
                api,
                api.runtime.fill,
                handle(target as usize),
                bytes,
                0,
                bytes,
                handle(stream.raw())
            )
        })?;
        self.drain(stream)
    }
}

impl Npu {
    /// By default a stream goes on after a failed task, and would signal its peers that their data
    /// had come. This makes every stream of the context stop instead. It takes each stream only once.
    pub(crate) fn stop_on_failure(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        self.enter(|api| unsafe {
            call!(api, api.runtime.set_failure_mode, handle(stream.raw()), ACL_STOP_ON_FAILURE)
        })
    }
    /// Each handle gets a range of its own: one range may not span devices, or own and imported memory.
    fn map(&'static self, physical: Owned, bytes: usize) -> Result<Allocation> {
        // SAFETY: the first call fills one address, which the second maps whole.
        unsafe {
            let reserve = |api: &Api, range: &mut Handle| {
                call!(api, api.runtime.reserve, range, bytes, 0, null_mut(), 0)
            };
            let range = Owned::create(self, |api| api.release, reserve)?;
            let map = |api: &Api, address: &mut Handle| {
                *address = range.handle();
                call!(api, api.runtime.map, *address, bytes, 0, physical.handle(), 0)
            };
            let mapping = Owned::create(self, |api| api.unmap, map)?;
            // They are dropped in this order, which is the one that the reference demands.
            Ok(Allocation::new(
                range.handle().addr() as u64,
                (Idle(self), mapping, physical, range),
            ))
        }
    }
}

/// Waits for the device as it is dropped. Freeing memory does not.
struct Idle(&'static Npu);

impl Drop for Idle {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
    }
}

/// Waits for a stream as it is dropped, which must precede destroying it.
struct Drained(Stream);

impl Drop for Drained {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
    }
}
