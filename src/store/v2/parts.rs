//! How a keyframe stores each part of the reducer's state.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Failure;
use crate::profile;
use crate::protocol::{
    Activity, Cause, CollectiveTraffic, Exit, Heartbeats, Passes, Phase, Span, State, Step,
};

/// Declares stored types, each with conversions to and from the reducer's type of the same name. A
/// field converts with `Into`, or with the function after `=>`. If the reducer's type changes, this
/// stops compiling, and the format stays as it was.
macro_rules! stored {
    ($($name:ident { $($field:ident: $type:ty $(=> $convert:ident)?,)* })*) => {$(
        #[derive(Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($field: $type,)*
        }
        stored!(profile::$name => $name { $($field $($convert)?,)* });
        stored!($name => profile::$name { $($field $($convert)?,)* });
    )*};
    ($from:ty => $to:ty { $($field:ident $($convert:ident)?,)* }) => {
        impl From<$from> for $to {
            fn from(it: $from) -> Self {
                Self { $($field: stored!(it.$field $(, $convert)?),)* }
            }
        }
    };
    ($value:expr, $convert:ident) => { $convert($value) };
    ($value:expr) => { $value.into() };
}

fn items<L: FromIterator<B> + IntoIterator<Item = B>, B>(
    list: impl IntoIterator<Item: Into<B>>,
) -> L {
    list.into_iter().map(Into::into).collect()
}

fn values<K: Ord, A: Into<B>, B>(map: BTreeMap<K, A>) -> BTreeMap<K, B> {
    map.into_iter().map(|(key, value)| (key, value.into())).collect()
}

stored! {
    Counts {
        step: u64,
        modules: Vec<(u32, Option<u64>, Option<Passes>)>,
        lower_bounds: Vec<u32>,
    }
    Window {
        timed: Vec<u32>,
        ticks: VecDeque<Tick> => items,
        settled: bool,
        outdated: Vec<usize>,
        outdated_for_any: usize,
    }
    Tick {
        step: u64,
        start_ns: u64,
        time_ns: u64,
        phases: BTreeMap<Phase, u64>,
        spans: Vec<Span>,
        work: Option<Passes>,
        lower_bound: bool,
        collectives: Vec<CollectiveTraffic>,
        hook_ns: BTreeMap<Arc<str>, u64> => items,
        times: Vec<[u64; 3]>,
    }
    Timings {
        blocks: VecDeque<Block> => items,
        seen: u64,
    }
    Block {
        steps: u64,
        time_ns: u64,
        phases: BTreeMap<Phase, u64>,
    }
    Totals {
        slowest: Option<Step>,
        second_slowest_ns: u64,
        steps: u64,
        steps_with_phases: u64,
        time: Moments,
        phases: BTreeMap<Phase, Moments> => values,
    }
    Moments {
        sum: f64,
        squares: f64,
    }
    Liveness {
        processes: BTreeMap<u32, Process> => values,
        tick_ns: u64,
        heartbeats: Heartbeats,
        step: u64,
        step_began_ns: u64,
        last_reported_step: u64,
        recent_step_ns: Vec<u64>,
        rank_vanished: bool,
    }
    Process {
        connected: bool,
        heard_ns: Option<u64>,
        state: State,
        done: bool,
        step: u64,
        activity: Option<Activity>,
        output: Vec<String>,
        cause: Option<Cause>,
        failure: Option<Failure>,
        exit: Option<Exit>,
        ended_ns: Option<u64>,
    }
}
