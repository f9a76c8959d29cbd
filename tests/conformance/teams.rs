//! Teams.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use symcoll::{Op, Result, Team};

use crate::collectives::few_random_calls;
use crate::repeats;
use crate::support::oracle::Arena;
use crate::support::random::{Dice, MOST_BYTES};

#[track_caller]
fn has_members(team: Option<Team>, world: &Team, members: &[usize]) -> Result<()> {
    assert_eq!(
        team.as_ref().map(|team| team.rank()),
        members.iter().position(|&rank| rank == world.rank())
    );
    let Some(team) = team else { return Ok(()) };
    let mut gathered = vec![0; team.size()];
    team.allgather(&[world.rank() as u32], &mut gathered)?;
    assert!(gathered.iter().map(|&rank| rank as usize).eq(team.world_ranks()));
    assert_eq!(team.world_ranks(), members);
    team.close()
}

pub fn splits(world: &Team) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let those =
        |belongs: &dyn Fn(usize) -> bool| Vec::from_iter((0..size).filter(|&rank| belongs(rank)));
    let reversed = |ranks: Vec<usize>| Vec::from_iter(ranks.into_iter().rev());
    has_members(
        Some(world.split(rank % 2, -(rank as i64))?),
        world,
        &reversed(those(&|peer| peer % 2 == rank % 2)),
    )?;
    let (row, column) = world.split_2d(4)?;
    has_members(Some(row.split(0, 0)?), world, &those(&|peer| peer / 4 == rank / 4))?;
    has_members(Some(column), world, &those(&|peer| peer % 4 == rank % 4))?;
    has_members(
        world.split_strided(size - 1, -2, size.div_ceil(2))?,
        world,
        &reversed(those(&|peer| peer % 2 != size % 2)),
    )?;
    let list = Vec::from_iter([4, 0, 3].into_iter().filter(|&rank| rank < size));
    has_members(world.subteam(&list)?, world, &list)?;
    let among = list.contains(&rank).then(|| world.subteam_among(&list, 9)).transpose()?;
    has_members(among, world, &list)?;
    has_members(world.subteam(&[])?, world, &[])
}

/// Overlapping teams allocate and communicate at once, each on its own thread.
pub fn concurrent_teams(world: &Team) -> Result<()> {
    let (row, column) = world.split_2d(2)?;
    let teams = [row, column, world.split(0, -(world.rank() as i64))?];
    std::thread::scope(|scope| {
        let threads = teams.map(|team| scope.spawn(move || few_random_calls(&team)));
        few_random_calls(world)?;
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Random calls on random teams, each blocking or not as each rank pleases.
pub fn random_teams(world: &Team) -> Result<()> {
    let teams = [
        Some(world.split(0, 0)?),
        Some(world.split(world.rank() % 2, 0)?),
        world.subteam(&[3, 1, 0])?,
    ];
    // All memory is the world's, which every team must recognise.
    let arena = || Ok(Arc::new(Mutex::new(Arena::new(world, MOST_BYTES * world.size())?)));
    let arenas = [arena()?, arena()?, arena()?];
    let (mut dice, mut requests) = (Dice::new(7, world.rank()), VecDeque::new());
    for _ in 0..repeats(40_000) {
        let (choice, (mut spec, placement)) = (dice.shared.usize(..3), dice.call(world.size()));
        let Some(team) = &teams[choice] else { continue };
        spec.root %= team.size();
        let arena = Arc::clone(&arenas[choice]);
        let call = move |team: &Team| arena.lock().unwrap().run(team, spec, placement).map(drop);
        if dice.own.bool() {
            requests.push_back(team.start(call));
        } else {
            // This takes no arena, and waits for the started calls that do.
            team.start(|_| Ok(())).wait().and_then(|()| call(team))?;
        }
        if requests.len() > 8 {
            requests.swap_remove_back(dice.own.usize(..8)).unwrap().wait()?;
        }
        dice.dawdle();
    }
    requests.into_iter().try_for_each(|request| request.wait())
}

pub fn teams_are_cheap(world: &Team) -> Result<()> {
    let descriptors =
        || std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let before = descriptors().count();
    let teams = (0..64).map(|key| world.split(0, key)).collect::<Result<Vec<_>>>()?;
    let mut data = vec![1u8; 1 << 20];
    teams.iter().try_for_each(|team| team.allreduce_in_place(&mut data, Op::Max))?;
    assert_eq!(descriptors().count(), before);

    let is_heap = |path: &std::path::PathBuf| {
        path.read_link().is_ok_and(|file| file.to_string_lossy().contains("memfd:symcoll"))
    };
    let blocks = std::os::unix::fs::MetadataExt::blocks(
        &descriptors().find(is_heap).unwrap().metadata().unwrap(),
    );
    let per_rank = blocks * 512 / world.size() as u64;
    assert!((32 << 20..=66 << 20).contains(&per_rank), "{per_rank} bytes");
    world.barrier()
}
