//! Every key, with where it works and what it needs.

use crossterm::event::KeyCode::{self, *};

use super::Action::{self, *};
use super::Need::{self, Kind, Verb};
use super::Place::{self, In};
use super::{Binding, CTRL_C, Errand, Section};
use crate::client::feed::Origin;
use crate::ui::state::{Motion, View};

const REPLAY: Need = Need::From(Origin::Recording);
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
        key(Place::Scrollable, "Move or scroll", &[
            (Up, Move(Motion::Back)), (Down, Move(Motion::Forward)),
            (Char('k'), Move(Motion::Back)), (Char('j'), Move(Motion::Forward)),
        ]),
        key(Place::Scrollable, "Move by a page", PAGES),
        key(Place::Scrollable, "Go to the first or last row", &[
            (Char('g'), Move(Motion::First)), (Char('G'), Move(Motion::Last)),
            (Home, Move(Motion::First)), (End, Move(Motion::Last)),
        ]),
        key(Place::Views, "Next or previous view", &[(Tab, NextView(true)), (BackTab, NextView(false))]),
        key(Place::Views, "Go to a view", &[
            (Char('1'), Show(View::Modules)), (Char('2'), Show(View::Hooks)),
            (Char('3'), Show(View::Timeline)), (Char('4'), Show(View::Memory)),
            (Char('5'), Show(View::Metrics)), (Char('6'), Show(View::Findings)),
            (Char('7'), Show(View::Log)), (Char('8'), Show(View::Config)),
        ]),
        key(Place::Openable, "Open the selected module's detail", &[(Enter, Open)]).hint("detail", 5),
        key(Place::Inside, "Go back, or clear the filter", &[(Esc, Back)]).hint("back", 8),
        key(Place::Detail, "In a detail: previous or next module", SIDEWAYS).hint("module", 6),
    ]},
    Section { title: "Hooks and parameters", bindings: &[
        key(In(View::Hooks), "In Hooks: switch the selected hook", &[(Char(' '), Run(Errand::ToggleHook))])
            .needs(Verb("detach")).hint("toggle", 8),
        key(Place::Module, "Attach flops and time, here and below", &[(Char('a'), Run(Errand::Attach))])
            .needs(Need::AnyKind).hint("attach", 6),
        key(Place::Module, "Detach user hooks, here and below", &[(Char('d'), Run(Errand::Detach))])
            .needs(Verb("detach")).hint("detach", 6),
        key(Place::Module, "Memory hook on or off, here and below", &[(Char('m'), Run(Errand::Probe("memory")))])
            .needs(Kind("memory")).hint("memory", 2),
        key(Place::Module, "Numerics hook on or off, here and below", &[(Char('N'), Run(Errand::Probe("numerics")))])
            .needs(Kind("numerics")).hint("numerics", 2),
        key(Place::Views, "Choose a kind of hook and a pattern", &[(Char('A'), Run(Errand::Choose))])
            .needs(Need::AnyKind).hint("add hook", 2),
        key(In(View::Hooks), "In Hooks: unshard or reshard ZeRO-3", &[(Char('u'), Run(Errand::Shard))])
            .needs(Verb("unshard")).hint("unshard", 7),
        key(Place::Figures, "Freeze or unfreeze its parameters", &[(Char('F'), Run(Errand::Freeze))])
            .needs(Verb("freeze")).hint("freeze", 1),
    ]},
    Section { title: "Looking", bindings: &[
        key(Place::Tree, "Fold or unfold", SIDEWAYS),
        key(Place::Tree, "Switch the selected fold", &[(Char(' '), Fold)]),
        key(Place::Tree, "Show one level more or less", DEPTH).hint("depth", 1),
        key(Place::Filterable, "Filter by text or pattern", &[(Char('/'), Filter)]).hint("filter", 5),
        key(Place::Sortable, "Sort by the next column; reverse", &[(Char('s'), Sort), (Char('S'), Reverse)])
            .hint("sort", 5),
        key(Place::Figures, "Self or inclusive figures", &[(Char('x'), SelfFigures)]).hint("self", 3),
        key(Place::Figures, "Mark a baseline to compare with", &[(Char('b'), Baseline)])
            .needs(Need::Stream).hint("baseline", 3),
        key(In(View::Timeline), "In Timeline: zoom", DEPTH).hint("zoom", 7),
        key(In(View::Timeline), "In Timeline: earlier or later", SIDEWAYS).hint("pan", 7),
        key(In(View::Metrics), "In Metrics: recent steps or whole run", &[(Char('r'), WholeRun)])
            .hint("whole run", 8),
        key(Place::Views, "Freeze the view; training goes on", &[(Char('f'), FreezeView)])
            .needs(Need::From(Origin::Live)).hint("hold", 1),
    ]},
    Section { title: "Recordings", bindings: &[
        key(Place::Views, "One frame back or on", &[
            (Char('['), Seek(Motion::Back)), (Char(']'), Seek(Motion::Forward)), (Char('n'), Seek(Motion::Forward)),
        ]).needs(REPLAY).hint("step", 8),
        key(Place::Views, "A tenth back or on", &[(Char('{'), Seek(Motion::PageBack)), (Char('}'), Seek(Motion::PageForward))])
            .needs(REPLAY).hint("jump", 4),
        key(Place::Views, "First or last frame", &[(Char('<'), Seek(Motion::First)), (Char('>'), Seek(Motion::Last))])
            .needs(REPLAY).hint("ends", 3),
        key(Place::Views, "Play or pause", &[(Char('p'), Play)]).needs(REPLAY).hint("play", 7),
    ]},
    Section { title: "The run", bindings: &[
        key(Place::Views, "Write snapshot-STEP.json", &[(Char('w'), Run(Errand::Write))])
            .needs(Need::Stream).hint("snapshot", 4),
        key(Place::Views, "Pause or resume training", &[(Char('p'), Run(Errand::Pause))])
            .needs(Verb("pause")).hint("pause", 4),
        key(Place::Views, "Take one step, then pause", &[(Char('n'), Run(Errand::Step))])
            .needs(Verb("step")).hint("step", 0),
        key(Place::Views, "Generate text from the live model", &[(Char('i'), Run(Errand::Generate))])
            .needs(Verb("generate")).hint("generate", 2),
        key(Place::Views, "Save a checkpoint", &[(Char('c'), Run(Errand::Checkpoint))])
            .needs(Verb("checkpoint")).hint("checkpoint", 0),
        key(Place::Views, "Write trace-STEP.json for Perfetto", &[(Char('t'), Run(Errand::Trace))])
            .needs(Verb("trace")).hint("trace", 0),
        key(Place::Views, "Show these keys", &[(Char('?'), Help)]).hint("help", 9),
        key(Place::Views, "Quit", &[(Char('q'), Quit)]).hint("quit", 9),
        key(Place::Always, "Stop a run started here; twice: at once", &[(CTRL_C, Run(Errand::Interrupt))]),
    ]},
    Section { title: "Dialogs", bindings: &[
        key(Place::Quit, "On quitting: stop training", &[(Char('s'), Run(Errand::Stop))])
            .needs(Need::Running).hint("stop training", 9),
        key(Place::Quit, "On quitting: leave it running", &[(Char('l'), Leave), (Char('q'), Leave)])
            .needs(Need::From(Origin::Live)).hint("leave it running", 9),
        key(Place::Form, "Confirm", &[(Enter, Run(Errand::Submit))]).hint("confirm", 9),
        key(Place::Fields, "Next or previous field; ← → choose", &[
            (Tab, Focus(true)), (Down, Focus(true)), (BackTab, Focus(false)), (Up, Focus(false)),
        ]).needs(Need::From(Origin::Live)).hint("next field", 8),
        key(Place::Samples, "Scroll generated text", PAGES).needs(Verb("generate")).hint("scroll", 5),
        key(Place::Help, "Close the help", &[(Char('?'), Back), (Char('q'), Back)]),
        key(Place::Dialog, "Close any dialog", &[(Esc, Back)]).hint("close", 9),
    ]},
];

const fn key(place: Place, help: &'static str, keys: &'static [(KeyCode, Action)]) -> Binding {
    Binding { keys, help, place, need: Need::Nothing, hint: None }
}

impl Binding {
    const fn needs(self, need: Need) -> Self {
        Self { need, ..self }
    }

    const fn hint(self, word: &'static str, priority: u8) -> Self {
        Self { hint: Some((word, priority)), ..self }
    }
}
