//! The ways in which a change to a value or a list is written down.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tinyvec::TinyVec;

pub trait Patch: Sized {
    type Value;

    /// The patch that turns `old` into `new`, or `None` if they are equal.
    fn between(old: &Self::Value, new: &Self::Value) -> Option<Self>;

    /// Returns `None` if the patch does not fit the value.
    fn apply(&self, value: &mut Self::Value) -> Option<()>;
}

/// The new value, in the place of the old.
#[derive(Serialize, Deserialize)]
pub struct Replace<T>(T);

impl<T: Clone + PartialEq> Patch for Replace<T> {
    type Value = T;

    fn between(old: &T, new: &T) -> Option<Self> {
        (old != new).then(|| Self(new.clone()))
    }

    fn apply(&self, value: &mut T) -> Option<()> {
        value.clone_from(&self.0);
        Some(())
    }
}

/// For a list that loses its oldest items and gains new ones: how many items to drop from its
/// start, how many to keep after those, and the items to add. Each module has such a list, so a
/// few items take no allocation.
#[derive(Serialize, Deserialize)]
pub struct Slide<T: Default>(usize, usize, TinyVec<[T; 4]>);

impl<T: Clone + Default + PartialEq> Patch for Slide<T> {
    type Value = Vec<T>;

    fn between(old: &Vec<T>, new: &Vec<T>) -> Option<Self> {
        let dropped = old.iter().take_while(|&item| Some(item) != new.first()).count();
        let kept = old[dropped..].iter().zip(new).take_while(|(old, new)| old == new).count();
        (kept < old.len().max(new.len())).then(|| Self(dropped, kept, new[kept..].into()))
    }

    fn apply(&self, list: &mut Vec<T>) -> Option<()> {
        let &Self(dropped, kept, ref added) = self;
        list.truncate(dropped.checked_add(kept).filter(|&end| end <= list.len())?);
        list.drain(..dropped);
        list.extend_from_slice(added);
        Some(())
    }
}

/// For a map: the patch for each entry that is new or has changed, and `None` for one that is gone.
#[derive(Serialize, Deserialize)]
pub struct Entries<P>(BTreeMap<String, Option<P>>);

impl<P: Patch<Value: Default>> Patch for Entries<P> {
    type Value = BTreeMap<String, P::Value>;

    fn between(old: &Self::Value, new: &Self::Value) -> Option<Self> {
        let empty = P::Value::default();
        let patch = |(key, value): (&String, _)| {
            Some((key.clone(), Some(P::between(old.get(key).unwrap_or(&empty), value)?)))
        };
        let gone = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), None));
        let patches: BTreeMap<_, _> = new.iter().filter_map(patch).chain(gone).collect();
        (!patches.is_empty()).then_some(Self(patches))
    }

    fn apply(&self, map: &mut Self::Value) -> Option<()> {
        self.0.iter().try_for_each(|(key, patch)| match patch {
            Some(patch) => patch.apply(map.entry(key.clone()).or_default()),
            None => map.remove(key).map(drop),
        })
    }
}

/// The patches for one field of a table, as runs of consecutive rows, each with its first row.
pub type Column<P> = Vec<(usize, Vec<P>)>;

pub fn add_to_column<P: Patch>(column: &mut Column<P>, row: usize, old: &P::Value, new: &P::Value) {
    let Some(patch) = P::between(old, new) else { return };
    match column.last_mut() {
        Some((first, run)) if *first + run.len() == row => run.push(patch),
        _ => column.push((row, vec![patch])),
    }
}

/// Declares a patch for a list of `$row`, with the kind of patch that each field takes. It holds a
/// column for each field, of the rows in which that field changed, so no name is sent twice.
macro_rules! table_patch {
    ($(#[$doc:meta])* $name:ident for $row:ident { $($field:ident: $patch:ty,)* }) => {
        $(#[$doc])*
        #[derive(Default, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        pub struct $name {
            kept_rows: usize,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            added_rows: Vec<$row>,
            $(#[serde(skip_serializing_if = "Vec::is_empty")] $field: Column<$patch>,)*
        }

        impl $name {
            pub fn of_rows(old: &[$row], new: &[$row]) -> Self {
                let kept_rows = old.len().min(new.len());
                let added_rows = new[kept_rows..].to_vec();
                let mut patch = Self { kept_rows, added_rows, ..Self::default() };
                // The pattern names every field, so that one left out here fails to compile.
                for (row, (old, $row { $($field,)* })) in old.iter().zip(new).enumerate() {
                    $(add_to_column(&mut patch.$field, row, &old.$field, $field);)*
                }
                patch
            }
        }

        impl Patch for $name {
            type Value = Vec<$row>;

            fn between(old: &Vec<$row>, new: &Vec<$row>) -> Option<Self> {
                let patch = Self::of_rows(old, new);
                (old.len() != new.len() $(|| !patch.$field.is_empty())*).then_some(patch)
            }

            fn apply(&self, rows: &mut Vec<$row>) -> Option<()> {
                rows.get(..self.kept_rows)?;
                rows.truncate(self.kept_rows);
                $(for (first, run) in &self.$field {
                    let rows = rows.get_mut(*first..)?.get_mut(..run.len())?;
                    rows.iter_mut().zip(run).try_for_each(|(row, it)| it.apply(&mut row.$field))?;
                })*
                rows.extend_from_slice(&self.added_rows);
                Some(())
            }
        }
    };
}
pub(super) use table_patch;
