//! No size, key or figure breaks the screen.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratatui::layout::Rect;
use ratatui::style::Color;
use serde_json::Value;

use super::{Screen, fixture};
use crate::client::feed::Origin;
use crate::profile::Snapshot;

const KEYS: &str = "1234567890CK\t\r\r\x1b\x1b jjjkhlgG+-/sSxbrfadmNAuFpnciw?q[]{}<>*é注\x7f";

#[derive(Clone, Debug)]
enum Event {
    Key(char),
    Resize(u16, u16),
    Show(usize),
}

/// The fixture with every count replaced, and all free text made awkward.
fn distorted(mut snapshot: Snapshot, count: u64) -> Snapshot {
    fn distort(value: &mut Value, key: &str, count: u64) {
        let small = [
            "rank",
            "pid",
            "stage",
            "stages",
            "replica",
            "replicas",
            "threads",
            "count",
            "micro_batch",
            "micro_batches",
            "ranks",
            "tensor",
            "line",
            "compiles",
        ];
        match value {
            Value::Number(_) if small.contains(&key) => *value = count.min(u32::MAX.into()).into(),
            Value::Number(_) => *value = count.into(),
            Value::String(text)
                if [
                    "type", "name", "message", "text", "model", "host", "reason", "before",
                    "group", "function",
                ]
                .contains(&key) =>
            {
                *text = "\x1b]0;注意\u{7}\n\u{202e}e\u{301}👩‍🔬 ".repeat(9);
            }
            Value::Array(items) => items.iter_mut().for_each(|item| distort(item, key, count)),
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(key, item)| distort(item, key, count))
            }
            _ => {}
        }
    }
    snapshot.modules[0].numerics = Some(fixture::numerics());
    let mut value = serde_json::to_value(snapshot).unwrap();
    distort(&mut value, "", count);
    serde_json::from_value(value).unwrap()
}

static SNAPSHOTS: std::sync::LazyLock<[Snapshot; 9]> = std::sync::LazyLock::new(|| {
    let mut disordered = fixture::engine();
    disordered.modules.reverse();
    disordered.modules.extend(fixture::modules(1).into_iter().skip(3));
    [
        fixture::engine(),
        fixture::python(),
        Snapshot::default(),
        disordered,
        distorted(fixture::engine(), 0),
        distorted(fixture::engine(), u64::MAX),
        fixture::compiled(),
        distorted(fixture::compiled(), 0),
        distorted(fixture::compiled(), u64::MAX),
    ]
});

fn check(screen: &mut Screen) {
    for cell in screen.draw(true).content {
        assert!(!cell.symbol().contains(|c: char| c.is_control() || c == '\u{202e}'), "{cell:?}");
        assert_eq!(cell.bg, Color::Reset);
    }
}

#[test]
fn every_view_survives_every_snapshot_at_awkward_sizes() {
    for snapshot in SNAPSHOTS.iter() {
        let mut screen = Screen::new(snapshot.clone());
        for keys in [
            "b1", "\r", "2", "3", "4", "5", "r", "6", "7", "8", "0", "\r", "C", "?", "\x1bA",
            "\x1bi", "\x1bq",
        ] {
            screen.press(keys);
            for (width, height) in [(0, 0), (1, 1), (3, 40), (12, 7), (122, 9), (160, 48)] {
                screen.area = Rect::new(0, 0, width, height);
                check(&mut screen);
            }
        }
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => proptest::sample::select(Vec::from_iter(KEYS.chars())).prop_map(Event::Key),
        1 => (0..170u16, 0..52u16).prop_map(|(width, height)| Event::Resize(width, height)),
        1 => (0..9usize).prop_map(Event::Show),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_sequence_of_keys_sizes_and_snapshots_is_survived(
        origin in proptest::sample::select(vec![Origin::Live, Origin::Live, Origin::Recording, Origin::Snapshot]),
        events in proptest::collection::vec(event(), 0..60),
    ) {
        let mut screen = Screen::of(origin, SNAPSHOTS[0].clone(), 80, 24);
        for event in events {
            match event {
                Event::Key(key) => _ = screen.press(&key.to_string()),
                Event::Resize(width, height) => screen.area = Rect::new(0, 0, width, height),
                Event::Show(index) => _ = screen.show(SNAPSHOTS[index].clone()),
            }
            check(&mut screen);
            let outline = &screen.app.outline;
            prop_assert_eq!(outline.selected().is_none(), outline.rows.is_empty());
        }
    }
}
