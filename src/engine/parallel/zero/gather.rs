//! Makes whole weights from the replicas' pieces, and frees them again.

use anyhow::Result;
use tch::Tensor;

use super::weight::part;
use super::{Weight, Zero};
use crate::engine::partition::UnitUse;
use crate::engine::probes::Wait;
use crate::protocol::Phase;

impl Zero {
    /// Starts to gather a unit, unless it is resident or already being gathered.
    pub(super) fn request(&mut self, need: UnitUse) -> Result<()> {
        let here = self.weights[&self.units[need.unit].parameters[0]].resident;
        if here || self.arriving.contains_key(&need.unit) {
            return Ok(());
        }
        self.publish(need.unit, Some(need.node))
    }

    /// Starts to copy a unit's master pieces into every replica's whole weights.
    pub(super) fn publish(&mut self, unit: usize, node: Option<usize>) -> Result<()> {
        if self.plan.parts == 1 {
            return self.start_gather(unit).map(drop);
        }
        let probes = self.probes.clone();
        let bytes = probes.wait(Wait::Gather, Phase::Gather, node, || self.start_gather(unit))?;
        self.probes.moved(node, bytes);
        Ok(())
    }

    pub(super) fn receive(&mut self, unit: usize, node: Option<usize>) -> Result<()> {
        if !self.arriving.contains_key(&unit) {
            return Ok(());
        }
        self.probes.clone().wait(Wait::Gather, Phase::Gather, node, || self.finish_gather(unit))
    }

    pub(super) fn release(&mut self, unit: usize) -> Result<()> {
        for id in &self.units[unit].parameters {
            self.weights.get_mut(id).expect("a unit's parameters are held").set_resident(false)?;
        }
        Ok(())
    }

    /// Starts a unit's all-gather, and returns the bytes that this rank will send and receive.
    pub(super) fn start_gather(&mut self, unit: usize) -> Result<u64> {
        let parts = i64::from(self.plan.parts);
        let ids = &self.units[unit].parameters;
        // A collective needs each replica's pieces side by side, as they are in a lone parameter.
        let in_place = parts == 1 || ids.len() == 1;
        let rows = if in_place {
            for id in ids {
                let weight = self.weights.get_mut(id).expect("a unit's parameters are held");
                weight.set_resident(true)?;
                if !weight.master_is_view {
                    part(&weight.padded, &weight.owned, 0).copy_(&weight.master);
                }
            }
            rows_of(&self.weights[&ids[0]], parts)
        } else {
            let weights = || ids.iter().map(|id| &self.weights[id]);
            let model = &self.weights[&ids[0]].padded;
            let width = weights().map(|weight| piece_length(weight, parts)).sum();
            let rows = Tensor::f_empty([parts, width], (model.kind(), model.device()))?;
            let (own_row, mut offset) = (rows.get(self.grid.replica.into()), 0);
            for weight in weights() {
                own_row.narrow(0, offset, weight.master.numel() as i64).copy_(&weight.master);
                offset += piece_length(weight, parts);
            }
            rows
        };
        if parts > 1 {
            self.arriving.insert(unit, self.groups.replicas.all_gather(&rows)?);
        }
        Ok((2 * (parts - 1) * rows.size()[1]) as u64 * rows.kind().elt_size_in_bytes() as u64)
    }

    pub(super) fn finish_gather(&mut self, unit: usize) -> Result<()> {
        let Some(pending) = self.arriving.remove(&unit) else { return Ok(()) };
        let (rows, parts) = (pending.finish()?, i64::from(self.plan.parts));
        let ids = &self.units[unit].parameters;
        let mut offset = 0;
        for id in ids.iter().filter(|_| ids.len() > 1) {
            let weight = self.weights.get_mut(id).expect("a unit's parameters are held");
            weight.set_resident(true)?;
            rows_of(weight, parts).copy_(&rows.narrow(1, offset, piece_length(weight, parts)));
            offset += piece_length(weight, parts);
        }
        Ok(())
    }
}

fn piece_length(weight: &Weight, parts: i64) -> i64 {
    weight.padded.numel() as i64 / parts
}

fn rows_of(weight: &Weight, parts: i64) -> Tensor {
    weight.padded.view([parts, piece_length(weight, parts)])
}
