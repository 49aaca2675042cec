//! A line chart in braille dots. Where steps share a column, a band shows their least and greatest.

use ratatui::style::Color;

use super::lines::{blank, ends, join, right};
use super::{Line, Span, row};
use crate::export::milestones::Mark;
use crate::ui::theme::{BAD, GOOD, RULE, WARNING, dim, strong, tint};

const LABEL_WIDTH: usize = 8;
/// The bit of each dot in a braille cell, by row from the top, then by column.
const DOTS: [[u8; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];

/// One step or a run of steps. A `mean` that is not finite is marked on the axis.
#[derive(Clone, Copy)]
pub struct Point {
    pub x: u64,
    pub min: f64,
    pub mean: f64,
    pub max: f64,
}

impl Point {
    pub fn single(x: u64, value: f64) -> Self {
        Self { x, min: value, mean: value, max: value }
    }
}

pub fn sign(mark: Mark) -> Span {
    tint(mark.sign(), [GOOD, WARNING, BAD][mark as usize])
}

pub struct Chart {
    pub points: Vec<Point>,
    pub colour: Color,
    pub label: fn(f64) -> String,
    pub from_zero: bool,
    /// The labels under the left and right ends.
    pub axis: [String; 2],
}

impl Chart {
    /// The least and greatest finite value.
    pub fn bounds(&self) -> Option<(f64, f64)> {
        let finite = self.points.iter().filter(|point| point.mean.is_finite());
        finite.map(|point| (point.min, point.max)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }

    pub fn lines(&self, width: usize, height: usize) -> Vec<Line> {
        self.with_marks(&[], width, height)
    }

    /// The marks that fall within the chart, each at its `x`.
    pub fn marks_within<'a>(
        &self,
        marks: &'a [(u64, Mark)],
    ) -> impl Iterator<Item = &'a (u64, Mark)> {
        let ends = self.points.first().zip(self.points.last()).map(|(a, b)| a.x..=b.x);
        marks.iter().filter(move |(x, _)| ends.as_ref().is_some_and(|ends| ends.contains(x)))
    }

    pub fn with_marks(&self, marks: &[(u64, Mark)], width: usize, height: usize) -> Vec<Line> {
        let (columns, rows) = (width.saturating_sub(LABEL_WIDTH + 2), height.saturating_sub(1));
        if columns == 0 || rows == 0 {
            return Vec::new();
        }
        let (low, high) = self.bounds().unwrap_or_default();
        let low = if self.from_zero { low.min(0.0) } else { low };
        let level = |value: f64| {
            let share = if high > low { (high - value) / (high - low) } else { 0.5 };
            (share.clamp(0.0, 1.0) * (rows * 4 - 1) as f64).round() as usize
        };
        let (mut curve, mut band) = (vec![0u8; columns * rows], vec![0u8; columns * rows]);
        let stroke = |cells: &mut [u8], x: usize, from: usize, to: usize| {
            for y in from.min(to)..=from.max(to) {
                cells[y / 4 * columns + x / 2] |= DOTS[y % 4][x % 2];
            }
        };
        let mut previous: Option<(usize, f64)> = None;
        for (x, point) in self.thinned(columns * 2) {
            stroke(&mut band, x, level(point.min), level(point.max));
            let (start, from) = previous.unwrap_or((x, point.mean));
            let along = |at: usize| match x - start {
                0 => level(point.mean),
                run => level(from + (point.mean - from) * (at - start) as f64 / run as f64),
            };
            for at in (start + 1).min(x)..=x {
                let (before, now) = (along(at.saturating_sub(1).max(start)), along(at));
                let next_to_before =
                    if now > before { before + 1 } else { before.saturating_sub(1) };
                stroke(&mut curve, at, next_to_before.clamp(now.min(before), now.max(before)), now);
            }
            previous = Some((x, point.mean));
        }

        let cell = |index: usize| {
            let dots = char::from_u32(0x2800 + u32::from(curve[index] | band[index]));
            match (curve[index], band[index]) {
                (0, 0) => blank(1),
                (0, _) => tint(dots.unwrap_or(' ').to_string(), RULE),
                _ => tint(dots.unwrap_or(' ').to_string(), self.colour),
            }
        };
        let mut lines: Vec<Line> = (0..rows)
            .map(|row| {
                let mut line = self.scale(row, rows, low, high);
                line.spans.extend((row * columns..(row + 1) * columns).map(cell));
                line
            })
            .collect();
        for point in self.points.iter().filter(|point| !point.mean.is_finite()) {
            let line = &mut lines[0].spans;
            let at = line.len() - columns + self.column(point, columns);
            line[at] = strong("!", BAD);
        }
        for &(x, mark) in self.marks_within(marks) {
            let line = &mut lines[rows - 1].spans;
            let at = line.len() - columns + self.column(&Point::single(x, 0.0), columns);
            line[at] = sign(mark);
        }
        let axis = ends(row![dim(&self.axis[0])], row![dim(&self.axis[1])], columns);
        lines.push(join([Line::default(), axis], blank(LABEL_WIDTH + 2)));
        lines
    }

    fn scale(&self, row: usize, rows: usize, low: f64, high: f64) -> Line {
        let marked = match high > low {
            true => row == 0 || row == rows - 1 || (rows >= 7 && row == rows / 2),
            false => row == rows / 2 && self.bounds().is_some(),
        };
        let value = high - (high - low) * (row as f64 / (rows - 1).max(1) as f64);
        let label = match marked {
            true if value == 0.0 => "0".into(),
            true => (self.label)(value),
            false => String::new(),
        };
        let mut line = right(row![dim(label)], LABEL_WIDTH);
        line.push_span(tint(if marked { " ┤" } else { " │" }, RULE));
        line
    }

    fn column(&self, point: &Point, columns: usize) -> usize {
        let (first, last) = (self.points[0].x, self.points[self.points.len() - 1].x);
        let share = point.x.saturating_sub(first) as f64 / last.saturating_sub(first).max(1) as f64;
        (share.min(1.0) * (columns - 1) as f64).round() as usize
    }

    /// At most one point for each column of dots, from left to right.
    fn thinned(&self, columns: usize) -> impl Iterator<Item = (usize, Point)> {
        let mut sums: Vec<Option<(Point, f64)>> = vec![None; columns];
        for point in self.points.iter().filter(|point| point.mean.is_finite()) {
            let (sum, count) = sums[self.column(point, columns)].get_or_insert((*point, 0.0));
            *count += 1.0;
            sum.mean += (point.mean - sum.mean) / *count;
            (sum.min, sum.max) = (sum.min.min(point.min), sum.max.max(point.max));
        }
        sums.into_iter().enumerate().filter_map(|(x, sum)| Some((x, sum?.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_high_step_in_thousands_reaches_the_top() {
        let value = |step| if step == 2500 { 9.0 } else { 1.0 };
        let chart = Chart {
            points: (0..5000).map(|step| Point::single(step, value(step))).collect(),
            colour: RULE,
            label: |value| value.to_string(),
            from_zero: false,
            axis: Default::default(),
        };
        let lines = chart.lines(20, 4);
        assert_eq!(lines[0].to_string(), "       9 ┤     ⡇    ");
    }
}
