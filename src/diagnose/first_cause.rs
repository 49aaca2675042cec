//! Which process of a Python job ended first and of its own accord. The others only echo it.

use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

use crate::profile::Profile;
use crate::protocol::{Ending, Exit};

/// A process is found gone up to this long after it has died.
const DELAY_NS: u64 = 300_000_000;
/// A loader notices a dead worker within this time.
const WORKER_NOTICED_NS: u64 = 15_000_000_000;

pub enum FirstCause<'a> {
    Died(&'a Ending),
    /// The first rank ended well, and a collective of the second failed for want of it.
    Left(&'a Ending, &'a Ending),
}

pub fn first_cause(profile: &Profile) -> Option<FirstCause<'_>> {
    let endings = profile.health.endings();
    let failed: Vec<_> = endings.iter().filter(|it| !it.is_worker && has_failed(it)).collect();
    let is_first_gone = |it: &Ending| {
        let is_later = |other: &&Ending| gone_ns(other) > gone_ns(it) || is_terminated(other);
        failed.iter().filter(|other| (other.rank, other.pid) != (it.rank, it.pid)).all(is_later)
    };
    let is_own = |it: &&Ending| !lost_peer(it) && (!is_terminated(it) || is_first_gone(it));
    let Some(first) = failed.iter().copied().filter(is_own).min_by_key(|it| time_ns(it)) else {
        let waiter = failed.iter().filter(|it| lost_peer(it) && !it.after_stop);
        let waiter = waiter.min_by_key(|it| time_ns(it))?;
        let left = left_early(profile).find(|it| gone_ns(it) <= gone_ns(waiter));
        return Some(left.map_or(FirstCause::Died(waiter), |left| FirstCause::Left(left, waiter)));
    };
    let killed_it = |worker: &&Ending| {
        (worker.is_worker && worker.rank == first.rank && !is_terminated(worker))
            && matches!(worker.exit, Some(Exit::Signal(_) | Exit::OutOfMemory))
            && first.raised.is_some()
            && time_ns(first).checked_sub(time_ns(worker)).is_some_and(|it| it < WORKER_NOTICED_NS)
    };
    Some(FirstCause::Died(endings.iter().find(killed_it).unwrap_or(first)))
}

/// The ranks that have ended without a failure.
pub fn left_early(profile: &Profile) -> impl Iterator<Item = &Ending> {
    let endings = profile.health.endings().iter();
    endings.filter(|it| !it.is_worker && !it.after_stop && !has_failed(it))
}

fn has_failed(ending: &Ending) -> bool {
    match ending.exit {
        Some(Exit::Code(0) | Exit::Signal(SIGINT)) => false,
        Some(Exit::Signal(SIGTERM | SIGHUP | SIGQUIT | SIGKILL) | Exit::Unreachable) => {
            !ending.after_stop
        }
        Some(exit @ Exit::Code(code)) if ending.raised.is_none() && ending.after_stop => {
            code != 1 && !exit.is_orderly()
        }
        Some(_) => true,
        None => ending.raised.is_some(),
    }
}

/// A launcher sends SIGTERM to the other ranks once one has failed.
fn is_terminated(ending: &Ending) -> bool {
    ending.exit == Some(Exit::Signal(SIGTERM))
}

fn lost_peer(ending: &Ending) -> bool {
    ending.raised.as_ref().is_some_and(|raised| raised.lost_peer)
}

fn gone_ns(ending: &Ending) -> u64 {
    ending.gone_ns.unwrap_or(u64::MAX)
}

fn time_ns(ending: &Ending) -> u64 {
    match &ending.raised {
        Some(raised) => raised.at_ns,
        None if is_terminated(ending) => gone_ns(ending).saturating_add(DELAY_NS),
        None => gone_ns(ending).saturating_sub(DELAY_NS),
    }
}
