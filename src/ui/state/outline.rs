//! Which modules are listed, and in what order: folds, filter, sort and the selection.

use std::sync::Arc;

use super::{Baseline, Cursor, Motion, filter_by};
use crate::export::diff::ModuleChange;
use crate::ui::digest::{Digest, Figures, Tree};
use crate::ui::figures::achieved;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    #[default]
    Model,
    Time,
    Flops,
    Rate,
    Params,
    Activations,
    Peak,
    Change,
}

#[derive(Default)]
pub struct Outline {
    digest: Arc<Digest>,
    pub tree: Arc<Tree>,
    /// The modules listed.
    pub rows: Vec<usize>,
    pub cursor: Cursor,
    pub open: Vec<bool>,
    /// Whether a listed module is the last listed child of its parent.
    pub last: Vec<bool>,
    /// Whether a module passes the filter. Those above it are listed too.
    pub matched: Vec<bool>,
    pub sort: Sort,
    pub reversed: bool,
    /// Whether the table shows self figures instead of inclusive ones.
    pub own: bool,
    pub baseline: Option<Baseline>,
    filter: String,
    /// The rows that fit on screen, which decide the folds until the user makes one.
    room: usize,
    folded_by_hand: bool,
}

impl Outline {
    pub fn refresh(&mut self, digest: Arc<Digest>) {
        let old = std::mem::replace(&mut self.digest, digest);
        let reshaped = !Arc::ptr_eq(&self.tree, &self.digest.tree);
        let mut selected = self.selected();
        if reshaped {
            self.tree = self.digest.tree.clone();
            let paths = self.digest.snapshot.modules.iter().map(|module| &module.info.path);
            self.open =
                paths.map(|path| old.tree.find(path).is_some_and(|i| self.open[i])).collect();
            selected = selected.and_then(|module| {
                let mut above = old.tree.lineage(module);
                above.find_map(|i| self.tree.find(&old.snapshot.modules[i].info.path))
            });
            if let Some(baseline) = &mut self.baseline {
                baseline.follow(&self.digest);
            }
            self.apply_filter();
            self.fold_to_fit();
        }
        if reshaped || self.sort != Sort::Model {
            self.list(selected);
        }
    }

    pub fn selected(&self) -> Option<usize> {
        self.rows.get(self.cursor.at()).copied()
    }

    pub fn filter(&self) -> &str {
        &self.filter
    }

    /// Self figures compare across levels, so sorting them ranks all modules in one list.
    pub fn is_flat(&self) -> bool {
        self.own && self.sort != Sort::Model
    }

    pub fn figures(&self, module: usize) -> Figures {
        self.digest.sheet(self.own).modules[module]
    }

    pub fn change(&self, module: usize) -> Option<ModuleChange> {
        self.baseline.as_ref()?.changes(&self.digest, module, self.own)
    }

    /// Makes a change to the settings, and lists the modules again.
    pub fn adjust(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.list(self.selected());
    }

    pub fn toggle_baseline(&mut self) {
        let marked = self.baseline.take().is_none();
        self.baseline = marked.then(|| Baseline::new(self.digest.clone()));
        if self.sort == Sort::Change {
            self.adjust(|outline| outline.sort = Sort::Model);
        }
    }

    pub fn set_filter(&mut self, filter: &str) {
        let selected = self.selected();
        self.filter = filter.into();
        self.apply_filter();
        match selected.filter(|&module| self.matched[module]) {
            Some(module) => self.reveal(module),
            None => self.list(self.matched.iter().position(|&matched| matched)),
        }
    }

    /// Selects a module, and undoes whatever folds or filter hide it.
    pub fn reveal(&mut self, module: usize) {
        if !self.matched[module] && !self.rows.contains(&module) {
            self.filter.clear();
            self.apply_filter();
        }
        if self.filter.is_empty() {
            self.tree.lineage(module).skip(1).for_each(|above| self.open[above] = true);
        }
        self.list(Some(module));
    }

    /// Folds the selected module, or else goes to its parent.
    pub fn close(&mut self) {
        let Some(module) = self.selected() else { return };
        match self.tree.nodes[module].parent {
            _ if self.can_fold(module) && self.open[module] => self.toggle(),
            Some(parent) => self.list(Some(parent)),
            None => {}
        }
    }

    /// Unfolds the selected module, or else goes to its first child.
    pub fn expand(&mut self) {
        match self.selected().filter(|&module| self.can_fold(module)) {
            Some(module) if self.open[module] => self.cursor.go(Motion::Forward),
            _ => self.toggle(),
        }
    }

    pub fn toggle(&mut self) {
        if let Some(module) = self.selected().filter(|&module| self.can_fold(module)) {
            self.folded_by_hand = true;
            self.adjust(|outline| outline.open[module] ^= true);
        }
    }

    /// Opens the highest level that has a fold, or folds the deepest level shown.
    pub fn deepen(&mut self, deeper: bool) {
        let foldable = self.rows.iter().filter(|&&m| self.can_fold(m) && self.open[m] != deeper);
        let depths = foldable.map(|&module| self.tree.nodes[module].depth);
        let Some(level) = (if deeper { depths.min() } else { depths.max() }) else { return };
        self.folded_by_hand = true;
        for (open, node) in self.open.iter_mut().zip(&self.tree.nodes) {
            *open = if deeper { *open || node.depth <= level } else { *open && node.depth < level };
        }
        self.list(self.selected());
    }

    pub fn fit(&mut self, room: usize) {
        if std::mem::replace(&mut self.room, room) != room {
            self.fold_to_fit();
            if let Some(module) = self.selected() {
                self.reveal(module);
            }
        }
    }

    fn can_fold(&self, module: usize) -> bool {
        !self.tree.nodes[module].children.is_empty() && self.filter.is_empty() && !self.is_flat()
    }

    /// Opens whole levels while they fit, then the first branches. Only a long list of layers
    /// may overflow, where the screen would otherwise be half empty.
    fn fold_to_fit(&mut self) {
        if self.folded_by_hand {
            return;
        }
        let nodes = &self.tree.nodes;
        // For each level, its total number of children, and the most that one module has.
        let mut below = vec![(0, 0); nodes.iter().map(|node| node.depth + 1).max().unwrap_or(0)];
        for node in nodes {
            let (all, largest) = &mut below[node.depth];
            (*all, *largest) = (*all + node.children.len(), node.children.len().max(*largest));
        }
        let (mut rows, mut levels) = (self.tree.roots.len(), 1);
        for (all, largest) in below {
            let stuck = rows * 2 <= self.room && rows + largest > self.room;
            if levels > 1 && rows + all > self.room && !stuck {
                break;
            }
            (rows, levels) = (rows + all, levels + 1);
        }
        for (index, node) in nodes.iter().enumerate() {
            let listed = node.parent.is_none_or(|parent| self.open[parent]);
            let extra =
                node.depth + 1 >= levels && listed && rows + node.children.len() <= self.room;
            rows += if extra { node.children.len() } else { 0 };
            self.open[index] = node.depth + 1 < levels || extra;
        }
    }

    fn apply_filter(&mut self) {
        let infos = self.digest.snapshot.modules.iter().map(|module| &module.info);
        let passes = filter_by(&self.filter);
        self.matched = infos.map(|m| passes(&[&m.path, &m.type_name])).collect();
    }

    /// Lists the modules, and selects this one or the nearest listed one above it.
    fn list(&mut self, selected: Option<usize>) {
        self.rows.clear();
        let keys = self.sort_keys();
        if self.is_flat() {
            self.rows.extend((0..self.matched.len()).filter(|&module| self.matched[module]));
            sort(&mut self.rows, &keys);
        } else {
            self.list_tree(&keys);
        }
        let mut wanted = selected.into_iter().flat_map(|module| self.tree.lineage(module));
        let at = wanted.find_map(|module| self.rows.iter().position(|&row| row == module));
        self.cursor.place(at, self.rows.len());
    }

    fn list_tree(&mut self, keys: &[f64]) {
        let mut wanted = self.matched.clone();
        for (index, node) in self.tree.nodes.iter().enumerate().rev() {
            if let Some(parent) = node.parent {
                wanted[parent] |= wanted[index];
            }
        }
        self.last = vec![false; wanted.len()];
        let (mut pending, mut family) = (Vec::new(), &self.tree.roots[..]);
        loop {
            let earlier = pending.len();
            pending.extend(family.iter().copied().filter(|&module| wanted[module]));
            let siblings = &mut pending[earlier..];
            sort(siblings, keys);
            siblings.reverse();
            if let Some(&last) = siblings.first() {
                self.last[last] = true;
            }
            let Some(module) = pending.pop() else { break };
            self.rows.push(module);
            let open = self.open[module] || !self.filter.is_empty();
            family = if open { &self.tree.nodes[module].children } else { &[] };
        }
    }

    /// The sort keys: largest first unless reversed, and unmeasured modules last either way.
    fn sort_keys(&self) -> Vec<f64> {
        let sign = if self.reversed { 1.0 } else { -1.0 };
        let key = |module| self.key(module).map_or(f64::INFINITY, |key| sign * key);
        (0..self.matched.len()).map(key).collect()
    }

    fn key(&self, module: usize) -> Option<f64> {
        let figures = || self.figures(module);
        let count = match self.sort {
            Sort::Model => return Some(-(module as f64)),
            Sort::Rate => return achieved(figures().flops, figures().time_ns),
            Sort::Change => self.change(module)?.time.map(|time| time.size()),
            Sort::Time => figures().total_ns(),
            Sort::Flops => figures().total_flops(),
            Sort::Params => Some(figures().params),
            Sort::Activations => figures().activations,
            Sort::Peak => figures().peak,
        };
        count.map(|count| count as f64)
    }
}

fn sort(modules: &mut [usize], keys: &[f64]) {
    modules.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
}
