//! The backend that writes steps down instead of taking them.

use std::ops::Range;

use symcoll_core::steps::{Area, Combine, Extents, POSTED, Place, RUN_AHEAD, Stage, Steps};
use symcoll_core::{Cause, Halted};

use super::{Flaw, Scenario};

/// One step of one rank.
#[derive(Clone, Debug)]
pub enum Event {
    /// The caller fills its input, and makes its next call.
    Enter {
        extents: Extents,
        in_place: bool,
    },
    /// A pass over `bytes`, whose sources and then targets are `places` in the rank's list.
    /// In the body of an `each_arrival`, it is ordered only `after` that peer's signal.
    Combine {
        how: Combine,
        places: Range<u32>,
        sources: u16,
        after: Option<u16>,
        bytes: usize,
    },
    Signal(Stage),
    /// A wait for a stage of the call that is `back` before this one.
    Wait {
        ranks: Range<usize>,
        stage: Stage,
        back: usize,
    },
    /// A wait whose bodies, the passes that follow with an `after`, run as the ranks arrive.
    EachArrival {
        ranks: Range<usize>,
        stage: Stage,
    },
    /// The call reads what peers posted with their signatures.
    ReadPosts(Range<usize>),
    /// The call returns, and the caller reads its output.
    Return,
}

/// All the steps of one rank.
#[derive(Clone, Default)]
pub struct Script {
    pub events: Vec<Event>,
    pub places: Vec<Place>,
}

/// What a rank posts along with its signature.
#[derive(Clone, Default)]
struct Post {
    offered: Option<Vec<Area>>,
    notes: Vec<usize>,
}

struct Recorder<'a> {
    rank: usize,
    size: usize,
    is_symmetric: bool,
    extents: &'a Extents,
    script: &'a mut Script,
    post: Post,
    /// Every rank's post, which a first pass finds out. That pass ends at its first signal.
    posts: Option<&'a [Post]>,
    /// Every peer has been seen at this stage.
    reached: Stage,
    has_read_posts: bool,
    after: Option<u16>,
    problem: Option<String>,
}

impl Script {
    /// The scripts of `size` ranks that make `calls`.
    pub fn record(size: usize, calls: &[Scenario]) -> Result<Vec<Self>, Flaw> {
        let mut scripts = vec![Self::default(); size];
        for (index, scenario) in calls.iter().enumerate() {
            let first_pass = |rank| Self::default().add(scenario, rank, size, None);
            let posts = (0..size).map(first_pass).collect::<Result<Vec<_>, _>>()?;
            for (rank, script) in scripts.iter_mut().enumerate() {
                // A backend keeps this rule for all algorithms, and the packets rely on it.
                let room = Event::Wait { ranks: 0..size, stage: POSTED, back: RUN_AHEAD - 1 };
                script.events.extend((index >= RUN_AHEAD).then_some(room));
                script.add(scenario, rank, size, Some(&posts))?;
            }
        }
        Ok(scripts)
    }

    fn add(
        &mut self,
        scenario: &Scenario,
        rank: usize,
        size: usize,
        posts: Option<&[Post]>,
    ) -> Result<Post, Flaw> {
        scenario.with_call(rank, size, |call| {
            self.events
                .push(Event::Enter { extents: call.extents.clone(), in_place: call.in_place });
            let mut recorder = Recorder {
                rank,
                size,
                is_symmetric: scenario.is_symmetric(rank),
                extents: &call.extents,
                script: self,
                post: Post::default(),
                posts,
                reached: 0,
                has_read_posts: false,
                after: None,
                problem: None,
            };
            let _ = crate::run(&mut recorder, call, scenario.table(size).plan(call));
            recorder.script.events.push(Event::Return);
            match recorder.problem {
                Some(problem) => {
                    Err(Flaw::Wrong(format!("rank {rank} in {scenario:?}: {problem}")))
                }
                None => Ok(recorder.post),
            }
        })?
    }
}

impl Recorder<'_> {
    fn posts(&mut self) -> Result<&[Post], Halted> {
        if !std::mem::replace(&mut self.has_read_posts, true) {
            self.script.events.push(Event::ReadPosts(0..self.size));
        }
        self.posts.ok_or(Halted)
    }

    /// Notes a wait, and says whether it can hold this rank up at all.
    fn awaits(&mut self, ranks: &Range<usize>, stage: Stage) -> Result<bool, Halted> {
        self.posts.ok_or(Halted)?;
        let is_news = stage > self.reached && ranks.clone().any(|rank| rank != self.rank);
        if is_news && ranks.len() == self.size {
            self.reached = stage;
        }
        Ok(is_news)
    }

    fn admit(&mut self, place: Place) {
        let is_buffer = matches!(place.area, Area::Input | Area::Output);
        let is_offered = |posts: &[Post]| {
            posts[place.rank].offered.as_ref().is_some_and(|areas| areas.contains(&place.area))
        };
        if is_buffer && place.rank != self.rank && !self.posts.is_none_or(is_offered) {
            self.problem = Some(format!("{place:?} was not offered"));
        }
        self.script.places.push(place);
    }
}

impl Steps for Recorder<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn offer(&mut self, areas: &[Area]) -> bool {
        let is_empty = |area: &Area| match area {
            Area::Input => self.extents.input.is_empty(),
            _ => self.extents.output.is_empty(),
        };
        self.post.offered =
            (self.is_symmetric || areas.iter().all(is_empty)).then(|| areas.to_vec());
        self.post.offered.is_some()
    }

    fn accept_offers(&mut self) -> Result<bool, Halted> {
        Ok(self.posts()?.iter().all(|post| post.offered.is_some()))
    }

    fn note(&mut self, numbers: impl Iterator<Item = usize>) {
        self.post.notes = numbers.collect();
    }

    fn noted(&mut self, rank: usize, index: usize) -> Result<usize, Halted> {
        Ok(self.posts()?[rank].notes[index])
    }

    fn combine(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    ) {
        if bytes > 0 && self.posts.is_some() {
            let start = self.script.places.len();
            sources.into_iter().for_each(|place| self.admit(place));
            let sources = (self.script.places.len() - start) as u16;
            targets.into_iter().for_each(|place| self.admit(place));
            let places = start as u32..self.script.places.len() as u32;
            self.script.events.push(Event::Combine {
                how,
                places,
                sources,
                after: self.after,
                bytes,
            });
        }
    }

    fn signal(&mut self, stage: Stage) {
        self.script.events.push(Event::Signal(stage));
    }

    fn wait(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted> {
        if self.awaits(&ranks, stage)? {
            self.script.events.push(Event::Wait { ranks, stage, back: 0 });
        }
        Ok(())
    }

    fn each_arrival(
        &mut self,
        ranks: Range<usize>,
        stage: Stage,
        mut body: impl FnMut(&mut Self, usize),
    ) -> Result<(), Halted> {
        let is_news = self.awaits(&ranks, stage)?;
        self.script
            .events
            .extend(is_news.then(|| Event::EachArrival { ranks: ranks.clone(), stage }));
        let me = self.rank;
        for peer in ranks.filter(|&peer| peer != me) {
            self.after = is_news.then_some(peer as u16);
            body(self, peer);
        }
        self.after = None;
        Ok(())
    }

    fn fail(&mut self, cause: Cause) -> Halted {
        self.problem = Some(cause.to_string());
        Halted
    }
}
