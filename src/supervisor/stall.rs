//! Tells from heartbeats which rank is late, and who waits for it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::protocol::{Activity, Event, Finding, State};
use crate::units;

pub const KIND: &str = "stall";
/// How far past its usual time a step may go, on top of a quarter of that time.
const GRACE: Duration = Duration::from_secs(3);
/// Ten heartbeats.
const SILENCE: Duration = Duration::from_secs(2);
/// A standing finding gets fresh figures this often.
const REFRESH: Duration = Duration::from_secs(5);
const MOST_NAMED: usize = 8;

pub struct StallWatch {
    ranks: BTreeMap<u32, Heartbeat>,
    /// The furthest step that any rank has begun.
    step: u64,
    step_began: Instant,
    recent: VecDeque<Duration>,
    last_reported: u64,
    last_check: Instant,
    /// A rank has vanished: that is no stall, though its peers now wait for each other.
    broken: bool,
    /// The ranks in the standing findings, and when those were raised.
    raised: Option<(Vec<Option<u32>>, Instant)>,
}

struct Heartbeat {
    heard: Instant,
    state: State,
    /// `None` for a source that sends no heartbeats, whose silence means nothing.
    activity: Option<Activity>,
}

impl StallWatch {
    pub fn new(now: Instant) -> Self {
        Self {
            ranks: BTreeMap::new(),
            step: 0,
            step_began: now,
            recent: VecDeque::new(),
            last_reported: 0,
            last_check: now,
            broken: false,
            raised: None,
        }
    }

    pub fn observe(&mut self, rank: u32, event: &Event, now: Instant) {
        let fresh = Heartbeat { heard: now, state: State::Loading, activity: None };
        let heartbeat = self.ranks.entry(rank).or_insert(fresh);
        heartbeat.heard = now;
        match event {
            // A job that restarts its ranks counts its steps anew.
            Event::Hello(_) => (self.broken, self.step, self.last_reported) = (false, 0, 0),
            Event::Status(status) => heartbeat.state = status.state,
            Event::Done | Event::Failed(_) => heartbeat.state = State::Finished,
            Event::Activity(activity) => {
                heartbeat.activity = Some(activity.clone());
                self.begin(activity.step, now);
            }
            Event::Report(report) => {
                if let Some(step) = report.steps.last().filter(|s| s.step > self.last_reported) {
                    self.last_reported = step.step;
                    self.recent.truncate(14);
                    self.recent.push_front(Duration::from_nanos(step.time_ns));
                    self.begin(step.step.saturating_add(1), now);
                }
            }
            _ => {}
        }
    }

    pub fn forget(&mut self, rank: u32) {
        let heartbeat = self.ranks.remove(&rank);
        self.broken |= heartbeat.is_some_and(|heartbeat| heartbeat.state != State::Finished);
    }

    /// The findings to raise or clear. To be called several times a second.
    pub fn check(&mut self, now: Instant) -> Vec<Event> {
        if self.broken {
            return Vec::new();
        }
        // After a gap of its own, as with Ctrl-Z, the supervisor cannot tell who else had one.
        let blind = now - std::mem::replace(&mut self.last_check, now) > SILENCE;
        if blind || self.ranks.values().any(|heartbeat| heartbeat.state != State::Training) {
            self.step_began = now;
        }
        let late = self.late(now);
        let mut events = Vec::new();
        match &self.raised {
            Some((ranks, at)) if *ranks == late && now - *at < REFRESH => return events,
            Some((ranks, _)) if *ranks != late => events.push(Event::Cleared { kind: KIND.into() }),
            _ => {}
        }
        events.extend(late.iter().map(|rank| Event::Finding(self.finding(*rank, now))));
        self.raised = (!late.is_empty()).then_some((late, now));
        events
    }

    fn begin(&mut self, step: u64, now: Instant) {
        if step > self.step {
            (self.step, self.step_began) = (step, now);
        }
    }

    fn usual(&self) -> Option<Duration> {
        let mut times: Vec<_> = self.recent.iter().copied().collect();
        times.sort();
        times.get(times.len() / 2).copied()
    }

    /// `None` stands for all of them, waiting for each other.
    fn late(&self, now: Instant) -> Vec<Option<u32>> {
        let usual = self.usual();
        if now - self.step_began < usual.unwrap_or_default() * 5 / 4 + GRACE {
            return Vec::new();
        }
        let those = |test: &dyn Fn(&Heartbeat) -> bool| -> Vec<_> {
            let found = self.ranks.iter().filter(|(_, heartbeat)| test(heartbeat));
            found.map(|(rank, _)| Some(*rank)).take(MOST_NAMED).collect()
        };
        let silent = those(&|heartbeat| heartbeat.is_silent(now));
        if !silent.is_empty() || usual.is_none() || those(&|p| p.waiting().is_some()).is_empty() {
            return silent;
        }
        let busy = those(&|heartbeat| heartbeat.waiting().is_none());
        if busy.is_empty() { vec![None] } else { busy }
    }

    fn finding(&self, rank: Option<u32>, now: Instant) -> Finding {
        let time = |time: Duration| units::duration(time.as_nanos() as u64);
        let heartbeat = rank.and_then(|rank| Some((rank, self.ranks.get(&rank)?)));
        let module =
            heartbeat.and_then(|(_, heartbeat)| heartbeat.activity.as_ref()?.module.clone());
        let (cause, remedy) = match heartbeat {
            Some((rank, heartbeat)) if heartbeat.is_silent(now) => (
                format!("rank {rank} has been silent for {}", time(now - heartbeat.heard)),
                "see whether its process is stopped or swapping, or its host is cut off",
            ),
            Some((rank, _)) => (
                format!("rank {rank} is still computing or reading data"),
                "look for another load on its cores, GPU or disk",
            ),
            None => ("every rank waits for another".into(), "check the network between the hosts"),
        };
        let usual =
            self.usual().map_or(String::new(), |usual| format!(" (usually {})", time(usual)));
        let message = format!(
            "{cause}: step {} has taken {}{usual}{}",
            self.step,
            time(now - self.step_began),
            self.waiters(now)
        );
        Finding { kind: KIND.into(), module, rank, message, remedy: Some(remedy.into()) }
    }

    /// `; rank 0 waits in gather; ranks 2, 3 wait in receive`.
    fn waiters(&self, now: Instant) -> String {
        let mut by_operation = BTreeMap::<_, Vec<_>>::new();
        for (rank, heartbeat) in
            self.ranks.iter().filter(|(_, heartbeat)| !heartbeat.is_silent(now))
        {
            if let Some(operation) = heartbeat.waiting() {
                by_operation.entry(operation).or_default().push(rank.to_string());
            }
        }
        let clause = |(operation, ranks): (&str, Vec<String>)| match ranks.len() {
            1 => format!("; rank {} waits in {operation}", ranks[0]),
            ..=MOST_NAMED => format!("; ranks {} wait in {operation}", ranks.join(", ")),
            many => format!("; {many} ranks wait in {operation}"),
        };
        by_operation.into_iter().map(clause).collect()
    }
}

impl Heartbeat {
    fn is_silent(&self, now: Instant) -> bool {
        self.activity.is_some() && now - self.heard > SILENCE
    }

    fn waiting(&self) -> Option<&str> {
        self.activity.as_ref()?.waiting.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Report, Status, Step};

    const SILENT: &str = "silent";
    const BUSY: &str = "busy";

    struct Scene {
        watch: StallWatch,
        now: Instant,
    }

    impl Scene {
        /// Three ranks that have finished step 4.
        fn new(state: State, step_seconds: u64) -> Self {
            let now = Instant::now();
            let mut scene = Self { watch: StallWatch::new(now), now };
            let step = Step { step: 4, time_ns: step_seconds * 1_000_000_000, ..Step::default() };
            let report = Report { steps: vec![step], ..Report::default() };
            for rank in 0..3 {
                scene.watch.observe(
                    rank,
                    &Event::Status(Status { state, ..Status::default() }),
                    now,
                );
                scene.watch.observe(rank, &Event::Report(Box::new(report.clone())), now);
            }
            scene.pass(1, 5, [BUSY; 3]);
            scene
        }

        fn pass(&mut self, seconds: u32, step: u64, doing: [&str; 3]) -> Vec<Event> {
            let mut events = Vec::new();
            for _ in 0..seconds * 5 {
                self.now += Duration::from_millis(200);
                for (rank, doing) in (0..).zip(doing).filter(|(_, doing)| *doing != SILENT) {
                    let waiting = (doing != BUSY).then(|| doing.into());
                    let activity = Activity { step, module: Some("h.1".into()), waiting };
                    self.watch.observe(rank, &Event::Activity(activity), self.now);
                }
                events.extend(self.watch.check(self.now));
            }
            events
        }
    }

    fn only_finding(events: &[Event]) -> &Finding {
        let [Event::Finding(finding)] = events else { panic!("{events:?}") };
        finding
    }

    #[test]
    fn a_silent_rank_is_named_with_its_waiters_and_cleared() {
        let mut scene = Scene::new(State::Training, 1);
        let events = scene.pass(5, 5, ["gather", SILENT, "receive"]);
        let finding = only_finding(&events);
        assert_eq!((finding.rank, finding.module.as_deref()), (Some(1), Some("h.1")));
        assert!(finding.message.ends_with("rank 0 waits in gather; rank 2 waits in receive"));
        assert_eq!(scene.pass(1, 6, [BUSY; 3]), [Event::Cleared { kind: KIND.into() }]);
    }

    #[test]
    fn a_busy_rank_is_late_only_past_the_usual_time_and_if_awaited() {
        let mut scene = Scene::new(State::Training, 20);
        assert_eq!(scene.pass(25, 5, ["reduce", "reduce", BUSY]), []);
        let events = scene.pass(4, 5, ["reduce", "reduce", BUSY]);
        assert_eq!(only_finding(&events).rank, Some(2));
        assert!(only_finding(&events).message.ends_with("ranks 0, 1 wait in reduce"));
        assert_eq!(Scene::new(State::Training, 1).pass(60, 5, [BUSY; 3]), []);
    }

    #[test]
    fn ranks_that_all_wait_blame_nobody() {
        let events = Scene::new(State::Training, 1).pass(5, 5, ["reduce"; 3]);
        assert_eq!(only_finding(&events).rank, None);
    }

    #[test]
    fn the_peers_of_a_dead_rank_are_not_said_to_wait_for_each_other() {
        let mut scene = Scene::new(State::Training, 1);
        scene.watch.forget(2);
        assert_eq!(scene.pass(60, 5, ["reduce", "reduce", SILENT]), []);
    }

    #[test]
    fn nothing_stalls_outside_training_or_while_the_supervisor_sleeps() {
        for state in [State::Loading, State::Paused, State::Saving, State::Generating] {
            assert_eq!(Scene::new(state, 1).pass(60, 5, ["gather", SILENT, BUSY]), []);
        }
        let mut scene = Scene::new(State::Training, 1);
        scene.now += Duration::from_secs(600);
        assert_eq!(scene.pass(1, 5, [SILENT; 3]), []);
    }
}
