//! A view needs nothing but its own `View` to get a tab, a key and a selection.

use crossterm::event::KeyCode;

use super::*;
use crate::ui::keys::SECTIONS;
use crate::ui::state::{ListRow, View};
use crate::ui::theme::plain;
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::row;

const RANKS: View =
    View { rows, has_content: |app| app.snapshot.ranks.len() > 1, ..View::new("Ranks", '0', draw) };

fn rows(snapshot: &Snapshot) -> Vec<ListRow> {
    let ids = snapshot.ranks.iter().map(|rank| rank.rank.to_string());
    ids.map(|id| ListRow { id, module: Some("lm_head".into()) }).collect()
}

fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let rank = app.snapshot.ranks[app.cursor().at()].rank;
    area.paint(screen, [row![plain(format!("rank {rank} is selected"))]]);
}

#[test]
fn an_added_view_has_a_tab_a_key_and_a_selection_that_follows_its_row() {
    let mut screen = Screen::new(Snapshot::default());
    screen.app =
        App::new(Origin::Live, Role::Owner, &[View { name: "First", key: '1', ..RANKS }, RANKS]);
    let with_ranks = |ranks: &[u32]| Snapshot {
        ranks: ranks.iter().copied().map(fixture::rank).collect(),
        ..fixture::engine()
    };
    screen.show(with_ranks(&[0])).lacks("Ranks");
    screen.show(with_ranks(&[0, 1, 2])).line_with("0 Ranks");
    screen.press("0j").line_with("rank 1 is selected");
    screen.show(with_ranks(&[3, 2, 1])).line_with("rank 1 is selected");
    assert_eq!(screen.press("\t").app.view.name, "First");
    assert_eq!(screen.press("0\r").selected(), "lm_head");
    assert!(screen.app.detail);
}

#[test]
fn a_views_key_does_nothing_else() {
    let bindings = SECTIONS.iter().flat_map(|section| section.bindings);
    let keys: Vec<_> = bindings.flat_map(|binding| binding.keys(views::VIEWS)).collect();
    for view in views::VIEWS {
        let uses = keys.iter().filter(|(key, _)| *key == KeyCode::Char(view.key));
        assert_eq!(uses.count(), 1, "the key of {}", view.name);
    }
}
