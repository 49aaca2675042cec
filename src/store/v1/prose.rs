//! A recording of format 1 may hold findings as their sources worded them, in the place of facts.

use serde::Deserialize;

use crate::protocol::Finding;

const FINDINGS_OF_A_KIND: usize = 32;
const FINDINGS: usize = 256;

/// The worded findings in a keyframe.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ProseFindings {
    /// The findings, each with the rank that sent it.
    pub raised: Vec<(Option<u32>, Finding)>,
}

#[derive(Deserialize)]
pub struct ProseRecord {
    rank: Option<u32>,
    event: ProseEvent,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ProseEvent {
    Finding(Box<Finding>),
    Cleared { kind: String },
}

impl ProseFindings {
    pub fn apply(&mut self, ProseRecord { rank, event }: ProseRecord) {
        let raised = &mut self.raised;
        match event {
            ProseEvent::Cleared { kind } => {
                raised.retain(|(by, it)| *by != rank || it.kind != kind)
            }
            ProseEvent::Finding(new) => {
                let of_kind = raised.iter().filter(|(_, old)| old.kind == new.kind).count();
                if let Some(old) = raised.iter_mut().find(|(_, old)| old.subject() == new.subject())
                {
                    *old = (rank, *new);
                } else if of_kind < FINDINGS_OF_A_KIND && raised.len() < FINDINGS {
                    raised.push((rank, *new));
                }
            }
        }
    }
}
