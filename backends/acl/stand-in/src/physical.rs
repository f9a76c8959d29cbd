//! Physical memory, and sharing it between processes.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::address_space::GRANULE;
use crate::allocation::{Allocation, FILE_NAME};
use crate::call::{
    DRIVER_ERROR, Failure, Out, Result, answer, call, call_always, invalid, require,
};
use crate::device::{self, Device};
use crate::registry::{Handle, Registry};

const HANDLE_TYPE_NONE: c_int = 0;
const ALLOCATION_PINNED: c_int = 0;
const LOCATION_DEVICE: c_int = 1;
/// The values of `aclrtMemAttr` that a device accepts, less those with 1 GiB pages.
const DEVICE_ATTRIBUTES: [c_int; 6] = [4, 5, 12, 13, 15, 16];

pub static PHYSICAL: Registry<Physical> = Registry::new("handle of physical memory");

#[derive(Clone)]
pub struct Physical {
    pub allocation: Arc<Allocation>,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    Allocated(Arc<File>),
    ImportedTo(Device),
}

impl Physical {
    pub fn imported_to(&self) -> Option<Device> {
        match self.origin {
            Origin::Allocated(_) => None,
            Origin::ImportedTo(device) => Some(device),
        }
    }

    /// This process's handle for `shareable`, if it has one.
    fn shared_as(shareable: u64) -> Option<Self> {
        let matches = |it: &Self| it.allocation.header().shareable.load(SeqCst) == shareable;
        PHYSICAL.all().into_iter().find(matches).filter(|_| shareable != 0)
    }
}

/// A shareable handle is a process id, a descriptor of that process and a serial number, each in
/// this many bits, but for the id, which has the rest.
const FIELD_BITS: u32 = 21;
const FIELD_MASK: u64 = (1 << FIELD_BITS) - 1;

fn new_shareable(file: &File) -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    let (process, descriptor) = (u64::from(std::process::id()), file.as_raw_fd() as u64);
    (process << FIELD_BITS | descriptor) << FIELD_BITS | SERIAL.fetch_add(1, SeqCst) & FIELD_MASK
}

fn exporter(shareable: u64) -> u64 {
    shareable >> (2 * FIELD_BITS)
}

fn open(shareable: u64) -> Option<Allocation> {
    let path = format!("/proc/{}/fd/{}", exporter(shareable), shareable >> FIELD_BITS & FIELD_MASK);
    // The descriptor may have been closed, and now name anything.
    let target = std::fs::read_link(&path).ok()?;
    target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(FILE_NAME)?;
    let allocation = Allocation::open(&File::options().read(true).write(true).open(path).ok()?)?;
    (allocation.header().shareable.load(SeqCst) == shareable).then_some(allocation)
}

#[repr(C)]
struct Properties {
    handle_type: c_int,
    allocation_type: c_int,
    attribute: c_int,
    ordinal: i32,
    location_type: c_int,
    reserved: u64,
}

impl Properties {
    fn device(&self) -> Result<Device> {
        let attribute = self.attribute;
        require!(self.handle_type == HANDLE_TYPE_NONE, "the handle type must be NONE");
        require!(self.allocation_type == ALLOCATION_PINNED, "the allocation type must be PINNED");
        require!(DEVICE_ATTRIBUTES.contains(&attribute), "attribute {attribute} is unsupported");
        require!(self.location_type == LOCATION_DEVICE, "the location must be a device");
        require!(self.reserved == 0, "the reserved field must be 0");
        device::by_ordinal(self.ordinal)
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMallocPhysical(
    handle: Out<Handle>,
    bytes: usize,
    properties: Option<&Properties>,
    flags: u64,
) -> c_int {
    let allocate = || {
        device::current()?;
        let device = properties.ok_or_else(|| invalid!("the properties are null"))?.device()?;
        require!(flags == 0, "flags must be 0");
        require!(bytes != 0 && bytes.is_multiple_of(GRANULE), "{bytes} is not 1 or more granules");
        let (allocation, file) = Allocation::new(device, bytes)?;
        let origin = Origin::Allocated(Arc::new(file));
        Ok(PHYSICAL.insert(Physical { allocation: Arc::new(allocation), origin }))
    };
    call("aclrtMallocPhysical", || answer(handle, allocate))
}

/// The memory itself lasts until every process has unmapped it.
#[unsafe(no_mangle)]
extern "C" fn aclrtFreePhysical(handle: Handle) -> c_int {
    call_always("aclrtFreePhysical", || {
        device::current()?;
        PHYSICAL.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMemExportToShareableHandle(
    handle: Handle,
    handle_type: c_int,
    flags: u64,
    shareable: Out<u64>,
) -> c_int {
    let export = || {
        device::current()?;
        require!(handle_type == HANDLE_TYPE_NONE, "the handle type must be NONE");
        require!(flags == 0, "flags must be 0, which keeps the allow-list on");
        let Physical { allocation, origin: Origin::Allocated(file) } = PHYSICAL.get(handle)? else {
            return Err(invalid!("imported memory cannot be exported"));
        };
        let new = new_shareable(&file);
        let first = allocation.header().shareable.compare_exchange(0, new, SeqCst, SeqCst).is_ok();
        require!(first, "the memory has been exported already");
        Ok(new)
    };
    call("aclrtMemExportToShareableHandle", || answer(shareable, export))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtMemSetPidToShareableHandle(
    shareable: u64,
    processes: *const i32,
    count: usize,
) -> c_int {
    call("aclrtMemSetPidToShareableHandle", || {
        device::current()?;
        require!(!processes.is_null() && count != 0, "the list of processes is empty");
        let physical = Physical::shared_as(shareable).filter(|it| it.imported_to().is_none());
        let physical = physical.ok_or_else(|| invalid!("{shareable:#x} was not exported here"))?;
        // SAFETY: the caller passes `count` ids.
        for &process in unsafe { std::slice::from_raw_parts(processes, count) } {
            require!(process > 0, "{process} is not a process id");
            let listed = physical.allocation.header().allowed.iter().any(|slot| {
                slot.compare_exchange(0, process, SeqCst, SeqCst)
                    .err()
                    .is_none_or(|it| it == process)
            });
            require!(listed, "the allow-list is full");
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMemImportFromShareableHandle(
    shareable: u64,
    ordinal: i32,
    handle: Out<Handle>,
) -> c_int {
    // Two threads that import the same memory must not both be first.
    static IMPORTING: Mutex<()> = Mutex::new(());
    let import = || {
        device::current()?;
        let origin = Origin::ImportedTo(device::by_ordinal(ordinal)?);
        let _alone = IMPORTING.lock().unwrap();
        require!(exporter(shareable) != 0, "{shareable:#x} is not a shareable handle");
        require!(exporter(shareable) != u64::from(std::process::id()), "this process exported it");
        require!(Physical::shared_as(shareable).is_none(), "this process has imported it already");
        // An importer cannot prevent its peer's death.
        let gone =
            || Failure::blameless(DRIVER_ERROR, "the exporter has freed the memory, or died");
        let allocation = Arc::new(open(shareable).ok_or_else(gone)?);
        let process = device::bare_tgid();
        let allowed = allocation.header().allowed.iter().any(|slot| slot.load(SeqCst) == process);
        require!(allowed, "this process's bare tgid, {process}, is not on the allow-list");
        Ok(PHYSICAL.insert(Physical { allocation, origin }))
    };
    call("aclrtMemImportFromShareableHandle", || answer(handle, import))
}
