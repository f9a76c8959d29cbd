//! Makes the executable's global and static variables symmetric, by mapping windows at their addresses.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use nix::libc::{self, PF_W, PT_GNU_RELRO, PT_LOAD, dl_phdr_info};
use symcoll::raw::{Allocation, HostWindow};
use symcoll::{DType, Op, Overlay, Result, Team};

/// Installs our fork handler before `main`. Handlers run in the order of installation, and one that
/// ran before ours would write to variables that the child still shares with its parent.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn install() {
        symcoll_runtime::memory::watch_forks();
    }
    install
};

/// Dropping it makes the variables private again.
pub struct Globals {
    _overlays: Vec<(Overlay, Allocation)>,
    /// The read-only segments. They are the same on every PE, so a get can read the local copy.
    constants: Vec<Range<usize>>,
}

impl Globals {
    pub fn share(world: &Team) -> Result<Self> {
        let (variables, constants) = segments();
        let greatest = |own: usize| {
            let mut value = [own as u64];
            world.allreduce_in_place(&mut value, Op::Max).map(|()| value[0] as usize)
        };
        // PEs may be different programs. Their segments then differ, so all allocate the largest.
        let mut overlays = Vec::new();
        for index in 0..greatest(variables.len())? {
            let own = variables.get(index).cloned().unwrap_or_default();
            let region = HostWindow::new(world, DType::U8.into(), greatest(own.len())?, 1)?;
            if !own.is_empty() {
                // SAFETY: the pages are the program's, and it is not to write them during this call.
                let overlay = unsafe { region.window.overlay(own.clone()) }?;
                let region = HostWindow { start: own.start, bytes: own.len(), ..region };
                overlays.push((overlay, region.register()));
            }
        }
        world.barrier().map(|()| Self { _overlays: overlays, constants })
    }

    #[cold]
    pub fn is_constant(&self, address: *const c_void, bytes: usize) -> bool {
        self.constants
            .iter()
            .any(|range| range.contains(&address.addr()) && bytes <= range.end - address.addr())
    }

    /// Serves a get from the local copy, if `source` is read-only data.
    ///
    /// # Safety
    ///
    /// `target` must have room for `bytes`.
    #[cold]
    pub unsafe fn read_constant(
        &self,
        target: *mut c_void,
        source: *const c_void,
        bytes: usize,
    ) -> Option<()> {
        // SAFETY: the source is mapped, and the caller guarantees the target.
        (self.is_constant(source, bytes) && !target.is_null())
            .then(|| unsafe { target.copy_from(source, bytes) })
    }
}

/// The executable's writable pages, and its parts that never change.
fn segments() -> (Vec<Range<usize>>, Vec<Range<usize>>) {
    /// The first object that is listed is the executable.
    unsafe extern "C" fn first(object: *mut dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: `found` is the place below.
        unsafe { found.cast::<dl_phdr_info>().write(*object) };
        1
    }
    // SAFETY: the callback fills `program`, whose headers stay mapped for good.
    let (base, headers, page) = unsafe {
        let mut program: dl_phdr_info = std::mem::zeroed();
        libc::dl_iterate_phdr(Some(first), (&raw mut program).cast());
        let headers = std::slice::from_raw_parts(program.dlpi_phdr, program.dlpi_phnum.into());
        (program.dlpi_addr, headers, libc::sysconf(libc::_SC_PAGESIZE) as usize)
    };
    let having = |kind, flags| {
        let chosen = headers
            .iter()
            .filter(move |header| header.p_type == kind && header.p_flags & PF_W == flags);
        chosen.map(move |header| {
            (base + header.p_vaddr) as usize..(base + header.p_vaddr + header.p_memsz) as usize
        })
    };
    // The loader has made the start of the writable part read-only, in whole pages.
    let relocated =
        having(PT_GNU_RELRO, 0).chain(having(PT_GNU_RELRO, PF_W)).next().unwrap_or_default();
    let pages = having(PT_LOAD, PF_W).filter_map(|Range { start, end }| {
        let start = if relocated.contains(&start) { relocated.end } else { start };
        (start < end).then(|| start / page * page..end.next_multiple_of(page))
    });
    (pages.collect(), having(PT_LOAD, 0).collect())
}
