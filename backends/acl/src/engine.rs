//! Runs one rank's calls on a team of NPUs.

use std::sync::{Arc, Mutex};

use symcoll_collectives::select::Table;
use symcoll_core::{Result, lock};
use symcoll_device::calls::OneSided;
use symcoll_device::{
    AllocationGuard, Engine, Heap, Host, Launch, MAX_RANKS, Operation, Stream, StreamInner, Target,
};

use crate::executor::{self, CollectiveState};
use crate::host_copier::HostCopier;
use crate::proxy::Proxy;
use crate::reducer::Reducer;
use crate::{Exclusively, Npu, one_sided, probe, staging};

/// Bytes that an NPU copies in the time that one more synchronisation takes.
const SYNC_COST: usize = 512 << 10;

/// One rank's state in a team of NPUs. Its device must be idle when it is dropped.
pub struct NpuEngine {
    npu: &'static Npu,
    proxy: Proxy,
    state: Mutex<CollectiveState>,
    table: Table,
    operations: Vec<Operation>,
    _staging: AllocationGuard,
}

impl NpuEngine {
    /// Allocates staging memory in `heap`, and starts the proxy thread. This is a collective call.
    pub fn new(
        npu: &'static Npu,
        host: &dyn Host,
        heap: &mut Heap,
        exclusively: Exclusively,
    ) -> Result<Self> {
        let ((staging, _staging), group) = (heap.staging(host, staging::STAGING)?, host.group());
        let (flags, size, job) = (staging[group.rank()], group.size(), group.job());
        let start = || {
            let (stream, mut reducer) = (Stream::new(npu)?, Reducer::new(npu)?);
            npu.stop_on_failure(stream.inner())?;
            let reductions = probe::run(npu, &mut reducer, &stream, size.min(MAX_RANKS))?;
            let operations = operations(&reductions);
            let state = CollectiveState::new(reducer, reductions, staging, job.settings.first_call);
            stream.upload(flags, bytemuck::cast_slice(&[state.signalled; staging::FLAG_WORDS]))?;
            let host_copier = HostCopier::new(npu, Arc::clone(group), exclusively)?;
            let proxy = Proxy::start(npu, host_copier, flags, &stream)?;
            let table = Table::with_sync_cost(SYNC_COST, staging::CHUNK, job.platform.forced, size);
            Ok(Self { npu, proxy, state: Mutex::new(state), table, operations, _staging })
        };
        host.agree(start())
    }
}

impl Engine for NpuEngine {
    fn collective(&self, launch: &Launch) -> Result<()> {
        let (state, plan) = (&mut *lock(&self.state), self.table.plan(launch.call));
        self.npu
            .queue(launch.stream, |queue| executor::run(launch, plan, state, &self.proxy, queue))
    }

    fn one_sided(&self, call: &OneSided, _: Target, stream: &Stream) -> Result<()> {
        self.npu.queue(stream, |queue| one_sided::enqueue(call, &self.proxy, queue))
    }

    fn check(&self) -> Result<()> {
        self.proxy.group.check().map_err(|halted| self.proxy.group.error(halted))
    }

    fn operations(&self) -> Vec<Operation> {
        self.operations.clone()
    }
}

/// Lists which calls the device runs itself, given the results of the probe.
fn operations(reductions: &[probe::Reduction]) -> Vec<Operation> {
    let mut all = vec![("collectives that only copy".into(), true)];
    for of_one_type in reductions.chunk_by(|one, other| one.0 == other.0) {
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
