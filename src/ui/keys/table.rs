//! Every key, with where it works and what it needs.

use crossterm::event::KeyCode::{self, *};

use super::Action::{self, *};
use super::RunAction;
use super::binding::{Binding, CTRL_C, Section};
use super::conditions::*;
use crate::ui::state::{App, Motion};

const SIDEWAYS: &[(KeyCode, Action)] = &[
    (Left, Sideways(false)),
    (Right, Sideways(true)),
    (Char('h'), Sideways(false)),
    (Char('l'), Sideways(true)),
];
const DEPTH: &[(KeyCode, Action)] = &[(Char('+'), Deeper(true)), (Char('-'), Deeper(false))];
const PAGES: &[(KeyCode, Action)] =
    &[(PageUp, Move(Motion::PageBack)), (PageDown, Move(Motion::PageForward))];

#[rustfmt::skip]
pub const SECTIONS: &[Section] = &[
    Section { title: "Moving", bindings: &[
        key(SCROLLABLE, "Move or scroll", &[
            (Up, Move(Motion::Back)), (Down, Move(Motion::Forward)),
            (Char('k'), Move(Motion::Back)), (Char('j'), Move(Motion::Forward)),
        ]),
        key(SCROLLABLE, "Move by a page", PAGES),
        key(SCROLLABLE, "Go to the first or last row", &[
            (Char('g'), Move(Motion::First)), (Char('G'), Move(Motion::Last)),
            (Home, Move(Motion::First)), (End, Move(Motion::Last)),
        ]),
        key(VIEWS, "Next or previous view", &[(Tab, NextView(true)), (BackTab, NextView(false))]),
        key(VIEWS, "Go to a view", &[]),
        key(|app| MODULE(app) && !app.detail, "Open the selected module's detail", &[(Enter, Open)]).hint("detail", 5),
        key(INSIDE, "Go back, or clear the filter", &[(Esc, Back)]).hint("back", 8),
        key(DETAIL, "In a detail: previous or next module", SIDEWAYS).hint("module", 6),
    ]},
    Section { title: "Hooks and parameters", bindings: &[
        key(HOOKS, "In Hooks: switch the selected hook", &[(Char(' '), Run(RunAction::ToggleHook))])
            .needs(|app| app.takes("detach")).hint("toggle", 8),
        key(MODULE, "Attach flops and time, here and below", &[(Char('a'), Run(RunAction::Attach))])
            .needs(ANY_KIND).hint("attach", 6),
        key(MODULE, "Detach user hooks, here and below", &[(Char('d'), Run(RunAction::Detach))])
            .needs(|app| app.takes("detach")).hint("detach", 6),
        key(MODULE, "Memory hook on or off, here and below", &[(Char('m'), Run(RunAction::Probe("memory")))])
            .needs(|app| app.attaches("memory")).hint("memory", 2),
        key(MODULE, "Numerics hook on or off, here and below", &[(Char('N'), Run(RunAction::Probe("numerics")))])
            .needs(|app| app.attaches("numerics")).hint("numerics", 2),
        key(MODULE, "Kernels hook on or off, here and below", &[(Char('K'), Run(RunAction::Probe("kernels")))])
            .needs(|app| app.attaches("kernels")).hint("kernels", 1),
        key(VIEWS, "Choose a kind of hook and a pattern", &[(Char('A'), Run(RunAction::Choose))])
            .needs(ANY_KIND).hint("add hook", 2),
        key(HOOKS, "In Hooks: unshard or reshard ZeRO-3", &[(Char('u'), Run(RunAction::Shard))])
            .needs(|app| app.takes("unshard")).hint("unshard", 7),
        key(FIGURES, "Freeze or unfreeze its parameters", &[(Char('F'), Run(RunAction::Freeze))])
            .needs(|app| app.takes("freeze")).hint("freeze", 1),
    ]},
    Section { title: "Looking", bindings: &[
        key(TREE, "Fold or unfold", SIDEWAYS),
        key(TREE, "Switch the selected fold", &[(Char(' '), Fold)]),
        key(TREE, "Show one level more or less", DEPTH).hint("depth", 1),
        key(FILTERABLE, "Filter by text or pattern", &[(Char('/'), Filter)]).hint("filter", 5),
        key(SORTABLE, "Sort by the next column; reverse", &[(Char('s'), Sort), (Char('S'), Reverse)])
            .hint("sort", 5),
        key(FIGURES, "Self or inclusive figures", &[(Char('x'), SelfFigures)]).hint("self", 3),
        key(FIGURES, "Mark a baseline to compare with", &[(Char('b'), Baseline)])
            .needs(STREAM).hint("baseline", 3),
        key(TIMELINE, "In Timeline: zoom", DEPTH).hint("zoom", 7),
        key(TIMELINE, "In Timeline: earlier or later", SIDEWAYS).hint("pan", 7),
        key(METRICS, "In Metrics: recent steps or whole run", &[(Char('r'), WholeRun)])
            .hint("whole run", 8),
        key(VIEWS, "Freeze the view; training goes on", &[(Char('f'), FreezeView)])
            .needs(LIVE).hint("hold", 1),
    ]},
    Section { title: "Recordings", bindings: &[
        key(VIEWS, "One frame back or on", &[
            (Char('['), Seek(Motion::Back)), (Char(']'), Seek(Motion::Forward)), (Char('n'), Seek(Motion::Forward)),
        ]).needs(REPLAY).hint("step", 8),
        key(VIEWS, "A tenth back or on", &[(Char('{'), Seek(Motion::PageBack)), (Char('}'), Seek(Motion::PageForward))])
            .needs(REPLAY).hint("jump", 4),
        key(VIEWS, "First or last frame", &[(Char('<'), Seek(Motion::First)), (Char('>'), Seek(Motion::Last))])
            .needs(REPLAY).hint("ends", 3),
        key(VIEWS, "Play or pause", &[(Char('p'), Play)]).needs(REPLAY).hint("play", 7),
    ]},
    Section { title: "The run", bindings: &[
        key(VIEWS, "Write snapshot-STEP.json", &[(Char('w'), Run(RunAction::Write))])
            .needs(STREAM).hint("snapshot", 4),
        key(VIEWS, "Pause or resume training", &[(Char('p'), Run(RunAction::Pause))])
            .needs(|app| app.takes("pause")).hint("pause", 4),
        key(VIEWS, "Take one step, then pause", &[(Char('n'), Run(RunAction::Step))])
            .needs(|app| app.takes("step")).hint("step", 0),
        key(VIEWS, "Generate text from the live model", &[(Char('i'), Run(RunAction::Generate))])
            .needs(|app| app.takes("generate")).hint("generate", 2),
        key(VIEWS, "Save a checkpoint", &[(Char('c'), Run(RunAction::Checkpoint))])
            .needs(|app| app.takes("checkpoint")).hint("checkpoint", 0),
        key(VIEWS, "Write trace-STEP.json for Perfetto", &[(Char('t'), Run(RunAction::Trace))])
            .needs(|app| app.takes("trace")).hint("trace", 0),
        key(VIEWS, "Show these keys", &[(Char('?'), Help)]).hint("help", 9),
        key(VIEWS, "Quit", &[(Char('q'), Quit)]).hint("quit", 9),
        key(|_| true, "Stop a run started here; twice: at once", &[(CTRL_C, Run(RunAction::Interrupt))]),
    ]},
    Section { title: "Dialogs", bindings: &[
        key(QUIT, "On quitting: stop training", &[(Char('s'), Run(RunAction::Stop))])
            .needs(App::is_running).hint("stop", 9),
        key(QUIT, "On quitting: leave it running", &[(Char('l'), Leave), (Char('q'), Leave)])
            .needs(LIVE).hint("leave it running", 9),
        key(FORM, "Confirm", &[(Enter, Run(RunAction::Submit))]).hint("confirm", 9),
        key(FIELDS, "Next or previous field; ← → choose", &[
            (Tab, Focus(true)), (Down, Focus(true)), (BackTab, Focus(false)), (Up, Focus(false)),
        ]).needs(LIVE).hint("next field", 8),
        key(SAMPLES, "Scroll generated text", PAGES).needs(|app| app.takes("generate")).hint("scroll", 5),
        key(HELP, "Close the help", &[(Char('?'), Back), (Char('q'), Back)]),
        key(|app| !VIEWS(app), "Close any dialog", &[(Esc, Back)]).hint("close", 9),
    ]},
];

const fn key(
    context: Condition,
    help: &'static str,
    keys: &'static [(KeyCode, Action)],
) -> Binding {
    Binding { keys, help, context, need: |_| true, hint: None }
}

impl Binding {
    const fn needs(self, need: Condition) -> Self {
        Self { need, ..self }
    }

    const fn hint(self, word: &'static str, priority: u8) -> Self {
        Self { hint: Some((word, priority)), ..self }
    }
}
