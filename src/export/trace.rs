//! Chrome trace JSON, which Perfetto opens: one process for each rank, on one clock.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::grid::module_name;
use crate::error::Failure;
use crate::fs::write_atomically;
use crate::profile::Profile;
use crate::protocol::{RankCoords, TraceSpan};
use crate::text::printable;

/// `spans` holds what each rank has sent as `Event::Trace`.
pub fn write_trace(
    path: &Path,
    spans: &BTreeMap<u32, Vec<TraceSpan>>,
    profile: &Profile,
) -> Result<(), Failure> {
    let offsets = profile.clock_offsets();
    let offset = |rank| offsets.get(&rank).copied().unwrap_or(0);
    let lanes: Vec<_> =
        spans.iter().map(|(&rank, own)| (rank, nested(own, offset(rank)))).collect();
    // Microseconds since 1970 would lose their fractions in a double.
    let origin = lanes.iter().filter_map(|(_, lane)| Some(lane.first()?.0)).min().unwrap_or(0);
    let events = lanes.iter().flat_map(|(rank, lane)| {
        let slices = lane.iter().map(move |&(start, end, span)| {
            json!({
                "ph": "X", "pid": rank, "tid": rank,
                "name": printable(module_name(&span.name)),
                "cat": span.phase.map_or("step", |phase| phase.name()),
                "ts": (start - origin) as f64 / 1e3, "dur": (end - start) as f64 / 1e3,
            })
        });
        labels(*rank, profile).into_iter().chain(slices)
    });
    write_atomically(path, |file| {
        write!(file, r#"{{"displayTimeUnit":"ms","otherData":{{"start_ns":"{origin}"}},"#)?;
        write!(file, r#""traceEvents":["#)?;
        for (index, event) in events.enumerate() {
            write!(file, "{}\n{event}", if index > 0 { "," } else { "" })?;
        }
        writeln!(file, "\n]}}")
    })
}

fn labels(rank: u32, profile: &Profile) -> [Value; 3] {
    let place = profile.hello(rank).map(|hello| {
        let RankCoords { pipeline, data, .. } = hello.coords;
        format!(" (stage {pipeline}, replica {data}, {})", printable(&hello.host))
    });
    [
        ("process_name", json!({"name": format!("rank {rank}{}", place.unwrap_or_default())})),
        ("process_sort_index", json!({"sort_index": rank})),
        ("thread_name", json!({"name": "training"})),
    ]
    .map(|(name, args)| json!({"ph": "M", "pid": rank, "tid": rank, "name": name, "args": args}))
}

/// Each span with its start and end, outer ones first. Viewers drop spans that overlap without
/// nesting, which two readings of a clock can cause, so the overlap is cut off.
fn nested(spans: &[TraceSpan], offset_ns: i64) -> Vec<(u64, u64, &TraceSpan)> {
    let placed = spans.iter().map(|span| {
        let start = span.start_ns.saturating_add_signed(offset_ns);
        (start, start.saturating_add(span.time_ns), span)
    });
    let mut lane: Vec<_> = placed.collect();
    lane.sort_by_key(|&(start, end, span)| (start, Reverse(end), span.phase.is_some()));
    let mut open: Vec<usize> = Vec::new();
    for index in 0..lane.len() {
        let (start, end, _) = lane[index];
        let middle = start.midpoint(end);
        while let Some(earlier) = open.pop_if(|&mut outer| lane[outer].1 <= middle) {
            lane[earlier].1 = lane[earlier].1.min(start);
        }
        lane[index].1 = open.last().map_or(end, |&outer| lane[outer].1.min(end));
        open.push(index);
    }
    lane
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::synthetic::Job;
    use crate::protocol::{Event, Hello, Phase};

    #[test]
    fn a_step_that_starts_a_hair_early_is_not_taken_for_a_child() {
        let spans = [(0, 100), (60, 40), (98, 100), (110, 20)].map(|(start_ns, time_ns)| {
            TraceSpan { name: "".into(), phase: None, start_ns, time_ns }
        });
        let bounds: Vec<_> =
            nested(&spans, 0).iter().map(|&(start, end, _)| (start, end)).collect();
        assert_eq!(bounds, [(0, 98), (60, 98), (98, 198), (110, 130)]);
    }

    #[test]
    fn ranks_share_one_clock_and_spans_nest() {
        let mut job = Job::new(1, 2);
        let hello = job.profile.hello(1).unwrap().clone();
        let (now, ahead) = (job.at_ns, 5_000_000_000);
        job.send(1, Event::Hello(Hello { host: "far".into(), clock_ns: now + ahead, ..hello }));
        let span = |name: &str, phase, start_ns, time_ns| TraceSpan {
            name: name.into(),
            phase,
            start_ns,
            time_ns,
        };
        let step = |start| {
            let inner = span("h.0", Some(Phase::Forward), start + 1500, 9000);
            vec![inner, span("step 1", None, start, 10_000)]
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        let spans = [(0, step(now)), (1, step(now + ahead + 2000))].into();
        write_trace(file.path(), &spans, &job.profile).unwrap();

        let trace: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
        let slices = trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["ph"] == "X");
        let slices = slices.map(|e| format!("{} {} {} {}", e["pid"], e["name"], e["ts"], e["dur"]));
        let expected = [
            r#"0 "step 1" 0.0 10.0"#,
            r#"0 "h.0" 1.5 8.5"#,
            r#"1 "step 1" 2.0 10.0"#,
            r#"1 "h.0" 3.5 8.5"#,
        ];
        assert_eq!(slices.collect::<Vec<_>>(), expected);
    }
}
