//! A step's segments as spans: coarse ones for the Timeline view, nested ones for a trace.

use super::segments::{Attribution, Segment, Timeline};
use crate::engine::nn::Tree;
use crate::protocol::{Span, TraceSpan};

/// A span shorter than the step's time divided by this is merged, since no screen could show it.
const RESOLUTION: u64 = 1000;

pub fn lane(timeline: &Timeline) -> Vec<Span> {
    let shortest = timeline.time_ns() / RESOLUTION;
    let mut spans: Vec<Span> = Vec::new();
    let key = |segment: &Segment| (segment.attribution.phase, segment.attribution.micro_batch);
    for run in timeline.segments.chunk_by(|a, b| key(a) == key(b)) {
        let (phase, micro_batch) = key(&run[0]);
        let time_ns = run.iter().map(|segment| segment.time_ns).sum();
        let continues = |last: &Span| (last.phase, last.micro_batch) == (phase, micro_batch);
        match spans.last_mut() {
            Some(last) if time_ns < shortest || continues(last) => last.time_ns += time_ns,
            _ => spans.push(Span { phase, micro_batch, start_ns: run[0].start_ns, time_ns }),
        }
    }
    spans
}

pub fn trace(timeline: &Timeline, tree: &Tree, step: u64) -> Vec<TraceSpan> {
    let span = |name, phase, start_ns: u64| TraceSpan {
        name,
        phase,
        start_ns: timeline.start_unix_ns + start_ns,
        ..TraceSpan::default()
    };
    let mut spans =
        vec![TraceSpan { time_ns: timeline.time_ns(), ..span(format!("step {step}"), None, 0) }];
    // The spans that are open, outermost first: the phase's, which has no node, then the modules'.
    let mut open: Vec<(Attribution, usize)> = Vec::new();
    for segment in &timeline.segments {
        let (phase, micro_batch) = (segment.attribution.phase, segment.attribution.micro_batch);
        let modules = segment.attribution.module.into_iter().flat_map(|node| tree.lineage(node));
        // The root's span would only repeat the phase's.
        let mut wanted: Vec<_> = modules.map(|node| Some(node).filter(|&node| node != 0)).collect();
        if wanted.is_empty() {
            wanted.push(None);
        }
        for (depth, node) in wanted.iter().rev().copied().enumerate() {
            let attribution = Attribution::new(phase, micro_batch, node);
            if open.get(depth).is_none_or(|held| held.0 != attribution) {
                let name = match (node, micro_batch) {
                    (Some(node), _) => tree.nodes[node].path.clone(),
                    (None, Some(micro_batch)) => format!("{} {micro_batch}", phase.name()),
                    (None, None) => phase.name().into(),
                };
                open.truncate(depth);
                open.push((attribution, spans.len()));
                spans.push(span(name, Some(phase), segment.start_ns));
            }
            spans[open[depth].1].time_ns += segment.time_ns;
        }
        open.truncate(wanted.len());
    }
    spans
}
