//! Every key, with where it works and what it needs.

use crossterm::event::KeyCode::{self, *};

use super::Action::{self, *};
use super::RunAction;
use super::binding::KeyContext::{self, In};
use super::binding::Requirement::{self, Kind, Verb};
use super::binding::{Binding, CTRL_C, Section};
use crate::client::feed::Origin;
use crate::ui::state::{Controls, Motion};

const REPLAY: Requirement = Requirement::From(Origin::Recording);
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
        key(KeyContext::Scrollable, "Move or scroll", &[
            (Up, Move(Motion::Back)), (Down, Move(Motion::Forward)),
            (Char('k'), Move(Motion::Back)), (Char('j'), Move(Motion::Forward)),
        ]),
        key(KeyContext::Scrollable, "Move by a page", PAGES),
        key(KeyContext::Scrollable, "Go to the first or last row", &[
            (Char('g'), Move(Motion::First)), (Char('G'), Move(Motion::Last)),
            (Home, Move(Motion::First)), (End, Move(Motion::Last)),
        ]),
        key(KeyContext::Views, "Next or previous view", &[(Tab, NextView(true)), (BackTab, NextView(false))]),
        key(KeyContext::Views, "Go to a view", &[]),
        key(KeyContext::Openable, "Open the selected module's detail", &[(Enter, Open)]).hint("detail", 5),
        key(KeyContext::Inside, "Go back, or clear the filter", &[(Esc, Back)]).hint("back", 8),
        key(KeyContext::Detail, "In a detail: previous or next module", SIDEWAYS).hint("module", 6),
    ]},
    Section { title: "Hooks and parameters", bindings: &[
        key(In(Controls::Hooks), "In Hooks: switch the selected hook", &[(Char(' '), Run(RunAction::ToggleHook))])
            .needs(Verb("detach")).hint("toggle", 8),
        key(KeyContext::Module, "Attach flops and time, here and below", &[(Char('a'), Run(RunAction::Attach))])
            .needs(Requirement::AnyKind).hint("attach", 6),
        key(KeyContext::Module, "Detach user hooks, here and below", &[(Char('d'), Run(RunAction::Detach))])
            .needs(Verb("detach")).hint("detach", 6),
        key(KeyContext::Module, "Memory hook on or off, here and below", &[(Char('m'), Run(RunAction::Probe("memory")))])
            .needs(Kind("memory")).hint("memory", 2),
        key(KeyContext::Module, "Numerics hook on or off, here and below", &[(Char('N'), Run(RunAction::Probe("numerics")))])
            .needs(Kind("numerics")).hint("numerics", 2),
        key(KeyContext::Views, "Choose a kind of hook and a pattern", &[(Char('A'), Run(RunAction::Choose))])
            .needs(Requirement::AnyKind).hint("add hook", 2),
        key(In(Controls::Hooks), "In Hooks: unshard or reshard ZeRO-3", &[(Char('u'), Run(RunAction::Shard))])
            .needs(Verb("unshard")).hint("unshard", 7),
        key(KeyContext::Figures, "Freeze or unfreeze its parameters", &[(Char('F'), Run(RunAction::Freeze))])
            .needs(Verb("freeze")).hint("freeze", 1),
    ]},
    Section { title: "Looking", bindings: &[
        key(KeyContext::Tree, "Fold or unfold", SIDEWAYS),
        key(KeyContext::Tree, "Switch the selected fold", &[(Char(' '), Fold)]),
        key(KeyContext::Tree, "Show one level more or less", DEPTH).hint("depth", 1),
        key(KeyContext::Filterable, "Filter by text or pattern", &[(Char('/'), Filter)]).hint("filter", 5),
        key(KeyContext::Sortable, "Sort by the next column; reverse", &[(Char('s'), Sort), (Char('S'), Reverse)])
            .hint("sort", 5),
        key(KeyContext::Figures, "Self or inclusive figures", &[(Char('x'), SelfFigures)]).hint("self", 3),
        key(KeyContext::Figures, "Mark a baseline to compare with", &[(Char('b'), Baseline)])
            .needs(Requirement::Stream).hint("baseline", 3),
        key(In(Controls::Timeline), "In Timeline: zoom", DEPTH).hint("zoom", 7),
        key(In(Controls::Timeline), "In Timeline: earlier or later", SIDEWAYS).hint("pan", 7),
        key(In(Controls::Metrics), "In Metrics: recent steps or whole run", &[(Char('r'), WholeRun)])
            .hint("whole run", 8),
        key(KeyContext::Views, "Freeze the view; training goes on", &[(Char('f'), FreezeView)])
            .needs(Requirement::From(Origin::Live)).hint("hold", 1),
    ]},
    Section { title: "Recordings", bindings: &[
        key(KeyContext::Views, "One frame back or on", &[
            (Char('['), Seek(Motion::Back)), (Char(']'), Seek(Motion::Forward)), (Char('n'), Seek(Motion::Forward)),
        ]).needs(REPLAY).hint("step", 8),
        key(KeyContext::Views, "A tenth back or on", &[(Char('{'), Seek(Motion::PageBack)), (Char('}'), Seek(Motion::PageForward))])
            .needs(REPLAY).hint("jump", 4),
        key(KeyContext::Views, "First or last frame", &[(Char('<'), Seek(Motion::First)), (Char('>'), Seek(Motion::Last))])
            .needs(REPLAY).hint("ends", 3),
        key(KeyContext::Views, "Play or pause", &[(Char('p'), Play)]).needs(REPLAY).hint("play", 7),
    ]},
    Section { title: "The run", bindings: &[
        key(KeyContext::Views, "Write snapshot-STEP.json", &[(Char('w'), Run(RunAction::Write))])
            .needs(Requirement::Stream).hint("snapshot", 4),
        key(KeyContext::Views, "Pause or resume training", &[(Char('p'), Run(RunAction::Pause))])
            .needs(Verb("pause")).hint("pause", 4),
        key(KeyContext::Views, "Take one step, then pause", &[(Char('n'), Run(RunAction::Step))])
            .needs(Verb("step")).hint("step", 0),
        key(KeyContext::Views, "Generate text from the live model", &[(Char('i'), Run(RunAction::Generate))])
            .needs(Verb("generate")).hint("generate", 2),
        key(KeyContext::Views, "Save a checkpoint", &[(Char('c'), Run(RunAction::Checkpoint))])
            .needs(Verb("checkpoint")).hint("checkpoint", 0),
        key(KeyContext::Views, "Write trace-STEP.json for Perfetto", &[(Char('t'), Run(RunAction::Trace))])
            .needs(Verb("trace")).hint("trace", 0),
        key(KeyContext::Views, "Show these keys", &[(Char('?'), Help)]).hint("help", 9),
        key(KeyContext::Views, "Quit", &[(Char('q'), Quit)]).hint("quit", 9),
        key(KeyContext::Always, "Stop a run started here; twice: at once", &[(CTRL_C, Run(RunAction::Interrupt))]),
    ]},
    Section { title: "Dialogs", bindings: &[
        key(KeyContext::Quit, "On quitting: stop training", &[(Char('s'), Run(RunAction::Stop))])
            .needs(Requirement::Running).hint("stop training", 9),
        key(KeyContext::Quit, "On quitting: leave it running", &[(Char('l'), Leave), (Char('q'), Leave)])
            .needs(Requirement::From(Origin::Live)).hint("leave it running", 9),
        key(KeyContext::Form, "Confirm", &[(Enter, Run(RunAction::Submit))]).hint("confirm", 9),
        key(KeyContext::Fields, "Next or previous field; ← → choose", &[
            (Tab, Focus(true)), (Down, Focus(true)), (BackTab, Focus(false)), (Up, Focus(false)),
        ]).needs(Requirement::From(Origin::Live)).hint("next field", 8),
        key(KeyContext::Samples, "Scroll generated text", PAGES).needs(Verb("generate")).hint("scroll", 5),
        key(KeyContext::Help, "Close the help", &[(Char('?'), Back), (Char('q'), Back)]),
        key(KeyContext::Dialog, "Close any dialog", &[(Esc, Back)]).hint("close", 9),
    ]},
];

const fn key(
    context: KeyContext,
    help: &'static str,
    keys: &'static [(KeyCode, Action)],
) -> Binding {
    Binding { keys, help, context, need: Requirement::Nothing, hint: None }
}

impl Binding {
    const fn needs(self, need: Requirement) -> Self {
        Self { need, ..self }
    }

    const fn hint(self, word: &'static str, priority: u8) -> Self {
        Self { hint: Some((word, priority)), ..self }
    }
}
