//! Positions in lists, texts, a step and a recording. Only drawing knows how much fits, so it
//! stores that in `Cell`s for the next key to use.

use std::cell::Cell;
use std::ops::Range;

use ratatui::layout::{Position, Rect};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Back,
    Forward,
    PageBack,
    PageForward,
    First,
    Last,
}

impl Motion {
    fn from(self, at: usize, page: usize, last: usize) -> usize {
        let goal = match self {
            Self::Back => at.saturating_sub(1),
            Self::Forward => at.saturating_add(1),
            Self::PageBack => at.saturating_sub(page.max(1)),
            Self::PageForward => at.saturating_add(page.max(1)),
            Self::First => 0,
            Self::Last => last,
        };
        goal.min(last)
    }
}

/// The visible part of something long.
#[derive(Default)]
pub struct Scroll {
    top: Cell<usize>,
    height: Cell<usize>,
    last_top: Cell<usize>,
}

impl Scroll {
    pub fn go(&self, motion: Motion) {
        self.top.set(motion.from(self.top.get(), self.height.get(), self.last_top.get()));
    }

    pub fn is_at_end(&self) -> bool {
        self.top.get() >= self.last_top.get()
    }

    /// Scrolls as little as brings these rows into a window of this height.
    pub fn reveal(&self, rows: Range<usize>, height: usize) {
        self.top.set(self.top.get().max(rows.end.saturating_sub(height)).min(rows.start));
    }

    /// The first visible row.
    pub fn window(&self, total: usize, height: usize) -> usize {
        self.height.set(height);
        self.last_top.set(total.saturating_sub(height));
        self.top.set(self.top.get().min(self.last_top.get()));
        self.top.get()
    }
}

/// A selected row, which stays in view.
#[derive(Default)]
pub struct Cursor {
    at: usize,
    rows: usize,
    scroll: Scroll,
    /// Where the rows were last drawn, if each took one line.
    pub area: Cell<Rect>,
}

impl Cursor {
    pub fn at(&self) -> usize {
        self.at
    }

    pub fn go(&mut self, motion: Motion) {
        self.at = motion.from(self.at, self.scroll.height.get(), self.rows.saturating_sub(1));
    }

    /// Selects the row at this place. Returns whether it was selected already.
    pub fn click(&mut self, at: Position) -> bool {
        let area = self.area.get();
        let row = self.scroll.top.get() + usize::from(at.y.saturating_sub(area.y));
        area.contains(at) && row < self.rows && std::mem::replace(&mut self.at, row) == row
    }

    /// Follows the selection into a new list; if it is gone, its neighbour is selected.
    pub fn place(&mut self, at: Option<usize>, rows: usize) {
        (self.at, self.rows) = (at.unwrap_or(self.at).min(rows.saturating_sub(1)), rows);
    }

    /// The first visible row.
    pub fn window(&self, rows: usize, height: usize) -> usize {
        self.scroll.reveal(self.at..self.at + 1, height);
        self.scroll.window(rows, height)
    }
}

/// The part of a step that the timeline shows, as shares of the whole.
#[derive(Clone, Copy)]
pub struct Zoom {
    pub start: f64,
    pub length: f64,
}

impl Default for Zoom {
    fn default() -> Self {
        Self { start: 0.0, length: 1.0 }
    }
}

impl Zoom {
    pub fn scale(&mut self, factor: f64) {
        self.length = (self.length * factor).clamp(1.0 / 1024.0, 1.0);
        self.pan(0.0);
    }

    pub fn pan(&mut self, windows: f64) {
        self.start = (self.start + windows * self.length).clamp(0.0, 1.0 - self.length);
    }
}

#[derive(Default)]
pub struct Replay {
    pub frame: usize,
    pub frames: usize,
    pub playing: bool,
    /// The frame asked for, so that keys add up while the answer is under way.
    wanted: Option<usize>,
}

impl Replay {
    pub fn arrive(&mut self, frame: usize, frames: usize) {
        (self.frame, self.frames) = (frame, frames);
        self.wanted.take_if(|wanted| *wanted == frame);
    }

    /// The frame to ask for, unless it is the present one.
    pub fn seek(&mut self, motion: Motion) -> Option<usize> {
        let from = self.wanted.unwrap_or(self.frame);
        let to = motion.from(from, self.frames / 10, self.frames.saturating_sub(1));
        (to != from).then(|| *self.wanted.insert(to))
    }

    /// Plays or pauses. Playing from the end starts again.
    pub fn toggle(&mut self) -> Option<usize> {
        self.playing = !self.playing;
        let again = self.playing && self.frame + 1 >= self.frames;
        again.then(|| self.seek(Motion::First))?
    }

    pub fn advance(&mut self) -> Option<usize> {
        if !self.playing || self.wanted.is_some() {
            return None;
        }
        let next = self.seek(Motion::Forward);
        self.playing = next.is_some();
        next
    }
}
