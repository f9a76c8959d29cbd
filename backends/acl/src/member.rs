//! One rank's side of a team of NPUs.

use std::sync::{Arc, Mutex};

use symcoll_core::{DType, OpKind, Result};
use symcoll_device::{Device, MAX_RANKS, Operation, StreamInner};
use symcoll_runtime::Group;

use crate::executor::CollectiveState;
use crate::host_copier::HostCopier;
use crate::proxy::Proxy;
use crate::reducer::Reducer;
use crate::{Exclusively, Npu, one_sided, probe, staging};

/// One rank's side of a team of NPUs. Its device must be idle when it is dropped.
pub struct Member {
    pub(crate) npu: &'static Npu,
    pub(crate) group: Arc<Group>,
    /// Each rank's staging memory, as mapped here.
    pub(crate) staging: [u64; MAX_RANKS],
    pub(crate) proxy: Proxy,
    pub(crate) state: Mutex<CollectiveState>,
    /// The reductions that the device has, and whether each is exact.
    pub(crate) reductions: Vec<(DType, OpKind, bool)>,
}

impl Member {
    /// Every member must have returned from this before any makes a call.
    pub fn new(
        npu: &'static Npu,
        group: Arc<Group>,
        staging: [u64; MAX_RANKS],
        exclusively: Exclusively,
    ) -> Result<Self> {
        let (stream, flags, mut reducer) =
            (npu.stream()?, staging[group.rank()], Reducer::new(npu)?);
        npu.stop_on_failure(&stream)?;
        let reductions = probe::run(npu, &mut reducer, &stream, group.size())?;
        let state = CollectiveState::new(reducer, group.job().settings.first_call);
        let start = [state.signalled; staging::FLAGS / size_of::<u64>()];
        stream.upload(flags, bytemuck::cast_slice(&start))?;
        let proxy = Proxy::start(
            npu,
            HostCopier::new(npu, Arc::clone(&group), exclusively)?,
            flags,
            &stream,
        )?;
        Ok(Self { npu, group, staging, proxy, state: Mutex::new(state), reductions })
    }

    /// Which calls the device does itself.
    pub fn operations(&self) -> Vec<Operation> {
        let mut all = vec![("collectives that only copy".into(), true)];
        for of_one_type in self.reductions.chunk_by(|one, other| one.0 == other.0) {
            for is_exact in [true, false] {
                let ops = of_one_type.iter().filter(|reduction| reduction.2 == is_exact);
                let ops = Vec::from_iter(ops.map(|reduction| reduction.1.to_string())).join(", ");
                all.extend(
                    (!ops.is_empty()).then(|| (format!("{} {ops}", of_one_type[0].0), is_exact)),
                );
            }
        }
        all.push(("reductions of other types".into(), false));
        all.extend(one_sided::OPERATIONS.map(|(name, is_native)| (name.into(), is_native)));
        all.into_iter().map(|(name, is_native)| Operation { name, is_native }).collect()
    }
}
