//! What keys can do.

use crate::ui::state::Motion;

/// What a key does. A variant's `true` means forward, right or deeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Move(Motion),
    Sideways(bool),
    Deeper(bool),
    Fold,
    /// Goes to the view with this index.
    Show(usize),
    NextView(bool),
    Open,
    Back,
    Filter,
    Sort,
    Reverse,
    SelfFigures,
    Baseline,
    WholeRun,
    FreezeView,
    Seek(Motion),
    Play,
    Help,
    Focus(bool),
    Quit,
    Leave,
    Run(RunAction),
}

/// An action that reaches the run or the disk, or opens a dialog that will.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunAction {
    Attach,
    Detach,
    Probe(&'static str),
    ToggleHook,
    Choose,
    Generate,
    Submit,
    Freeze,
    Pause,
    Step,
    Shard,
    Checkpoint,
    Trace,
    Write,
    Stop,
    Interrupt,
}
