//! `cargo test --release --lib screen_benchmark -- --ignored --nocapture`

use std::time::Instant;

use ratatui::backend::CrosstermBackend;
use ratatui::layout::Rect;
use ratatui::{Terminal, TerminalOptions, Viewport};

use super::fixture;
use crate::client::feed::{Origin, Update};
use crate::profile::synthetic::Job;
use crate::profile::{Profile, RankRow, Snapshot, stats};
use crate::ui::keyboard::Decoder;
use crate::ui::state::{App, Role};
use crate::ui::views;

const FRAMES: usize = 30;
/// The keys that lead to each scene from the one before, and keys to time in it.
const SCENES: [(&str, &str, &str); 10] = [
    ("modules, all unfolded", "+++++", "jG-+g"),
    ("modules, ranked by self time", "xs", "sssss/mlp\x1b"),
    ("modules against a baseline", "xssssbs", "jxxk"),
    ("detail of the root", "bg\r", "jk"),
    ("hooks", "2", "Gssss/mlp\x1b"),
    ("hooks, ranked by cost", "s", "Gg"),
    ("timeline", "3", "G+l-g"),
    ("memory", "4", "Gg"),
    ("metrics", "5", "rr"),
    ("log", "7", "kG"),
];

#[test]
#[ignore = "a benchmark: run it in release mode"]
fn screen_benchmark() {
    println!("At 160×48, in ms. A frame takes in a new snapshot, draws it and encodes the output.");
    let modules = fixture::modules(1111);
    let mut tree = Snapshot { hooks: fixture::hooks(&modules), modules, ..fixture::engine() };
    measure("10,004 modules", || {
        tree.step += 1;
        tree.modules
            .iter_mut()
            .for_each(|module| module.time_ns.as_mut().unwrap().forward += 99_999);
        tree.clone()
    });

    let mut job = Job::new(4, 128);
    let (mut replayed, mut folds) = (Profile::default(), Vec::new());
    measure("a stream of 512 ranks", || {
        job.train(1, |rank, sample| {
            let RankRow { timeline, phases, bytes, .. } = fixture::rank(rank);
            (sample.spans, sample.phases, sample.bytes) = (timeline.unwrap().spans, phases, bytes);
        });
        let start = Instant::now();
        job.records.drain(..).for_each(|record| replayed.apply(&record));
        let snapshot = replayed.snapshot();
        folds.push(start.elapsed().as_secs_f64() * 1e3);
        snapshot
    });
    let fold = stats::median(folds).unwrap();
    println!("Folding one step of that stream into a snapshot, in the supervisor: {fold:.2}");
}

fn measure(title: &str, mut make: impl FnMut() -> Snapshot) {
    let mut next = || Update::Snapshot(make().into());
    println!("\n{title:30} {:>12} {:>12} {:>12}", "median frame", "worst frame", "worst key");
    let (mut app, area) =
        (App::new(Origin::Live, Role::Owner, views::VIEWS), Rect::new(0, 0, 160, 48));
    app.receive(next());
    app.resize(views::tree_rows(area));
    let options = TerminalOptions { viewport: Viewport::Fixed(area) };
    let mut terminal =
        Terminal::with_options(CrosstermBackend::new(std::io::sink()), options).unwrap();
    for (scene, lead, keys) in SCENES {
        Decoder::default().keys(lead.as_bytes()).into_iter().for_each(|key| app.take(key));
        let mut timed = |change: &mut dyn FnMut(&mut App)| {
            let start = Instant::now();
            change(&mut app);
            terminal.draw(|frame| views::draw(&app, frame.buffer_mut(), true)).unwrap();
            start.elapsed().as_secs_f64() * 1e3
        };
        let frames = [(); FRAMES].map(|()| {
            let mut update = Some(next());
            timed(&mut |app| app.receive(update.take().unwrap()))
        });
        let keys = Decoder::default().keys(keys.as_bytes());
        let key = keys.into_iter().map(|key| timed(&mut |app| app.take(key))).fold(0.0, f64::max);
        let (median, worst) =
            (stats::median(frames).unwrap(), frames.into_iter().fold(0.0, f64::max));
        println!("{scene:30} {median:12.2} {worst:12.2} {key:12.2}");
    }
}
