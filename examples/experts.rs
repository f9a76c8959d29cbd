//! Mixture-of-experts dispatch and combine, with one expert on each rank.
//!
//! With collectives, ranks exchange their counts, then the tokens, and only then compute. With
//! one-sided calls, `fetch_add` reserves room at an expert, `put_signal` sends a batch there, and
//! `wait_until_some` hands the expert each batch as it lands.

mod stopwatch;

use symcoll::{Cmp, Result, Signal, Signals, Team, Window};

const TOKENS: usize = 256;
const WIDTH: usize = 512;

fn expert(number: usize, tokens: &mut [f32]) {
    tokens.iter_mut().for_each(|value| *value = (*value * (number + 2) as f32).sqrt());
}

/// This rank's tokens, sorted by expert. Those for expert `e` are at `bounds[e]..bounds[e + 1]`.
struct Routed {
    tokens: Vec<f32>,
    bounds: Vec<usize>,
}

impl Routed {
    fn new(rank: usize, experts: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        let choices = Vec::from_iter((0..TOKENS).map(|_| random.usize(..experts)));
        let before = |expert| WIDTH * choices.iter().filter(|&&choice| choice < expert).count();
        let tokens = (0..TOKENS * WIDTH).map(|_| random.f32()).collect();
        Self { tokens, bounds: (0..=experts).map(before).collect() }
    }

    fn batch(&self, expert: usize) -> std::ops::Range<usize> {
        self.bounds[expert]..self.bounds[expert + 1]
    }
}

fn with_collectives(
    team: &Team,
    routed: &Routed,
    work: &mut [f32],
    result: &mut [f32],
) -> Result<()> {
    let sent = Vec::from_iter((0..team.size()).map(|expert| routed.batch(expert).len()));
    let mut received = sent.clone();
    team.alltoall_in_place::<u64>(bytemuck::cast_slice_mut(&mut received))?;
    let work = &mut work[..received.iter().sum()];
    team.alltoallv(&routed.tokens, work, &sent, &received)?;
    expert(team.rank(), work);
    team.alltoallv(work, result, &received, &sent)
}

/// The windows of the one-sided version. A fast rank may start the next round while an expert is
/// still in this one, so even and odd rounds use different halves of the inbox.
struct Exchange {
    inbox: Window<f32>,
    /// How much of each half has been reserved.
    reserved: Window<u64>,
    /// By sender: where its batch is in the inbox, its length, and where the sender wants it back.
    labels: Window<u64>,
    /// By sender: the latest round whose batch has arrived in the inbox.
    dispatched: Signals,
    /// By expert: the latest round whose results have arrived in the outbox.
    returned: Signals,
    /// This rank's tokens, as the experts send them back.
    outbox: Window<f32>,
}

impl Exchange {
    fn new(team: &Team) -> Result<Self> {
        Ok(Self {
            inbox: team.window(2 * team.size() * TOKENS * WIDTH)?,
            reserved: team.window(2)?,
            labels: team.window(3 * team.size())?,
            dispatched: team.signals(team.size())?,
            returned: team.signals(team.size())?,
            outbox: team.window(TOKENS * WIDTH)?,
        })
    }

    fn run(
        &self,
        team: &Team,
        round: u64,
        routed: &Routed,
        work: &mut [f32],
        result: &mut [f32],
    ) -> Result<()> {
        let (me, size, half) = (team.rank(), team.size(), round as usize % 2);
        let (done, peers) = (Signal::Set(round), (me + 1..me + size).map(|peer| peer % size));
        for peer in peers {
            let batch = routed.batch(peer);
            let slot = team.atomic(self.reserved.at(half), peer).fetch_add(batch.len() as u64)?;
            let start = half * self.inbox.len() / 2 + slot as usize;
            let label = [start, batch.len(), batch.start].map(|word| word as u64);
            team.put(&self.labels, 3 * me, &label, peer)?;
            let tokens = &routed.tokens[batch];
            team.put_signal(&self.inbox, start, tokens, self.dispatched.at(me), done, peer)?;
        }

        // This rank's own tokens need not travel.
        result[routed.batch(me)].copy_from_slice(&routed.tokens[routed.batch(me)]);
        expert(me, &mut result[routed.batch(me)]);

        on_arrival(&self.dispatched, me, round, |sender| {
            let mut label = [0; 3];
            self.labels.read(3 * sender, &mut label)?;
            let [start, length, home] = label.map(|word| word as usize);
            self.inbox.read(start, &mut work[..length])?;
            expert(me, &mut work[..length]);
            team.put_signal(&self.outbox, home, &work[..length], self.returned.at(me), done, sender)
        })?;
        team.atomic(self.reserved.at(half), me).store(0)?;
        on_arrival(&self.returned, me, round, |expert| {
            self.outbox.read(routed.bounds[expert], &mut result[routed.batch(expert)])
        })
    }
}

/// Calls `handle` with each other rank, as its signal reaches `round`.
fn on_arrival(
    signals: &Signals,
    me: usize,
    round: u64,
    mut handle: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let mut handled = Vec::from_iter((0..signals.len()).map(|rank| rank == me));
    while handled.contains(&false) {
        for rank in signals.all().excluding(&handled).wait_until_some(Cmp::Ge, round)? {
            handle(rank)?;
            handled[rank] = true;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let world = symcoll::init()?;
    let routed = Routed::new(world.rank(), world.size());
    let mut expected = routed.tokens.clone();
    (0..world.size()).for_each(|number| expert(number, &mut expected[routed.batch(number)]));

    let (mut work, exchange) =
        (world.buffer(world.size() * TOKENS * WIDTH)?, Exchange::new(&world)?);
    stopwatch::time(&world, "collectives", &expected, |_, result| {
        with_collectives(&world, &routed, &mut work, result)
    })?;
    stopwatch::time(&world, "one-sided", &expected, |round, result| {
        exchange.run(&world, round, &routed, &mut work, result)
    })?;
    world.close()
}
