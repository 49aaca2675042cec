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

const MOST_GPU_TRACKS: usize = 32;
const THREAD_ID_STRIDE: u64 = 100_000;

/// `spans` holds what each rank has sent as `Event::Trace`.
pub fn write_trace(
    path: &Path,
    spans: &BTreeMap<u32, Vec<TraceSpan>>,
    profile: &Profile,
) -> Result<(), Failure> {
    let offsets = profile.clock_offsets();
    let offset = |rank| offsets.get(&rank).copied().unwrap_or(0);
    let mut tracks = Vec::new();
    for (&rank, own) in spans {
        let (on_gpu, on_host): (Vec<_>, Vec<_>) = own.iter().partition(|span| span.on_gpu);
        tracks.push((rank, 0, nested(on_host, offset(rank))));
        let streams = side_by_side(on_gpu, offset(rank));
        tracks.extend((1..).zip(streams).map(|(number, track)| (rank, number, track)));
    }
    // Microseconds since 1970 would lose their fractions in a double.
    let origin = tracks.iter().filter_map(|(.., track)| Some(track.first()?.0)).min().unwrap_or(0);
    let events = tracks.iter().flat_map(|&(rank, number, ref track)| {
        // A viewer needs a thread's id to be unique over all processes.
        let tid = u64::from(rank) + number * THREAD_ID_STRIDE;
        let slices = track.iter().map(move |&(start, end, span)| {
            json!({
                "ph": "X", "pid": rank, "tid": tid,
                "name": printable(module_name(&span.name)),
                "cat": span.phase.map_or("step", |phase| phase.name()),
                "ts": (start - origin) as f64 / 1e3, "dur": (end - start) as f64 / 1e3,
            })
        });
        let label = move |(name, args): (&str, Value)| {
            json!({"ph": "M", "pid": rank, "tid": tid, "name": name, "args": args})
        };
        labels(rank, number, profile).into_iter().map(label).chain(slices)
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

/// Track 0 is the host's, and names the process.
fn labels(rank: u32, track: u64, profile: &Profile) -> Vec<(&'static str, Value)> {
    if track > 0 {
        let name = if track == 1 { "GPU".into() } else { format!("GPU, overlapping {track}") };
        return vec![("thread_name", json!({"name": name}))];
    }
    let place = profile.hello(rank).map(|hello| {
        let (run, RankCoords { pipeline, data, tensor, context, expert }) =
            (&profile.run, hello.coords);
        let axes = [
            ("stage", pipeline, run.stages),
            ("replica", data, run.replicas),
            ("tensor", tensor, run.tensor),
            ("context", context, run.context),
            ("expert", expert, run.expert),
        ];
        let known = axes.iter().filter(|(.., size)| size.is_some());
        let axes: String = known.map(|(name, index, _)| format!("{name} {index}, ")).collect();
        format!(" ({axes}{})", printable(&hello.host))
    });
    vec![
        ("process_name", json!({"name": format!("rank {rank}{}", place.unwrap_or_default())})),
        ("process_sort_index", json!({"sort_index": rank})),
        ("thread_name", json!({"name": "training"})),
    ]
}

/// Spans, each with its start and end on the supervisor's clock.
type Track<'a> = Vec<(u64, u64, &'a TraceSpan)>;

fn in_order<'a>(spans: impl IntoIterator<Item = &'a TraceSpan>, offset_ns: i64) -> Track<'a> {
    let placed = spans.into_iter().map(|span| {
        let start = span.start_ns.saturating_add_signed(offset_ns);
        (start, start.saturating_add(span.time_ns), span)
    });
    let mut track: Track = placed.collect();
    track.sort_by_key(|&(start, end, span)| (start, Reverse(end), span.phase.is_some()));
    track
}

/// Kernels of different streams overlap without nesting, so each goes on the first free track.
fn side_by_side(kernels: Vec<&TraceSpan>, offset_ns: i64) -> Vec<Track<'_>> {
    let mut tracks: Vec<Track> = Vec::new();
    for kernel in in_order(kernels, offset_ns) {
        let is_free = |track: &Track| track.last().is_none_or(|last| last.1 <= kernel.0);
        let free = tracks.iter().position(is_free).unwrap_or(tracks.len().min(MOST_GPU_TRACKS - 1));
        tracks.resize_with(tracks.len().max(free + 1), Vec::new);
        tracks[free].push(kernel);
    }
    tracks
}

/// The spans, outer ones first. Viewers drop spans that overlap without
/// nesting, which two readings of a clock can cause, so the overlap is cut off.
fn nested<'a>(spans: impl IntoIterator<Item = &'a TraceSpan>, offset_ns: i64) -> Track<'a> {
    let mut lane = in_order(spans, offset_ns);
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
        let spans = [(0, 100), (60, 40), (98, 100), (110, 20)]
            .map(|(start_ns, time_ns)| TraceSpan { start_ns, time_ns, ..TraceSpan::default() });
        let bounds: Vec<_> =
            nested(&spans, 0).iter().map(|&(start, end, _)| (start, end)).collect();
        assert_eq!(bounds, [(0, 98), (60, 98), (98, 198), (110, 130)]);
    }

    #[test]
    fn kernels_have_tracks_of_their_own_and_keep_their_length() {
        let spans = [(0, 100, false), (50, 100, true), (120, 40, true), (150, 10, true)];
        let spans = spans.map(|(start, length, on_gpu): (u64, u64, _)| TraceSpan {
            start_ns: 1000 * start,
            time_ns: 1000 * length,
            on_gpu,
            ..TraceSpan::default()
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        write_trace(file.path(), &[(1, spans.into())].into(), &Job::new(1, 2).profile).unwrap();
        let trace: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
        let slices = trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["ph"] == "X");
        let slices = slices.map(|e| format!("{} {} {}", e["pid"], e["tid"], e["dur"]));
        let expected = ["1 1 100.0", "1 100001 100.0", "1 100001 10.0", "1 200001 40.0"];
        assert_eq!(slices.collect::<Vec<_>>(), expected);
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
            on_gpu: false,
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
