//! Devices, their default contexts, and access between them.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::call::{
    CONTEXT_NULL, Failure, Out, PARAMETER_INVALID, REPEAT_INITIALIZE, Result, answer, call,
    invalid, require,
};
use crate::registry::Handle;

/// A valid ordinal. Each device has one context, so this names that too.
pub type Device = usize;

pub const DEVICES: usize = 8;
/// No physical id is also an ordinal.
const FIRST_PHYSICAL_ID: i32 = 64;
const FIRST_CONTEXT: Handle = 0x6 << 52;

static INITIALIZED: AtomicBool = AtomicBool::new(false);
/// For each device, a bit for each peer that it has enabled.
static PEERS: [AtomicU64; DEVICES] = [const { AtomicU64::new(0) }; DEVICES];

thread_local! {
    static CURRENT: Cell<Option<Device>> = const { Cell::new(None) };
}

/// The device of this thread's context.
pub fn current() -> Result<Device> {
    CURRENT.get().ok_or_else(|| Failure::violation(CONTEXT_NULL, "this thread has no context"))
}

pub fn by_ordinal(ordinal: i32) -> Result<Device> {
    find(ordinal).ok_or_else(|| invalid!("there is no device {ordinal}"))
}

fn find(ordinal: i32) -> Option<Device> {
    usize::try_from(ordinal).ok().filter(|&device| device < DEVICES)
}

pub fn require_access(from: Device, to: Device) -> Result {
    let enabled = from == to || PEERS[from].load(SeqCst) & (1 << to) != 0;
    require!(enabled, "device {from} has not enabled peer access to device {to}");
    Ok(())
}

/// This process as the driver knows it. As in a container, no process has that id here.
pub fn bare_tgid() -> i32 {
    std::process::id() as i32 + (1 << 24)
}

#[unsafe(no_mangle)]
extern "C" fn aclInit(_configuration: *const c_char) -> c_int {
    call("aclInit", || {
        if INITIALIZED.swap(true, SeqCst) {
            return Err(Failure::blameless(REPEAT_INITIALIZE, "already initialized"));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetSocName() -> *const c_char {
    match call("aclrtGetSocName", || Ok(())) {
        0 => c"Ascend910B4".as_ptr(),
        _ => std::ptr::null(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetDeviceCount(count: Out<u32>) -> c_int {
    call("aclrtGetDeviceCount", || answer(count, || Ok(DEVICES as u32)))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSetDevice(ordinal: i32) -> c_int {
    call("aclrtSetDevice", || {
        require!(INITIALIZED.load(SeqCst), "aclInit has not been called");
        CURRENT.set(Some(by_ordinal(ordinal)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetCurrentContext(context: Out<Handle>) -> c_int {
    let none = || Failure::blameless(CONTEXT_NULL, "this thread has no context");
    call("aclrtGetCurrentContext", || {
        answer(context, || Ok(FIRST_CONTEXT + CURRENT.get().ok_or_else(none)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSetCurrentContext(context: Handle) -> c_int {
    call("aclrtSetCurrentContext", || {
        let device = context.wrapping_sub(FIRST_CONTEXT);
        require!(device < DEVICES, "{context:#x} is not a context");
        CURRENT.set(Some(device));
        Ok(())
    })
}

/// Here "logic" means the ordinal.
#[unsafe(no_mangle)]
extern "C" fn aclrtGetPhyDevIdByLogicDevId(ordinal: i32, id: Out<i32>) -> c_int {
    let convert = || Ok(FIRST_PHYSICAL_ID + by_ordinal(ordinal)? as i32);
    call("aclrtGetPhyDevIdByLogicDevId", || answer(id, convert))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetLogicDevIdByPhyDevId(id: i32, ordinal: Out<i32>) -> c_int {
    // This is how a process learns that a peer's device is hidden from it, so it is no violation.
    let hidden = || Failure::blameless(PARAMETER_INVALID, format!("no visible device has id {id}"));
    let convert = || Ok(find(id.wrapping_sub(FIRST_PHYSICAL_ID)).ok_or_else(hidden)? as i32);
    call("aclrtGetLogicDevIdByPhyDevId", || answer(ordinal, convert))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtDeviceGetBareTgid(id: Out<i32>) -> c_int {
    call("aclrtDeviceGetBareTgid", || answer(id, || Ok(bare_tgid())))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) -> c_int {
    call("aclrtDeviceCanAccessPeer", || {
        require!(by_ordinal(ordinal)? != by_ordinal(peer)?, "device {peer} is not its own peer");
        answer(can, || Ok(1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> c_int {
    call("aclrtDeviceEnablePeerAccess", || {
        let (device, peer) = (current()?, by_ordinal(peer)?);
        require!(flags == 0, "flags must be 0");
        require!(device != peer, "device {peer} is not its own peer");
        PEERS[device].fetch_or(1 << peer, SeqCst);
        Ok(())
    })
}
