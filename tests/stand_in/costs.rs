//! The runtime calls and bytes of each collective, which `docs/npu.md` quotes.

use symcoll::{Collective, DType, Op};

use crate::support::job::Launch;
use crate::{count, join};

const RANKS: usize = 8;
/// Bytes in the larger of a call's two buffers.
const BYTES: usize = 16 << 20;

#[test]
fn the_documented_costs_are_true() {
    let mut job = Launch::new(RANKS).start(|| {
        let world = symcoll::init()?;
        let team = join(&world)?;
        let (stream, op, block) = (team.stream()?, Op::Sum, BYTES / RANKS);
        let symmetric = [team.symmetric(DType::U8, BYTES)?, team.symmetric(DType::U8, BYTES)?];
        let private = [team.private(DType::U8, BYTES)?, team.private(DType::U8, BYTES)?];
        // The last figure is the fewest eighths that the mean rank must move between devices.
        let calls = [
            (Collective::Allreduce(op), DType::F32, [BYTES; 2], 14),
            (Collective::Allreduce(op), DType::BF16, [BYTES; 2], 14),
            (Collective::ReduceScatter(op), DType::F32, [BYTES, block], 7),
            (Collective::Allgather, DType::F32, [block, BYTES], 7),
            (Collective::Alltoall, DType::F32, [BYTES; 2], 7),
            (Collective::Broadcast { root: 0 }, DType::F32, [BYTES; 2], 7),
        ];
        let mut table = String::new();
        for (collective, dtype, lengths, least) in calls {
            table += &format!("| {} {dtype} | {:.2} |", collective.kind(), f64::from(least) / 8.0);
            for arrays in [&symmetric, &private] {
                let [input, output] =
                    [0, 1].map(|index| arrays[index].slice(0..lengths[index])?.cast(dtype));
                let figures =
                    || ["tasks", "peer_bytes", "local_bytes"].map(|what| count(what) as f64);
                let before = figures();
                team.collective(collective, input?, Some(output?), &stream)?;
                team.synchronize(&stream)?;
                let mut mean: [f64; 3] =
                    std::array::from_fn(|index| figures()[index] - before[index]);
                world.allreduce_in_place(&mut mean, Op::Avg)?;
                table += &format!(
                    " {:.0} | {:.2} | {:.2} |",
                    mean[0],
                    mean[1] / BYTES as f64,
                    mean[2] / BYTES as f64
                );
            }
            table += "\n";
        }
        assert!(
            include_str!("../../docs/npu.md").contains(&table),
            "docs/npu.md should say\n{table}"
        );
        team.close(&stream)
    });
    job.succeeds_without(&[]);
}
