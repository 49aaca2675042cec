//! The conditions that several rows of the key table share.

use crate::client::feed::Origin;
use crate::ui::state::{App, Controls, Dialog};

pub type Condition = fn(&App) -> bool;

/// Any view with no dialog open.
pub const VIEWS: Condition = |app| app.dialog.is_none();
pub const TREE: Condition = |app| VIEWS(app) && app.shows_tree();
pub const DETAIL: Condition = |app| VIEWS(app) && app.detail;
pub const FIGURES: Condition = |app| TREE(app) || DETAIL(app);
pub const HOOKS: Condition = |app| VIEWS(app) && app.shows(Controls::Hooks);
pub const TIMELINE: Condition = |app| VIEWS(app) && app.shows(Controls::Timeline);
pub const METRICS: Condition = |app| VIEWS(app) && app.shows(Controls::Metrics);
pub const SORTABLE: Condition = |app| TREE(app) || HOOKS(app);
pub const FILTERABLE: Condition = |app| SORTABLE(app) || (VIEWS(app) && app.shows(Controls::Log));
/// Wherever a module is selected.
pub const MODULE: Condition = |app| VIEWS(app) && app.module().is_some();
/// Wherever there is something to go back from.
pub const INSIDE: Condition =
    |app| VIEWS(app) && (!app.shows(Controls::Modules) || !app.filter().is_empty());
pub const SCROLLABLE: Condition = |app| VIEWS(app) || HELP(app);

pub const HELP: Condition = |app| matches!(app.dialog, Some(Dialog::Help(_)));
pub const QUIT: Condition = |app| matches!(app.dialog, Some(Dialog::Quit));
pub const SAMPLES: Condition = |app| matches!(app.dialog, Some(Dialog::Generate));
pub const FIELDS: Condition = |app| SAMPLES(app) || matches!(app.dialog, Some(Dialog::Attach(_)));
pub const FORM: Condition = |app| FIELDS(app) || matches!(app.dialog, Some(Dialog::Filter(_)));

pub const ANY_KIND: Condition = |app| app.takes("attach") && !app.latest.kinds.is_empty();
pub const LIVE: Condition = |app| app.origin == Origin::Live;
pub const REPLAY: Condition = |app| app.origin == Origin::Recording;
pub const STREAM: Condition = |app| LIVE(app) || REPLAY(app);
