//! Which hooks are listed, and in what order.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Cursor, filter_by};
use crate::profile::HookRow;
use crate::ui::digest::Digest;
use crate::ui::theme::owner;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HookSort {
    #[default]
    Firing,
    Cost,
    Calls,
    Kind,
}

#[derive(Default)]
pub struct Inventory {
    digest: Arc<Digest>,
    /// Hooks switched off with a key, each with its place in firing order. They stay listed, so
    /// that the same key can switch them on again.
    off: Vec<(usize, HookRow)>,
    /// Indices into the snapshot's hooks, and past their end into `off`.
    rows: Vec<usize>,
    pub cursor: Cursor,
    pub sort: HookSort,
    pub reversed: bool,
    pub(super) filter: String,
}

impl Inventory {
    pub fn refresh(&mut self, digest: Arc<Digest>) {
        let same = Arc::ptr_eq(&self.digest.placement, &digest.placement);
        if same && matches!(self.sort, HookSort::Firing | HookSort::Kind) {
            self.digest = digest;
        } else {
            self.adjust(|inventory| inventory.digest = digest);
        }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn hook(&self, row: usize) -> &HookRow {
        self.entry(self.rows[row])
    }

    pub fn is_on(&self, row: usize) -> bool {
        self.rows.get(row).is_some_and(|&index| index < self.digest.snapshot.hooks.len())
    }

    pub fn selected(&self) -> Option<&HookRow> {
        self.rows.get(self.cursor.at()).map(|&index| self.entry(index))
    }

    pub fn filter(&self) -> &str {
        &self.filter
    }

    /// Keeps the selected hook listed after it is detached.
    pub fn keep_selected(&mut self) {
        let Some(hook) = self.selected() else { return };
        let hook = HookRow { calls: None, cost_ns: None, share: None, ..hook.clone() };
        let place = self.in_firing_order().iter().position(|&i| self.entry(i).id == hook.id);
        self.adjust(|inventory| {
            inventory.off.retain(|(_, off)| off.id != hook.id);
            inventory.off.push((place.unwrap_or_default(), hook));
            inventory.off.sort_by_key(|(place, _)| *place);
        });
    }

    /// Makes a change, and lists the hooks again.
    pub fn adjust(&mut self, change: impl FnOnce(&mut Self)) {
        let selected = self.selected().map(|hook| hook.id);
        change(self);
        let mut rows = self.in_firing_order();
        match self.sort {
            HookSort::Firing => {}
            HookSort::Cost => rows.sort_by_cached_key(|&it| Reverse(self.entry(it).cost_ns)),
            HookSort::Calls => rows.sort_by_cached_key(|&it| Reverse(self.entry(it).calls)),
            HookSort::Kind => rows.sort_by_key(|&index| &self.entry(index).info.kind),
        }
        if !self.filter.is_empty() {
            let passes = filter_by(&self.filter);
            rows.retain(|&index| {
                let info = &self.entry(index).info;
                let function = info.function.as_deref().unwrap_or_default();
                passes(&[&info.module, &info.kind, owner(info.owner).0, function])
            });
        }
        if self.reversed {
            rows.reverse();
        }
        let at = rows.iter().position(|&index| Some(self.entry(index).id) == selected);
        self.cursor.place(at, rows.len());
        self.rows = rows;
    }

    fn in_firing_order(&self) -> Vec<usize> {
        let live = &self.digest.snapshot.hooks;
        let mut order: Vec<_> = (0..live.len()).collect();
        for (index, (place, hook)) in self.off.iter().enumerate() {
            if live.iter().all(|live| live.id != hook.id) {
                order.insert(order.len().min(*place), live.len() + index);
            }
        }
        order
    }

    fn entry(&self, index: usize) -> &HookRow {
        let live = &self.digest.snapshot.hooks;
        live.get(index).unwrap_or_else(|| &self.off[index - live.len()].1)
    }
}
