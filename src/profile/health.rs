//! What is known of the job as a whole, beyond its ranks' figures.

use std::collections::BTreeMap;
use std::mem::discriminant;

use super::StackGroup;
use crate::protocol::{Ending, Excerpt, Fact, Finding, Frame, Host, Position};

const MOST_EXCERPTS: usize = 1000;
const MOST_PAST_FINDINGS: usize = 32;

#[derive(Clone, Default)]
pub struct Health {
    /// The launcher's facts, and those of ranks that have yet to connect: rank, time and fact.
    pub facts: Vec<(u32, u64, Fact)>,
    /// Where the ranks were at their last heartbeats.
    pub positions: Vec<Position>,
    /// The lines around each `FILE:LINE` that a fact has named.
    pub excerpts: BTreeMap<String, Excerpt>,
    pub past_findings: Vec<Finding>,
}

impl Health {
    pub(super) fn note(&mut self, rank: u32, at_ns: u64, fact: &Fact) {
        let is_alike =
            |it: &&mut (u32, u64, Fact)| it.0 == rank && discriminant(&it.2) == discriminant(fact);
        match self.facts.iter_mut().find(is_alike) {
            Some((.., old)) => *old = fact.clone(),
            None => self.facts.push((rank, at_ns, fact.clone())),
        }
    }

    pub(super) fn add_excerpt(&mut self, source: &str, excerpt: &Excerpt) {
        if self.excerpts.len() < MOST_EXCERPTS {
            self.excerpts.insert(source.into(), excerpt.clone());
        }
    }

    pub(super) fn add_past(&mut self, finding: &Finding) {
        self.past_findings.retain(|old| old.subject() != finding.subject());
        self.past_findings.insert(0, Finding { past: true, ..finding.clone() });
        self.past_findings.truncate(MOST_PAST_FINDINGS);
    }

    /// Where the ranks are if none of them has moved for some seconds, or else nothing.
    pub fn standstill(&self) -> &[Position] {
        self.facts
            .iter()
            .find_map(|(.., fact)| fact.try_as_standstill_ref())
            .map_or(&[], |list| list)
    }

    pub fn endings(&self) -> &[Ending] {
        self.facts.iter().find_map(|(.., fact)| fact.try_as_endings_ref()).map_or(&[], |list| list)
    }

    /// The hosts of a Python job that has several.
    pub fn hosts(&self) -> &[Host] {
        self.facts.iter().find_map(|(.., fact)| fact.try_as_hosts_ref()).map_or(&[], |list| list)
    }

    pub fn lost_hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts().iter().filter(|host| host.loss.is_some())
    }

    /// Groups the ranks that have equal stacks. Those that others wait for come first.
    pub(super) fn stacks(&self) -> Vec<StackGroup> {
        let positions = Some(self.standstill()).filter(|it| !it.is_empty());
        let mut groups = Vec::<StackGroup>::new();
        for position in positions.unwrap_or(&self.positions) {
            let group = self.group_of(position);
            let is_equal = |known: &&mut StackGroup| {
                (&known.frames, &known.point.module, &known.waiting, &known.workers)
                    == (&group.frames, &group.point.module, &group.waiting, &group.workers)
            };
            match groups.iter_mut().find(is_equal) {
                Some(known) => {
                    known.ranks.push(position.rank);
                    known.still_ns = known.still_ns.min(position.still_ns);
                }
                None => groups.push(group),
            }
        }
        groups
            .sort_by_key(|it| (it.waiting.is_some(), it.ranks.len(), it.point.is_in_every_step()));
        groups
    }

    fn group_of(&self, position: &Position) -> StackGroup {
        let waiting = position.waiting().map(|operation| match &position.collective {
            Some(it) => format!("{operation} #{} of group {}", it.sequence, it.group),
            None => operation.into(),
        });
        let stack = position.workers.first().map_or(&position.stack, |worker| &worker.stack);
        let excerpt = Frame::source_in(stack).and_then(|it| self.excerpts.get(&it.to_string()));
        StackGroup {
            ranks: vec![position.rank],
            point: position.point.clone(),
            waiting,
            still_ns: position.still_ns,
            frames: position.stack.clone(),
            code: excerpt.and_then(Excerpt::text).map(String::from),
            workers: position.workers.clone(),
            unreadable: position.unreadable.clone(),
        }
    }
}
